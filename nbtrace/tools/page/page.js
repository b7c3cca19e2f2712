// The page: what is shown and chosen, how clicks and keys change that, and its address.

const state = {
  view: "IR",
  stage: data.stages[0],
  kernel: data.kernels[0],
  form: "loops",
  op: null, // the chosen op, in the stage where it was chosen
  place: NOWHERE, // the chosen line of the source
  heirs: { stage: null, lines: new Set() }, // what the op has become in this view
  places: [], // that of each line in the view
  counts: new Map(), // how many of those each line of the source has
  marked: new Set(), // the values on the chosen line of code
  query: null,
};

const pane = () => VIEWS[state.view][1];
const isLinked = (place) => place !== NOWHERE && place === state.place;
const isHeir = (op) => op?.stage === state.heirs.stage && state.heirs.lines.has(op?.line);
const isFound = (text) => Boolean(state.query?.test(text));

// The side lists

const passes = new List("passes", (stage) => {
  if (!stage.isHeading) go({ stage, view: pane() === "table" ? "IR" : state.view });
});
const kernels = new List("kernels", (kernel) => go({ kernel }));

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

function kernelRow(kernel) {
  const made = row(
    ["kernel", placesOf(kernel).some(isLinked) && "linked"],
    span("name", kernel.name),
    span("missing", lacksListing(kernel) ? "incomplete" : ""),
    span("nodes", linesOf(kernel).length),
  );
  return Object.assign(made, { title: kernel.name });
}

// The source

