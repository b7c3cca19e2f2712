// The page: which view is shown of which stage or kernel, and which line of the source is chosen.

async function unpacked(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return new Response(
    new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate")),
  ).json();
}

const data = await unpacked(byId("data").textContent);

const NOWHERE = -1;
const FORMS = {
  loops: { title: "Loop IR", language: "ir" },
  llvm: { title: "LLVM", language: "llvm" },
  asm: { title: "Assembly", language: "asm" },
  source: { title: "numba Python", language: "python" },
  ptx: { title: "PTX", language: "asm" },
};
const VIEWS = {
  IR: showIr,
  Diff: showDiff,
  Graph: showGraph,
  Kernels: showKernel,
  Saved: showSaved,
};
const isOffered = (view) =>
  ({ Kernels: data.kernels.length > 0, Saved: data.saved !== null })[view] ?? true;

const state = {
  view: "IR",
  stage: data.stages[0],
  kernel: data.kernels[0],
  form: "loops",
  place: NOWHERE, // the chosen line of the source
  places: [], // that of each line in the view
  counts: new Map(), // how many of those each line of the source has
  marked: new Set(), // the values on the chosen line of code
};

const grouped = (number) => number.toLocaleString("en");
const counted = (number, noun) => `${grouped(number)} ${noun}${number === 1 ? "" : "s"}`;
const milliseconds = (seconds) => (seconds * 1e3).toFixed(seconds < 0.1 ? 1 : 0);
const widest = (texts) => texts.reduce((most, text) => Math.max(most, text.length), 0);
const isUnchanged = (stage) => stage.previous !== null && !stage.changes;
const isLinked = (place) => place !== NOWHERE && place === state.place;
const span = (className, ...children) => element("span", className, ...children);
const savedBytes = () => data.saved.reduce((sum, value) => sum + value.bytes, 0);

