// Draw the part of a laid-out graph that is in sight.

// Below `leastWithText`, boxes are drawn as one plain path.
const ZOOM = { leastWithText: 0.3, leastAtFirst: 0.85, most: 2 };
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

const outline = (items) =>
  items.map(({ x, y, width, height }) => `M${x},${y}h${width}v${height}h${-width}z`).join("");

class Drawing {
  // `choose(item)` is told of the box or group that is picked. `marks(item)` gives its classes.
  constructor(choose, marks) {
    Object.assign(this, { choose, marks, root: byId("drawing"), canvas: byId("canvas") });
    this.root.addEventListener("scroll", () => this.draw());
    this.root.addEventListener("keydown", (event) => this.press(event));
    this.canvas.addEventListener("click", (event) => {
      const item = event.target.closest("g")?.item;
      if (item) this.pick(item);
    });
    onDrag(this.canvas, (x, y) => this.root.scrollBy(-x, -y));
    const zoom = (event) => {
      if (!event.ctrlKey) return;
      event.preventDefault();
      this.zoomBy(Math.exp(-event.deltaY / 400));
    };
    this.root.addEventListener("wheel", zoom, { passive: false });
    byId("overview").addEventListener("pointerdown", (event) => this.centre(event));
    onDrag(byId("overview"), (x, y, event) => this.centre(event));
    new ResizeObserver(() => this.draw()).observe(this.root);
  }

  // On the point of the overview that the pointer is at.
  centre({ clientX, clientY }) {
    const { root } = this;
    const { x, y, width, height } = byId("map").getBoundingClientRect();
    root.scrollTo(
      ((clientX - x) / width) * root.scrollWidth - root.clientWidth / 2,
      ((clientY - y) / height) * root.scrollHeight - root.clientHeight / 2,
    );
  }

  fitting() {
    const { width, height } = this.layout.root;
    return Math.min((this.root.clientWidth - 20) / width, this.root.clientHeight / height, 1);
  }

  fit() {
    this.zoomBy(this.fitting() / this.scale);
  }

  zoomBy(factor) {
    this.isZoomed = true;
    const least = Math.min(this.fitting(), ZOOM.leastWithText);
    this.zoomTo(clamp(this.scale * factor, least, ZOOM.most));
  }

  // Once the user has zoomed, that holds for every pass.
  show(drawing) {
    const layout = (drawing.layout ??= layOut(drawing));
    if (layout === this.layout) return this.draw();
    Object.assign(this, { layout, chosen: null });
    const { width, height } = layout.root;
    byId("map").setAttribute("viewBox", `0 0 ${width} ${height}`);
    byId("map").firstElementChild.setAttribute("d", outline(layout.boxes));
    this.zoomTo(this.isZoomed ? this.scale : Math.max(this.fitting(), ZOOM.leastAtFirst));
    const top = layout.boxes.reduce((a, b) => (b.y < a.y ? b : a), layout.boxes[0]);
    this.root.scrollTo(top ? middle(top) * this.scale - this.root.clientWidth / 2 : 0, 0);
    this.reveal(top);
  }

  zoomTo(scale) {
    const { root } = this;
    const factor = scale / (this.scale ?? 1);
    const [x, y] = [root.scrollLeft + root.clientWidth / 2, root.scrollTop + root.clientHeight / 2];
    this.scale = scale;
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
    const whole = this.layout.root;
    byId("map").lastElementChild.setAttribute("d", outline([{ x, y, width, height }]));
    byId("overview").classList.toggle(
      "needless",
      width >= whole.width && height + 2 >= whole.height,
    );
    if (this.scale < ZOOM.leastWithText) {
      const lit = boxes.filter((box) => box === this.chosen || this.marks(box).some(Boolean));
      return this.canvas.replaceChildren(
        paths(
          "near",
          shown.filter((edge) => !edge.isFar),
          edgePath,
        ),
        shape("path", { class: "outline", d: outline(boxes.filter(isSeen)) }),
        shape("path", { class: "outline lit", d: outline(lit) }),
      );
    }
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
    const states = [role, kind, ...this.marks(item), item === this.chosen && "chosen"];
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
