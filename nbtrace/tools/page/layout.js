// Lay a graph out in layers from the top down. A group is laid out first, and is then one item
// among its neighbours. The time is near linear in the size of the graph.

const BOX = { height: 34, letter: 7.3, smallLetter: 6.1, padding: 16, mostLetters: 28 };
const GAP = { x: 14, y: 24 };
const GROUP = { side: 10, top: 28, bottom: 10 };

// An edge over more layers than this gets no lane: a backward pass would need thousands abreast.
const LONGEST_LANE = 24;
const ROUNDS = 2;
const STRAIGHT_LAYERS = 40;

const shortened = (text) =>
  text.length > BOX.mostLetters ? `${text.slice(0, BOX.mostLetters - 1)}…` : text;
const mean = (numbers) => numbers.reduce((a, b) => a + b) / numbers.length;
const middle = (item) => item.x + item.width / 2;
const newItem = (own) => ({ x: 0, y: 0, above: [], below: [], legs: [], ...own });

function layOut(drawing) {
  const root = newItem({ members: [], depth: 0 });
  const groups = [];
  for (const [kind, label, line, group] of drawing.groups) {
    const parent = groups[group] ?? root;
    groups.push(
      newItem({
        kind,
        label: shortened(label),
        line,
        parent,
        depth: parent.depth + 1,
        members: [],
      }),
    );
  }
  const [boxes, edges] = [[], []];
  for (const [kind, label, type, line, group, reads] of drawing.boxes) {
    const parent = groups[group] ?? root;
    const box = newItem({ kind, label: shortened(label), type: shortened(type), line, parent });
    box.depth = parent.depth + 1;
    box.width =
      BOX.padding + Math.max(box.label.length * BOX.letter, box.type.length * BOX.smallLetter);
    box.height = BOX.height;
    // A group joins its parent with its first box, so that members come after what they read.
    for (let item = box; item.parent; item = item.parent) {
      if (item.parent.members.push(item) > 1) break;
    }
    for (const read of reads) edges.push(connect(boxes[read], box));
    boxes.push(box);
  }
  arrange(root);
  settle(root);
  return { boxes, edges, groups: groups.filter((group) => group.members.length), root };
}

// An edge has a leg in each group that it leaves, one in the group around both its ends, and one in
// each that it enters. A leg with no `upper` or no `lower` item ends at the group's border.
function connect(from, to) {
  const edge = { from, to, exit: 0, entry: 0 };
  const leg = (upper, lower) => {
    const made = { edge, upper, lower, via: [] };
    (upper ?? lower).parent.legs.push(made);
    return made;
  };
  const [leaving, entering] = [[], []];
  let [upper, lower] = [from, to];
  while (upper.parent !== lower.parent) {
    if (upper.depth > lower.depth) {
      leaving.push(leg(upper, null));
      upper = upper.parent;
    } else {
      entering.unshift(leg(null, lower));
      lower = lower.parent;
    }
  }
  upper.below.push(lower);
  lower.above.push(upper);
  return Object.assign(edge, { legs: [...leaving, leg(upper, lower), ...entering] });
}

function arrange(group) {
  for (const member of group.members) if (member.members) arrange(member);
  const layers = layered(group.members);
  addLanes(group.legs, layers);
  for (let round = 0; round < ROUNDS; round++) {
    for (const layer of layers) spread(layer, (item) => item.ups);
    for (const layer of layers.toReversed()) spread(layer, (item) => item.downs);
  }
  for (const layer of layers) spread(layer, (item) => [...item.ups, ...item.downs]);
  straighten(layers);

  const items = layers.flat();
  const left = items.reduce((least, item) => Math.min(least, item.x), Infinity);
  const right = items.reduce((most, item) => Math.max(most, item.x + item.width), -Infinity);
  const inner = Math.max(right - left, (group.label ?? "").length * BOX.letter);
  let y = GROUP.top;
  for (const layer of layers) {
    const height = layer.reduce((most, item) => Math.max(most, item.height), 0);
    for (const item of layer) {
      item.height ||= height;
      Object.assign(item, { head: y, foot: y + height });
      item.x += GROUP.side + (inner - right - left) / 2;
      // An input sits at the foot of its layer, near its reader.
      item.y = item.above.length || item.kind !== "input" ? y : y + height - item.height;
    }
    y += height + GAP.y;
  }
  Object.assign(group, { items, width: inner + 2 * GROUP.side, height: y - GAP.y + GROUP.bottom });
  // Where each edge crosses the border, from the group's middle, guides the layout around it.
  for (const { edge, upper, lower, via } of group.legs) {
    if (!lower) edge.exit = (via.at(-1)?.x ?? middle(upper) + edge.exit) - group.width / 2;
    if (!upper) edge.entry = (via[0]?.x ?? middle(lower) + edge.entry) - group.width / 2;
  }
}