const source = new List("source", (line, { isRepeated }) => {
  Object.assign(state, { op: null, place: line.place ?? NOWHERE });
  if (state.view === "Kernels" && !state.counts.has(state.place)) return go(chosenKernel());
  mark();
  goToLinked(isRepeated ? 1 : 0);
  remember();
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

// The main pane

const code = new List("code", (line, { isPressed }) => {
  if (line.hidden) return isPressed && unfold(code.cursor);
  state.marked = new Set(valuesIn(line.text));
  if (line.op) choose(line.op, line.place);
});

const boxText = (item) => (item.kind === "input" ? item.label : linesOf(drawnStage())[item.line]);
const opOfBox = ({ line }) => ({ stage: drawnStage().position, line });
const drawing = new Drawing(
  (item) => {
    byId("detail").textContent = boxText(item).trim();
    choose(opOfBox(item), state.places[item.line]);
  },
  (item) => [
    !item.members && isLinked(state.places[item.line]) && "linked",
    !item.members && isFound(boxText(item)) && "found",
  ],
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

function choose(op = null, place = NOWHERE) {
  const isOp = op && shortText(op) !== undefined;
  Object.assign(state, { op: isOp ? op : null, place });
  source.moveTo(rowOfPlace.get(place) ?? -1);
  mark();
  remember();
}

// Light up what goes with the chosen op and line. Returns the line that is most like the op.
function mark() {
  const { op, place, view } = state;
  const stage = { Graph: () => drawnStage().position, Kernels: () => state.kernel.stage }[view];
  const target = stage?.() ?? state.stage.position;
  const { lines = [], why } = op && pane() !== "table" ? follow(op, target) : {};
  state.heirs = { stage: target, lines: new Set(lines) };
  const what = op && `${shortText(op)}, of ${stageTitle(data.stages[op.stage])},`;
  const isElsewhere = op && op.stage !== target && pane() !== "table";
  const fate = why ?? `is ${counted(lines.length, "line")} here`;
  byId("fate").textContent = isElsewhere ? `${what} ${fate}.` : "";
  const count = counted(state.counts.get(place) ?? 0, "line");
  byId("uses").textContent = place === NOWHERE ? "" : `${placeName(place)} · ${count} here`;
  for (const made of pane() === "table" ? tableRows() : []) {
    made.classList.toggle("linked", isLinked(made.entry.place));
    made.classList.toggle("found", isFound(cellsOf(made)));
  }
  for (const own of [source, code, kernels, drawing]) own.draw();
  return lines[0];
}

// To the next or the previous thing in the view that passes a test; with no step, to the first.
// A thing has a text, a place and an op.
function goTo(test, step) {
  if (pane() === "drawing") {
    if (!step) drawing.chosen = null;
    const thing = (box) => ({
      text: boxText(box),
      place: state.places[box.line],
      op: opOfBox(box),
    });
    drawing.chosen = drawing.find((box) => test(thing(box)), step || 1);
    drawing.reveal(drawing.chosen);
    return drawing.chosen && thing(drawing.chosen);
  }
  if (pane() === "table") {
    const rows = step < 0 ? tableRows().reverse() : tableRows();
    const start = step ? rows.findIndex((made) => made.ariaSelected === "true") + 1 : 0;
    const holds = (made) => test({ ...made.entry, text: cellsOf(made) });
    const found = rows.slice(start).find(holds) ?? rows.find(holds);
    for (const made of rows) made.ariaSelected = made === found;
    found?.scrollIntoView({ block: "nearest" });
    return found?.entry;
  }
  if (!step) code.cursor = -1;
  state.marked = new Set();
  const holds = (line) => (line.hidden ? line.hidden.some(test) : test(line));
  let index = code.find(holds, step || 1);
  const hidden = code.rows[index]?.hidden;
  if (hidden) {
    unfold(index);
    index += step < 0 ? hidden.findLastIndex(test) : hidden.findIndex(test);
  }
  code.moveTo(index);
  return code.rows[index];
}

const goToLinked = (step) => goTo(({ place }) => isLinked(place ?? NOWHERE), step);

function goToChange(step) {
  const index = code.find((line, n) => line.change && !code.rows[n - 1]?.change, step);
  if (index >= 0) code.pick(index, false);
}

// Those of the chosen op come first, and then the others of its line. Among each, those of
// the chosen pass's program do.
function linkedKernels() {
  const ofLine = data.kernels.filter((kernel) => placesOf(kernel).some(isLinked));
  const isOwn = (kernel) => data.stages[kernel.stage].program === state.stage.program;
  const ownFirst = (some) => some.toSorted((a, b) => isOwn(b) - isOwn(a));
  return [...new Set([state.op ? kernelsOf(state.op) : [], ofLine].flatMap(ownFirst))];
}

const chosenKernel = () => ({ kernel: linkedKernels()[0] ?? state.kernel });

function goToNext(step) {
  if (state.view === "Diff") return goToChange(step);
  if (state.view === "Kernels") {
    const own = linkedKernels().length ? linkedKernels() : data.kernels;
    return go({ kernel: own.at((own.indexOf(state.kernel) + step) % own.length) });
  }
  const found = goToLinked(step);
  if (found) choose(found.op, found.place);
}

function show() {
  const isKernels = state.view === "Kernels";
  const hidden = { passes: isKernels, kernels: !isKernels };
  for (const id of ["code", "drawing", "table"]) hidden[id] = id !== pane();
  for (const [id, isHidden] of Object.entries(hidden)) {
    for (const own of [byId(id), byId(`${id}-bar`)]) if (own) own.hidden = isHidden;
  }
  byId("overview").hidden = hidden.drawing;
  for (const tab of byId("tabs").children) tab.ariaSelected = tab.textContent === state.view;
  passes.moveTo(passes.rows.indexOf(state.stage));
  kernels.moveTo(data.kernels.indexOf(state.kernel));
  source.moveTo(rowOfPlace.get(state.place) ?? -1);
  state.marked = new Set();
  VIEWS[state.view][0]();
  state.counts = new Map();
  for (const place of state.places) state.counts.set(place, (state.counts.get(place) ?? 0) + 1);
  const best = mark();
  const { op: chosen, heirs } = state;
  const isAt = (stage, line) => (own) => own.op?.stage === stage && own.op.line === line;
  if (pane() === "drawing") drawing.chosen = null;
  if (chosen) {
    const tests = [
      isAt(heirs.stage, best),
      ({ op }) => isHeir(op),
      isAt(chosen.stage, chosen.line),
    ];
    tests.some((test) => goTo(test, 0));
  } else if (state.view !== "Diff" && state.counts.has(state.place)) goToLinked(0);
  countFound();
}

function go(changes) {
  const wasIr = state.view === "IR";
  if (changes.view === "Kernels" && state.view !== "Kernels")
    Object.assign(changes, chosenKernel());
  Object.assign(state, changes);
  // From stage to stage the IR keeps its position, so that the eye can follow a change.
  if (!wasIr || state.view !== "IR") code.root.scrollTo(0, 0);
  show();
  remember(true);
}

// Search

function allTexts() {
  if (pane() === "drawing") return drawing.layout.boxes.map(boxText);
  if (pane() === "table") return tableRows().map(cellsOf);
  return code.rows.flatMap((line) => line.hidden ?? line).map((line) => line.text);
}

function countFound() {
  const count = state.query && allTexts().filter(isFound).length;
  byId("found").textContent = state.query ? `${grouped(count)} found` : "";
}

// A value's name must end there, so that %15 is not %150.
function setQuery(text) {
  const escaped = text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
  state.query = text
    ? new RegExp(escaped + (/^%[\w.]+$/.test(text) ? "(?![\\w.])" : ""), "i")
    : null;
  byId("search").value = text;
}

function search(step) {
  setQuery(byId("search").value);
  const found = state.query && goTo(({ text }) => isFound(text), step);
  countFound();
  if (found?.op) choose(found.op, found.place);
  else choose(state.op, state.place);
}

byId("search").addEventListener("input", () => search(0));
byId("search").addEventListener("keydown", (event) => {
  event.stopPropagation();
  if (event.key === "Enter") search(event.shiftKey ? -1 : 1);
  if (event.key !== "Escape") return;
  event.preventDefault(); // the browser would clear it
  byId(pane()).focus();
});

// The address. A frame in a notebook has none of its own.

// Browsers refuse to change it more often than this, as a key that is held down would.
const ADDRESS_MILLISECONDS = 60;
const address = { timer: null, isStale: false, isNewEntry: false };

function remember(isNewEntry = false) {
  if (location.protocol === "about:") return;
  Object.assign(address, { isStale: true, isNewEntry: address.isNewEntry || isNewEntry });
  if (address.timer) return;
  writeAddress(address.isNewEntry);
  Object.assign(address, { isStale: false, isNewEntry: false });
  address.timer = setTimeout(() => {
    address.timer = null;
    if (address.isStale) remember();
  }, ADDRESS_MILLISECONDS);
}

function writeAddress(isNewEntry) {
  const { view, stage, kernel, form, op, place } = state;
  const parts = {
    view,
    pass: stage.position,
    ...(view === "Kernels" && { kernel: data.kernels.indexOf(kernel), form }),
    ...(op && { op: `${op.stage}.${op.line}` }),
    ...(place !== NOWHERE && { line: placeName(place).toWellFormed() }),
    ...(state.query && { find: byId("search").value }),
  };
  const hash = `#${new URLSearchParams(parts)}`;
  if (hash !== location.hash) history[isNewEntry ? "pushState" : "replaceState"](null, "", hash);
}

function recall() {
  const parts = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  const [stage, line] = (parts.op ?? "").split(".").map((own) => Number.parseInt(own));
  const isOp = data.stages[stage] && linesOf(data.stages[stage])[line];
  Object.assign(state, {
    view: isOffered(parts.view) ? parts.view : "IR",
    stage: data.stages[Number(parts.pass)] ?? data.stages[0],
    kernel: data.kernels[Number(parts.kernel)] ?? data.kernels[0],
    form: Object.hasOwn(FORMS, parts.form) ? parts.form : "loops",
    op: isOp ? { stage, line } : null,
    place: [...rowOfPlace.keys()].find((own) => placeName(own) === parts.line) ?? NOWHERE,
  });
  Object.assign(address, { isStale: false, isNewEntry: false });
  setQuery(parts.find ?? "");
  show();
}

// Keys, and the start

const sideList = () => (state.view === "Kernels" ? kernels : passes);
const hasChanged = (stage) => stage.changes !== null || stage.previous === null;
const inGraph = (action) => () => pane() === "drawing" && action();
const KEYS = {
  j: () => sideList().step(1),
  k: () => sideList().step(-1),
  J: () => sideList().step(1, hasChanged),
  K: () => sideList().step(-1, hasChanged),
  n: () => goToNext(1),
  p: () => goToNext(-1),
  f: inGraph(() => drawing.fit()),
  "+": inGraph(() => drawing.zoomBy(1.25)),
  "-": inGraph(() => drawing.zoomBy(0.8)),
  "/": () => (byId("search").focus(), byId("search").select()),
  Escape: () => choose(),
};

Object.keys(VIEWS).forEach((view, position) => {
  if (!isOffered(view)) return;
  KEYS[position + 1] = () => go({ view });
  byId("tabs").append(
    button(view, KEYS[position + 1], { role: "tab", title: `Key ${position + 1}` }),
  );
});

addEventListener("keydown", (event) => {
  const isCommand = event.ctrlKey || event.metaKey;
  const list = source.root.contains(document.activeElement) ? source : pane() === "code" && code;
  const action = isCommand
    ? event.key === "a" && list && (() => list.selectAll())
    : KEYS[event.key];
  if (event.altKey || !action) return;
  event.preventDefault();
  action();
});
addEventListener("popstate", recall);

const incomplete = data.kernels.filter(lacksListing).length;
document.title = `${data.name} · nbtrace`;
byId("name").textContent = data.name;
byId("summary").textContent = [
  `${counted(data.stages.length, "stage")} in ${milliseconds(data.stages.reduce((sum, s) => sum + s.seconds, 0))} ms`,
  data.kernels.length ? counted(data.kernels.length, "kernel") : "no kernels",
  ...(incomplete ? [`${grouped(incomplete)} with listings missing`] : []),
  ...(data.saved ? [`${size(savedBytes())} saved`] : []),
].join(" · ");
passes.show(passRows(), passRow);
kernels.show(data.kernels, kernelRow);
source.show(
  sourceRows,
  sourceRow,
  widest(sourceRows.map((line) => line.text ?? line.name ?? "")) + 12,
);
recall();
document.body.ariaBusy = false;
