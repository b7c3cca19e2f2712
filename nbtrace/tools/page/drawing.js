// Draw the part of a laid-out graph that is in sight.

const ZOOM = { least: 0.3, leastAtFirst: 0.85, most: 2 };
const MOST_EDGES = 1500;

function shape(tag, attributes, ...children) {
  const made = document.createElementNS(byId("canvas").namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

// An edge runs straight down through layers, and bends in the gaps between them.
function edgePath({ from, to, legs }) {
  let [x, y] = [middle(from), from.y + from.height];
  let path = `M${x},${y}`;
  const bendTo = (nextX, nextY) => {
    const half = (y + nextY) / 2;
    path += `V${y}C${x},${half} ${nextX},${half} ${nextX},${nextY}`;
    [x, y] = [nextX, nextY];
  };
  for (const { upper, via } of legs) {
    if (upper) y = upper.foot;
    for (const lane of via) {
      bendTo(lane.x, lane.head);
      y = lane.foot;
    }
  }
  bendTo(clamp(x, to.x + to.width * 0.3, to.x + to.width * 0.7), to.y - 6);
  return `${path}v5m-3,-5l3,5l3,-5`;
}

// A far edge shows as a stub at each end, and whole only when one of its ends is chosen.
function stubsPath({ from, to }) {
  return `M${from.x + from.width - 6},${from.y + from.height}l12,14M${to.x + 6},${to.y}l-12,-14`;
}

class Drawing {
  // `choose(item)` is told of the box or group that is picked. `isLinked(item)` lights one up.
  constructor(choose, isLinked) {
    Object.assign(this, { choose, isLinked, root: byId("drawing"), canvas: byId("canvas") });
    this.root.addEventListener("scroll", () => this.draw());
    this.root.addEventListener("keydown", (event) => this.press(event));
    this.canvas.addEventListener("click", (event) => {
      const item = event.target.closest("g")?.item;
      if (item) this.pick(item);
    });
    new ResizeObserver(() => this.draw()).observe(this.root);
  }

  show(drawing) {
    const layout = (drawing.layout ??= layOut(drawing));
    if (layout === this.layout) return this.draw();
    Object.assign(this, { layout, chosen: null });
    const { width, height } = layout.root;
    const fit = Math.min((this.root.clientWidth - 20) / width, this.root.clientHeight / height);
    this.zoomTo(clamp(fit, ZOOM.leastAtFirst, 1));
    const top = layout.boxes.reduce((a, b) => (b.y < a.y ? b : a), layout.boxes[0]);
    this.root.scrollTo(top ? middle(top) * this.scale - this.root.clientWidth / 2 : 0, 0);
    this.reveal(top);
  }

  zoomTo(scale) {
    const { root } = this;
    const factor = clamp(scale, ZOOM.least, ZOOM.most) / (this.scale ?? 1);
    const [x, y] = [root.scrollLeft + root.clientWidth / 2, root.scrollTop + root.clientHeight / 2];
    this.scale = (this.scale ?? 1) * factor;
    const { style } = this.canvas.parentElement;
    style.width = `${Math.floor(this.layout.root.width * this.scale)}px`;
    style.height = `${Math.floor(this.layout.root.height * this.scale)}px`;
    root.scrollTo(x * factor - root.clientWidth / 2, y * factor - root.clientHeight / 2);
    this.draw();
  }

  sight() {
    const { root, scale } = this;
    const [width, height] = [root.clientWidth / scale, root.clientHeight / scale];
    const margin = Math.max(0, (width - this.layout.root.width) / 2);
    return { x: root.scrollLeft / scale - margin, y: root.scrollTop / scale, width, height };
  }

  reveal(item) {
    if (item) {
      const { x, y, width, height } = this.sight();
      if (item.x < x || item.x + item.width > x + width) {
        this.root.scrollLeft = (item.x + (item.width - width) / 2) * this.scale;
      }
      if (item.y < y || item.y + BOX.height > y + height) {
        this.root.scrollTop = (item.y - height / 3) * this.scale;
      }
    }
    this.draw();
  }

  pick(item) {
    this.chosen = item;
    this.reveal(item);
    this.choose(item);
  }

  // The nearest box that passes `test`, after the chosen one or before it, going round.
  find(test, step = 1) {
    const boxes = step > 0 ? this.layout.boxes : this.layout.boxes.toReversed();
    return boxes.slice(boxes.indexOf(this.chosen) + 1).find(test) ?? boxes.find(test);
  }

  press(event) {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    const box = step && this.find(() => true, step);
    if (!box) return;
    event.preventDefault();
    this.pick(box);
  }

  draw() {
    if (!this.layout || this.root.hidden) return;
    const { x, y, width, height } = this.sight();
    const isSeen = (a) =>
      a.x < x + width && a.x + a.width > x && a.y < y + height && a.y + a.height > y;
    const isChosen = ({ from, to }) => from === this.chosen || to === this.chosen;
    const isCrossing = (edge) => !edge.isFar && edge.from.y < y + height && edge.to.y > y;
    const { boxes, edges, groups } = this.layout;
    const ended = edges.filter((edge) => isSeen(edge.from) || isSeen(edge.to));
    const crossing = edges.filter(
      (edge) => isCrossing(edge) && !isSeen(edge.from) && !isSeen(edge.to),
    );
    const shown = [...ended, ...crossing].slice(0, MOST_EDGES);
    const paths = (kind, some, path) =>
      shape("path", { class: `edges ${kind}`, d: some.map(path).join("") });
    this.canvas.setAttribute("viewBox", `${x} ${y} ${width} ${height}`);
    this.canvas.setAttribute("width", this.root.clientWidth);
    this.canvas.setAttribute("height", this.root.clientHeight);
    this.canvas.replaceChildren(
      ...groups.filter(isSeen).map((group) => this.figure(group, "group")),
      paths(
        "near",
        shown.filter((edge) => !edge.isFar),
        edgePath,
      ),
      paths(
        "far",
        shown.filter((edge) => edge.isFar),
        stubsPath,
      ),
      paths("chosen", edges.filter(isChosen).slice(0, MOST_EDGES), edgePath),
      ...boxes.filter(isSeen).map((box) => this.figure(box, "box")),
    );
  }

  figure(item, role) {
    const { x, y, width, height, kind, label, type } = item;
    const states = [role, kind, this.isLinked(item) && "linked", item === this.chosen && "chosen"];
    const texts =
      role === "group"
        ? [shape("text", { x: GROUP.side, y: 16 }, label)]
        : [
            shape("text", { x: width / 2, y: 15 }, label),
            shape("text", { x: width / 2, y: 28, class: "type" }, type),
          ];
    const rounding = kind === "input" || kind === "output" ? 14 : 6;
    const attributes = {
      class: states.filter(Boolean).join(" "),
      transform: `translate(${x},${y})`,
    };
    return Object.assign(
      shape("g", attributes, shape("rect", { width, height, rx: rounding }), ...texts),
      { item },
    );
  }
}
