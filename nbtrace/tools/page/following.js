// Follow an op from stage to stage. An op is a stage's position and a line of its listing.

const opName = (text) =>
  text
    .match(/(?:^ *|= )(\w+)/g)
    ?.at(0)
    .replace(/^[ =]*/, "");
const textOf = ({ stage, line }) => linesOf(data.stages[stage])[line];
const shortText = (op) =>
  textOf(op)
    .trim()
    .replace(/: [^ ]+/g, "")
    .match(/^.*?= \w+|^\w+/)?.[0];

// From a stage back to the first.
function ancestors(stage) {
  const chain = [];
  for (let at = stage; at !== null; at = data.stages[at].previous) chain.push(at);
  return chain;
}

// The `lines` of a stage that come of an op, the one that is most like it first. If there are none,
// `why` names the pass that made or removed it.
function follow(op, target) {
  const [up, down] = [ancestors(op.stage), ancestors(target)];
  const shared = up.findIndex((stage) => down.includes(stage));
  let { line } = op;
  for (const stage of up.slice(0, shared).map((at) => data.stages[at])) {
    line = stage.parents?.[line] ?? line;
    if (line < 0) return { lines: [], why: `is made later, by ${stageTitle(stage)}` };
  }
  let lines = [line];
  for (const at of down.slice(0, down.indexOf(up[shared])).reverse()) {
    const [stage, earlier] = [data.stages[at], new Set(lines)];
    lines = stage.parents?.flatMap((parent, own) => (earlier.has(parent) ? [own] : [])) ?? lines;
    if (!lines.length) return { lines, why: `is removed by ${stageTitle(stage)}` };
  }
  const name = opName(textOf(op));
  const likeness = (own) => {
    const text = textOf({ stage: target, line: own });
    return 2 * (opName(text) === name) + !text.endsWith("{");
  };
  return { lines: lines.sort((a, b) => likeness(b) - likeness(a)) };
}

// The kernels that hold what an op became. A fused region stands for all that is in it.
function kernelsOf(op) {
  const found = new Map();
  const inside = textOf(op).includes("= fused ") ? [op, { ...op, line: op.line + 1 }] : [op];
  for (const kernel of data.kernels) {
    if (!found.has(kernel.stage)) {
      found.set(
        kernel.stage,
        inside.flatMap((own) => follow(own, kernel.stage).lines),
      );
    }
  }
  const holding = (line, stage) =>
    data.kernels.find(
      (own) => own.stage === stage && line >= own.line && line < own.line + linesOf(own).length,
    );
  const kernels = [...found].flatMap(([stage, lines]) => lines.map((own) => holding(own, stage)));
  return [...new Set(kernels)].filter(Boolean);
}
