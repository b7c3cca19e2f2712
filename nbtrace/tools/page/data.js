// The report's data, and the words for its numbers.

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

const linesOf = ({ listing }) => data.listings[listing].lines;
const placesOf = ({ listing }) => data.listings[listing].places;
const isUnchanged = (stage) => stage.previous !== null && !stage.changes;
const stageTitle = ({ name, program }) => (program === "main" ? name : `${program} › ${name}`);
const savedBytes = () => data.saved.reduce((sum, value) => sum + value.bytes, 0);
const lacksListing = ({ code }) => Object.values(data.codes[code].forms).some((own) => !own.text);

const grouped = (number) => number.toLocaleString("en");
const counted = (number, noun) => `${grouped(number)} ${noun}${number === 1 ? "" : "s"}`;
const milliseconds = (seconds) => (seconds * 1e3).toFixed(seconds < 0.1 ? 1 : 0);

function size(bytes) {
  const power = clamp(Math.floor(Math.log10(bytes) / 3), 0, 4);
  return `${Number((bytes / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

// The user's files as rows. A place is the number of a line that something came from.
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
