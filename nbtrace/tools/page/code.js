// Colour lines of code, and turn two listings into the rows of a diff.

const STRING = /(?<string>"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')/;
const NUMBER = /(?<number>\b(?:0[xf][\dA-F]+|\d+\.?\d*(?:e[-+]?\d+)?)\b)/i;
const VALUE = /(?<value>%[\p{L}\p{N}_.]+′?)/gu;
const PYTHON_WORDS =
  "def|class|return|for|in|while|if|elif|else|and|or|not|is|lambda|with|as|import|from";
const anyOf = (...parts) => new RegExp(parts.map((part) => part.source).join("|"), "gu");

const GRAMMARS = {
  ir: anyOf(STRING, VALUE, /(?<type>&?\b[a-z]+\d*\[[^\]]*\])/, /(?<word>(?<=^ *| = )\w+)/, NUMBER),
  python: anyOf(
    /(?<comment>#.*)/,
    STRING,
    new RegExp(`(?<word>\\b(?:${PYTHON_WORDS})\\b)`),
    NUMBER,
  ),
  llvm: anyOf(/(?<comment>;.*)/, STRING, VALUE, /(?<word>(?<=^ *| = )[a-z]\w+)/, NUMBER),
  asm: anyOf(/(?<comment>(?:\/\/|# ).*)/, VALUE, /(?<word>(?<=^\s+)[a-z][\w.]*)/, NUMBER),
};

// A line that names thousands of inputs would otherwise cost as many elements.
const MOST_COLOURED = 400;

// The values whose names are in `marked` stand out.
function coloured(text, language, marked) {
  const parts = [];
  let done = 0;
  for (const match of text.slice(0, MOST_COLOURED).matchAll(GRAMMARS[language])) {
    const kind = Object.keys(match.groups).find((name) => match.groups[name] !== undefined);
    const className = marked?.has(match[0]) ? `${kind} marked` : kind;
    parts.push(text.slice(done, match.index), element("span", className, match[0]));
    done = match.index + match[0].length;
  }
  return element("span", "text", ...parts, text.slice(done));
}

const valuesIn = (text) => text.match(VALUE) ?? [];

function listingRows({ lines, places }) {
  return lines.map((text, line) => ({ text, line, place: places[line] }));
}

// Removed lines call their values by the new names. A value that is gone gets a prime.
function diffRows(before, after, { kept, rewired }) {
  const [changed, heirs, rows] = [new Set(rewired), new Map(), []];
  for (const [i, j, length] of kept) {
    for (let k = 0; k < length; k++) {
      const [old, now] = [valuesIn(before.lines[i + k]), valuesIn(after.lines[j + k])];
      const count = changed.has(j + k)
        ? after.lines[j + k].split(/%[^ ,]+: /).length - 1
        : old.length;
      old.slice(0, count).forEach((name, n) => heirs.has(name) || heirs.set(name, now[n]));
    }
  }
  const renamed = (text) => text.replace(VALUE, (name) => heirs.get(name) ?? `${name}′`);
  const remove = (i) =>
    rows.push({
      text: renamed(before.lines[i]),
      oldLine: i,
      place: before.places[i],
      change: "removed",
    });
  const add = (line, change) =>
    rows.push({ text: after.lines[line], line, place: after.places[line], change });
  let [a, b] = [0, 0];
  for (const [i, j, length] of [...kept, [before.lines.length, after.lines.length, 0]]) {
    while (a < i) remove(a++);
    while (b < j) add(b++, "added");
    for (; b < j + length; a++, b++) {
      if (changed.has(b)) remove(a);
      add(b, changed.has(b) ? "added" : undefined);
    }
  }
  return rows;
}

const CONTEXT = 4;

// A long run of unchanged rows becomes one, which holds them as `hidden`.
function folded(rows) {
  const parts = [];
  for (let start = 0, end = 0; start < rows.length; start = end) {
    while (end < rows.length && !rows[end].change === !rows[start].change) end++;
    const from = start === 0 ? 1 : start + CONTEXT;
    const to = end === rows.length ? end : end - CONTEXT;
    if (rows[start].change || to - from <= CONTEXT) parts.push(rows.slice(start, end));
    else parts.push(rows.slice(start, from), { hidden: rows.slice(from, to) }, rows.slice(to, end));
  }
  return parts.flat();
}