// Each item goes below all that it reads, and then down to its first reader if that shortens edges.
function layered(items) {
  for (const item of items)
    item.layer = item.above.reduce((n, upper) => Math.max(n, upper.layer + 1), 0);
  for (const item of items.toReversed()) {
    if (item.below.length && item.below.length >= item.above.length) {
      item.layer = item.below.reduce((n, lower) => Math.min(n, lower.layer - 1), Infinity);
    }
  }
  const layers = [];
  for (const item of items) {
    (layers[item.layer] ??= []).push(Object.assign(item, { ups: [], downs: [] }));
  }
  return Array.from(layers, (layer) => layer ?? []);
}

// A leg passes each layer between its ends in a lane, which those from one box share.
function addLanes(legs, layers) {
  const lanesFrom = new Map();
  const link = (upper, exit, lower, entry) => {
    if (!upper || !lower) return;
    upper.downs.push({ other: lower, shift: entry - exit });
    lower.ups.push({ other: upper, shift: exit - entry });
  };
  for (const leg of legs) {
    const { edge, upper, lower } = leg;
    const first = upper ? upper.layer + 1 : 0;
    const between = (lower?.layer ?? layers.length) - first;
    edge.isFar ||= between > LONGEST_LANE;
    if (edge.isFar) continue;
    const lanes = lanesFrom.get(edge.from) ?? [];
    lanesFrom.set(edge.from, lanes);
    while (lanes.length < between) {
      const lane = newItem({ width: 0, height: 0, ups: [], downs: [] });
      link(lanes.at(-1) ?? upper, lanes.length ? 0 : edge.exit, lane, 0);
      layers[first + lanes.length].push(lane);
      lanes.push(lane);
    }
    leg.via = lanes.slice(0, between);
    link(leg.via.at(-1) ?? upper, between ? 0 : edge.exit, lower, edge.entry);
  }
}

// Put each item as near the middle of its neighbours as the others allow. Items that would overlap
// move as one block, to the mean of their wishes.
function spread(layer, neighbours) {
  for (const item of layer) {
    const known = neighbours(item).filter(({ other }) => other.isPlaced);
    const wishes = known.map(({ other, shift }) => middle(other) + shift);
    item.wish = wishes.length ? mean(wishes) : item.isPlaced ? middle(item) : null;
  }
  // With nothing above it, an item starts beside another operand of its reader.
  for (const item of layer.filter((item) => item.wish === null)) {
    const sibling = item.downs[0]?.other.ups.slice(0, 8).find(({ other }) => other.wish != null);
    item.wish = sibling?.other.wish ?? layer[0].wish ?? 0;
  }
  layer.sort((a, b) => a.wish - b.wish);
  const blocks = [];
  for (const item of layer) {
    let block = { count: 1, left: item.wish - item.width / 2, width: item.width + GAP.x };
    while (blocks.length && blocks.at(-1).left + blocks.at(-1).width > block.left) {
      const last = blocks.pop();
      const count = last.count + block.count;
      const left = (last.left * last.count + (block.left - last.width) * block.count) / count;
      block = { count, left, width: last.width + block.width };
    }
    blocks.push(block);
  }
  let next = 0;
  for (let { count, left } of blocks) {
    for (const item of layer.slice(next, (next += count))) {
      Object.assign(item, { x: left, isPlaced: true });
      left += item.width + GAP.x;
    }
  }
}

// A step to the side in each round of a long chain would add up, and lead out of sight.
function straighten(layers) {
  const middles = layers.map((layer) => (layer.length ? mean(layer.map(middle)) : 0));
  layers.forEach((layer, n) => {
    const first = clamp(n - STRAIGHT_LAYERS / 2, 0, layers.length - STRAIGHT_LAYERS);
    const drift = mean(middles.slice(first, first + STRAIGHT_LAYERS));
    for (const item of layer) item.x -= drift;
  });
}

// From positions within a group to positions in the drawing.
function settle(group) {
  for (const item of group.items) {
    item.x += group.x;
    for (const side of ["y", "head", "foot"]) item[side] += group.y;
    if (item.members) settle(item);
  }
}
