// The views of the main pane. Each draws what `state` says.

const FORMS = {
  loops: { title: "Loop IR", language: "ir" },
  llvm: { title: "LLVM", language: "llvm" },
  asm: { title: "Assembly", language: "asm" },
  source: { title: "numba Python", language: "python" },
  ptx: { title: "PTX", language: "asm" },
};

const span = (className, ...children) => element("span", className, ...children);
const widest = (texts) => texts.reduce((most, text) => Math.max(most, text.length), 0);

function row(classes, ...children) {
  return element("div", classes.filter(Boolean).join(" "), ...children);
}

function button(label, action, attributes = {}) {
  return Object.assign(element("button", "", label), { onclick: action }, attributes);
}

function describe(title, detail, note = "", tools = []) {
  byId("title").textContent = title;
  byId("detail").textContent = detail;
  byId("note").textContent = note;
  const focused = [...byId("tools").children].indexOf(document.activeElement);
  byId("tools").replaceChildren(...tools);
  tools[focused]?.focus();
}

// `first` is the op on the listing's first line, if it is IR.
function showRows(rows, language, first, fold = (all) => all) {
  for (const own of first ? rows : []) {
    own.op ??= { stage: first.stage, line: first.line + own.line };
  }
  const render = (own) => {
    const { text, line, place = NOWHERE, change, hidden } = own;
    if (hidden) return row(["fold"], `⋯ ${counted(hidden.length, "unchanged line")}`);
    return row(
      [
        "line",
        change,
        isLinked(place) && "linked",
        isHeir(own.op) && "heir",
        isFound(text) && "found",
      ],
      span("gutter", line === undefined ? "" : line + 1),
      span("sign", { added: "+", removed: "−" }[change] ?? ""),
      coloured(text, language, state.marked),
      span("place", placeName(place)),
    );
  };
  state.places = rows.map((line) => line.place ?? NOWHERE);
  code.show(fold(rows), render, widest(rows.map((line) => line.text)) + 24);
}

function showStage(stage) {
  showRows(listingRows(data.listings[stage.listing]), "ir", { stage: stage.position, line: 0 });
}

function showIr() {
  const { stage } = state;
  const facts = [
    counted(stage.nodes, "node"),
    stage.seconds && `${milliseconds(stage.seconds)} ms`,
    isUnchanged(stage) && "no change",
  ];
  describe(stageTitle(stage), facts.filter(Boolean).join(" · "));
  showStage(stage);
}

function showDiff() {
  const { stage } = state;
  const [previous, listing] = [data.stages[stage.previous], data.listings[stage.listing]];
  if (!stage.changes) {
    const note = previous ? "This pass changed nothing." : "This is the first stage.";
    describe(stageTitle(stage), "", note);
    return showStage(stage);
  }
  const rows = diffRows(data.listings[previous.listing], listing, stage.changes);
  for (const own of rows.filter(({ change }) => change === "removed")) {
    own.op = { stage: previous.position, line: own.oldLine };
  }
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
  showRows(rows, "ir", { stage: stage.position, line: 0 }, folded);
}

// The loop IR is not drawn: its kernels are the groups of the last array-level stage.
function drawnStage() {
  let { stage } = state;
  while (!data.drawings[stage.listing]) stage = data.stages[stage.previous];
  return stage;
}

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
    button("Fit", () => drawing.fit()),
    button("−", () => drawing.zoomBy(0.8), { ariaLabel: "Zoom out" }),
    button("+", () => drawing.zoomBy(1.25), { ariaLabel: "Zoom in" }),
  ]);
  state.places = placesOf(stage);
  drawing.show(graph);
}

function showKernel() {
  const { kernel } = state;
  const { forms, kernel: first } = data.codes[kernel.code];
  const form = state.form in forms ? state.form : "loops";
  const tools = ["loops", ...Object.keys(forms)].map((name) => {
    const title = FORMS[name].title + (name === "loops" || forms[name].text ? "" : " (missing)");
    return button(title, () => go({ form: name }), { ariaPressed: name === form });
  });
  if (form === "loops") {
    describe(kernel.name, "", "", tools);
    return showRows(listingRows(data.listings[kernel.listing]), "ir", kernel);
  }
  const { text, error } = forms[form];
  const leftOut =
    "The time for compiling listings ran out before this kernel. Save the page with " +
    `seconds=None, or print report.kernels[${data.kernels.indexOf(kernel)}].${form}.`;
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

// `columns` has each column's heading, its class, and its text for an entry. Cells wrap.
function showTable(entries, columns) {
  const all = [...columns, ["Line", "where", ({ place }) => placeName(place)]];
  const rows = entries.map((entry) => {
    const cells = all.map(([, name, text]) => element("td", name, text(entry)));
    const made = Object.assign(element("tr", "", ...cells), { entry, tabIndex: 0 });
    made.onclick = () => choose(entry.op, entry.place);
    made.onkeydown = ({ key }) => key === "Enter" && made.click();
    return made;
  });
  const head = element("tr", "", ...all.map(([title, name]) => element("th", name, title)));
  const body = element("tbody", "");
  for (const made of rows) body.append(made);
  byId("table").replaceChildren(element("table", "", element("thead", "", head), body));
  state.places = entries.map(({ place }) => place);
}

const tableRows = () => [...byId("table").querySelectorAll("tbody tr")];
const cellsOf = (made) => [...made.cells].map((cell) => cell.textContent).join(" ");

function showSaved() {
  const { saved } = data;
  describe(
    "Saved for the backward",
    `${counted(saved.length, "value")} · ${grouped(savedBytes())} bytes`,
    saved.length ? "" : "The backward needs nothing from the forward.",
  );
  showTable(saved, [
    ["In the forward", "value", ({ value }) => value],
    ["Op or input", "op", ({ name }) => name],
    ["Type", "type", ({ type }) => type],
    ["Size", "bytes", ({ bytes }) => size(bytes)],
    ["Why it is saved", "reason", ({ reason }) => reason],
  ]);
}

function showDecisions() {
  const { decisions } = data;
  const note = "No loop has unrolled, no value is compiled in, and nothing runs on the host.";
  describe("Decisions", counted(decisions.length, "decision"), decisions.length ? "" : note);
  showTable(decisions, [
    ["Kind", "kind", ({ kind }) => kind],
    ["Of", "subject", ({ subject }) => subject],
    ["Why", "reason", ({ reason }) => reason],
  ]);
}

// Each with its function, and the element that it fills.
const VIEWS = {
  IR: [showIr, "code"],
  Diff: [showDiff, "code"],
  Graph: [showGraph, "drawing"],
  Kernels: [showKernel, "code"],
  Saved: [showSaved, "table"],
  Decisions: [showDecisions, "table"],
};
const isOffered = (view) =>
  ({ Kernels: data.kernels.length > 0, Saved: data.saved !== null })[view] ??
  Object.hasOwn(VIEWS, view);