function size(bytes) {
  const power = clamp(Math.floor(Math.log10(bytes) / 3), 0, 4);
  return `${Number((bytes / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

function row(classes, ...children) {
  return element("div", classes.filter(Boolean).join(" "), ...children);
}

function button(label, action, attributes = {}) {
  return Object.assign(element("button", "", label), { onclick: action }, attributes);
}

// The side lists

const passes = new List("passes", (stage) => {
  if (!stage.isHeading) show({ stage, view: state.view === "Saved" ? "IR" : state.view });
});
const kernels = new List("kernels", (kernel) => show({ kernel }));

function passRows() {
  return data.stages.flatMap((stage, position) => {
    const isFirst = stage.program !== data.stages[position - 1]?.program;
    return isFirst ? [{ isHeading: true, name: stage.program }, stage] : [stage];
  });
}

function passRow(stage) {
  if (stage.isHeading) return row(["heading"], stage.name);
  const growth = stage.nodes - (data.stages[stage.previous] ?? stage).nodes;
  const sign = growth > 0 ? "+" : "−";
  const made = row(
    ["pass", isUnchanged(stage) && "unchanged"],
    span("name", stage.name),
    span("growth", isUnchanged(stage) ? "=" : growth ? sign + grouped(Math.abs(growth)) : ""),
    span("nodes", grouped(stage.nodes)),
    span("time", stage.seconds ? milliseconds(stage.seconds) : ""),
  );
  made.title = isUnchanged(stage) ? `${stage.name} changed nothing` : stage.name;
  return made;
}

function kernelRow({ name, listing }) {
  const { lines, places } = data.listings[listing];
  return row(
    ["kernel", places.some(isLinked) && "linked"],
    span("name", name),
    span("nodes", lines.length),
  );
}

// The source, and the links to it

const sourceRows = data.files.flatMap(({ name, lines }) => [
  { isHeading: true, name },
  ...lines.flatMap(([number, text, place], position) => {
    const line = { number, text, place, name: `${name}:${number}` };
    return position && number > lines[position - 1][0] + 1 ? [{ isHeading: true }, line] : [line];
  }),
]);
const rowOfPlace = new Map(sourceRows.map((line, index) => [line.place, index]));
rowOfPlace.delete(NOWHERE);
rowOfPlace.delete(undefined);
const placeName = (place) => sourceRows[rowOfPlace.get(place)]?.name ?? "";

const source = new List("source", (line, { isRepeated }) => {
  link(line.place ?? NOWHERE);
  goToLinked(isRepeated ? 1 : 0);
});

function sourceRow(line) {
  if (line.isHeading) return row([line.name ? "file" : "gap"], line.name ?? "");
  return row(
    ["line", isLinked(line.place) && "linked"],
    span("gutter", line.number),
    span("count", line.place === NOWHERE ? "" : (state.counts.get(line.place) ?? "")),
    line.text === null ? span("comment", "(no source)") : coloured(line.text, "python"),
  );
}

function link(place) {
  state.place = place;
  const count = state.counts.get(place) ?? 0;
  byId("uses").textContent =
    place === NOWHERE ? "" : `${placeName(place)} · ${counted(count, "line")} here`;
  for (const pane of [source, code, kernels, drawing]) pane.draw();
}

function linkFromView(place = NOWHERE) {
  source.moveTo(rowOfPlace.get(place) ?? -1);
  link(place);
}

// To the next or the previous thing that came from the chosen line; with no step, to the first.
function goToLinked(step) {
  if (state.view === "Graph") {
    if (!step) drawing.chosen = null;
    drawing.chosen = drawing.find((box) => isLinked(state.places[box.line]), step || 1);
    return drawing.reveal(drawing.chosen);
  }
  if (state.view === "Kernels" && state.place !== NOWHERE && !state.counts.has(state.place)) {
    const kernel = data.kernels.find(({ listing }) => data.listings[listing].places.some(isLinked));
    if (kernel) return show({ kernel, form: "loops" });
  }
  if (!step) code.cursor = -1;
  state.marked = new Set();
  const holds = (line) => isLinked(line.place) || line.hidden?.some(holds);
  const index = code.find(holds, step || 1);
  if (!code.rows[index]?.hidden) return code.moveTo(index);
  const { hidden } = code.rows[index];
  unfold(index);
  code.moveTo(index + (step < 0 ? hidden.findLastIndex(holds) : hidden.findIndex(holds)));
}

// The views

const code = new List("code", (line, { isPressed }) => {
  if (line.hidden) return isPressed && unfold(code.cursor);
  state.marked = new Set(valuesIn(line.text ?? ""));
  linkFromView(line.place);
});

const drawing = new Drawing(
  (item) => {
    byId("detail").textContent = data.listings[drawnStage().listing].lines[item.line].trim();
    linkFromView(state.places[item.line]);
  },
  (item) => !item.members && isLinked(state.places[item.line]),
);

function unfold(index) {
  const { rows } = code;
  code.show(
    [rows.slice(0, index), rows[index].hidden, rows.slice(index + 1)].flat(),
    code.render,
    code.columns,
  );
  code.moveTo(index);
}

function showRows(rows, language, fold = (all) => all) {
  const render = ({ text, line, place = NOWHERE, change, hidden }) => {
    if (hidden) return row(["fold"], `⋯ ${counted(hidden.length, "unchanged line")}`);
    return row(
      ["line", change, isLinked(place) && "linked"],
      span("gutter", line === undefined ? "" : line + 1),
      span("sign", { added: "+", removed: "−" }[change] ?? ""),
      coloured(text, language, state.marked),
      span("place", placeName(place)),
    );
  };
  state.places = rows.map((line) => line.place ?? NOWHERE);
  code.show(fold(rows), render, widest(rows.map((line) => line.text)) + 24);
}

function describe(title, detail, note = "", tools = []) {
  byId("title").textContent = title;
  byId("detail").textContent = detail;
  byId("note").textContent = note;
  const focused = [...byId("tools").children].indexOf(document.activeElement);
  byId("tools").replaceChildren(...tools);
  tools[focused]?.focus();
}

const stageTitle = ({ name, program }) => (program === "main" ? name : `${program} › ${name}`);

function showIr() {
  const { stage } = state;
  const facts = [
    counted(stage.nodes, "node"),
    stage.seconds && `${milliseconds(stage.seconds)} ms`,
    isUnchanged(stage) && "no change",
  ];
  const hosted = data.hosted.length ? `Through the host: ${data.hosted.join(", ")}` : "";
  describe(stageTitle(stage), facts.filter(Boolean).join(" · "), hosted);
  showRows(listingRows(data.listings[stage.listing]), "ir");
}

function showDiff() {
  const { stage } = state;
  const [previous, listing] = [data.stages[stage.previous], data.listings[stage.listing]];
  if (!stage.changes) {
    describe(
      stageTitle(stage),
      "",
      previous ? "This pass changed nothing." : "This is the first stage.",
    );
    return showRows(listingRows(listing), "ir");
  }
  const rows = diffRows(data.listings[previous.listing], listing, stage.changes);
  const count = (change) => grouped(rows.filter((line) => line.change === change).length);
  const note = rows.some((line) => line.change)
    ? "Values go by their new names. A prime (′) marks one that is gone."
    : "Only names, or the nesting, have changed.";
  describe(
    stageTitle(stage),
    `+${count("added")} −${count("removed")} since ${stageTitle(previous)}`,
    note,
    [button("Previous", () => goToChange(-1)), button("Next", () => goToChange(1))],
  );
  showRows(rows, "ir", folded);
}

function goToChange(step) {
  const index = code.find((line, n) => line.change && !code.rows[n - 1]?.change, step);
  if (index >= 0) code.pick(index, false);
}

// The loop IR is not drawn: its kernels are the groups of the last array-level stage.
function drawnStage() {
  let { stage } = state;
  while (!data.drawings[stage.listing]) stage = data.stages[stage.previous];
  return stage;
}

const zoom = (factor) => state.view === "Graph" && drawing.zoomTo(drawing.scale * factor);

function showGraph() {
  const stage = drawnStage();
  const graph = data.drawings[stage.listing];
  const fused = graph.groups.filter(([kind]) => kind === "kernel").length;
  const detail =
    counted(stage.nodes, "node") + (fused ? ` · ${counted(fused, "fused kernel")}` : "");
  const note =
    stage === state.stage
      ? ""
      : `${state.stage.name} is loop IR. This is the last array-level stage.`;
  describe(stageTitle(stage), detail, note, [
    button("−", () => zoom(0.8), { ariaLabel: "Zoom out" }),
    button("+", () => zoom(1.25), { ariaLabel: "Zoom in" }),
  ]);
  state.places = data.listings[stage.listing].places;
  drawing.show(graph);
}

function showKernel() {
  const { kernel, form } = state;
  const { forms, kernel: first } = data.codes[kernel.code];
  const tools = ["loops", ...Object.keys(forms)].map((name) =>
    button(FORMS[name].title, () => show({ form: name }), { ariaPressed: name === form }),
  );
  if (form === "loops") {
    describe(kernel.name, "", "", tools);
    return showRows(listingRows(data.listings[kernel.listing]), "ir");
  }
  const { text, error } = forms[form];
  const leftOut =
    "The time for compiling listings ran out before this kernel. " +
    `Print report.kernels[${data.kernels.indexOf(kernel)}].${form}.`;
  const twin = data.kernels[first];
  describe(
    kernel.name,
    text && twin !== kernel ? `the same code as ${twin.name}` : "",
    text ? "" : (error ?? leftOut),
    tools,
  );
  const lines = text ? text.trimEnd().split("\n") : [];
  showRows(
    lines.map((text, line) => ({ text, line })),
    FORMS[form].language,
  );
}

function showSaved() {
  const { saved } = data;
  const note = saved.length ? "" : "The backward needs nothing from the forward.";
  describe(
    "Saved for the backward",
    `${counted(saved.length, "value")} · ${grouped(savedBytes())} bytes`,
    note,
  );
  const widths = ["name", "type", "reason"].map(
    (key) => widest(saved.map((value) => value[key])) + 2,
  );
  const cell = (className, text, width) => {
    const made = span(className, text);
    made.style.width = `${width}ch`;
    return made;
  };
  const render = ({ name, type, bytes, reason, place }) =>
    row(
      ["line", "saved", isLinked(place) && "linked"],
      cell("value", name, widths[0]),
      cell("type", type, widths[1]),
      span("bytes", size(bytes)),
      cell("reason", reason, widths[2]),
      span("place", placeName(place)),
    );
  state.places = saved.map((value) => value.place);
  code.show(saved, render, widths[0] + widths[1] + widths[2] + 26);
}

function show(changes) {
  const { view, stage } = state;
  Object.assign(state, changes, { marked: new Set() });
  const isKernels = state.view === "Kernels";
  const hidden = {
    passes: isKernels,
    kernels: !isKernels,
    code: state.view === "Graph",
    drawing: state.view !== "Graph",
  };
  for (const [id, isHidden] of Object.entries(hidden)) {
    byId(id).hidden = isHidden;
    if (byId(`${id}-bar`)) byId(`${id}-bar`).hidden = isHidden;
  }
  for (const tab of byId("tabs").children) tab.ariaSelected = tab.textContent === state.view;
  passes.moveTo(passes.rows.indexOf(state.stage));
  kernels.moveTo(data.kernels.indexOf(state.kernel));
  VIEWS[state.view]();
  // From stage to stage the IR keeps its position, so that the eye can follow a change.
  if (view !== "IR" || state.view !== "IR" || stage === state.stage) code.root.scrollTo(0, 0);
  state.counts = new Map();
  for (const place of state.places) state.counts.set(place, (state.counts.get(place) ?? 0) + 1);
  link(state.place);
  if (state.view !== "Diff" && state.place !== NOWHERE && state.counts.has(state.place))
    goToLinked(0);
}

// Keys, and the start

const sideList = () => (state.view === "Kernels" ? kernels : passes);
const goToNext = (step) => (state.view === "Diff" ? goToChange(step) : goToLinked(step));
const KEYS = {
  j: () => sideList().step(1),
  k: () => sideList().step(-1),
  J: () => sideList().step(1, (stage) => stage.changes !== null || stage.previous === null),
  K: () => sideList().step(-1, (stage) => stage.changes !== null || stage.previous === null),
  n: () => goToNext(1),
  p: () => goToNext(-1),
  "+": () => zoom(1.25),
  "-": () => zoom(0.8),
  Escape: () => linkFromView(NOWHERE),
};

Object.keys(VIEWS).forEach((view, position) => {
  if (!isOffered(view)) return;
  KEYS[position + 1] = () => show({ view });
  byId("tabs").append(
    button(view, KEYS[position + 1], { role: "tab", title: `Key ${position + 1}` }),
  );
});

addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || !KEYS[event.key]) return;
  event.preventDefault();
  KEYS[event.key]();
});

document.title = `${data.name} · nbtrace`;
byId("name").textContent = data.name;
byId("summary").textContent = [
  `${counted(data.stages.length, "stage")} in ${milliseconds(data.stages.reduce((sum, s) => sum + s.seconds, 0))} ms`,
  data.kernels.length ? counted(data.kernels.length, "kernel") : "no kernels",
  ...(data.saved ? [`${size(savedBytes())} saved`] : []),
].join(" · ");
passes.show(passRows(), passRow);
kernels.show(data.kernels, kernelRow);
source.show(
  sourceRows,
  sourceRow,
  widest(sourceRows.map((line) => line.text ?? line.name ?? "")) + 12,
);
show({});
document.body.ariaBusy = false;
