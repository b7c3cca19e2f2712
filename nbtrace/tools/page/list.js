// Elements, and lists that make elements only for the rows in sight.

const ROW_HEIGHT = 20;
const SPARE_ROWS = 8;

const byId = (id) => document.getElementById(id);
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));

// Strings become text nodes. Nothing on this page is ever parsed as markup.
function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

class List {
  // `choose(row, how)` is told of a click, of Enter, and of each move of the cursor.
  constructor(id, choose) {
    this.root = byId(id);
    this.sheet = element("div", "sheet");
    Object.assign(this, { choose, rows: [], cursor: -1, first: 0 });
    Object.assign(this.root, { className: "list", role: "listbox", tabIndex: 0 });
    this.root.append(this.sheet);
    this.root.addEventListener("scroll", () => this.follow());
    this.root.addEventListener("keydown", (event) => this.press(event));
    this.root.addEventListener("click", (event) => {
      const row = event.target.closest(".row");
      // A drag selects text for copying, which drawing the rows again would undo.
      if (row && getSelection().isCollapsed) this.pick(Number(row.dataset.index), true);
    });
    new ResizeObserver(() => this.draw()).observe(this.root);
  }

  // `render(row)` gives a row's element. `columns` is the width of the widest, in characters.
  show(rows, render, columns = 0) {
    Object.assign(this, { rows, render, columns, cursor: -1 });
    this.sheet.style.height = `${rows.length * ROW_HEIGHT}px`;
    this.sheet.style.width = `${columns}ch`;
    this.draw();
  }

  range() {
    const top = Math.floor(this.root.scrollTop / ROW_HEIGHT);
    const count = Math.ceil(this.root.clientHeight / ROW_HEIGHT);
    return [Math.max(0, top - SPARE_ROWS), Math.min(this.rows.length, top + count + SPARE_ROWS)];
  }

  made(from, to) {
    return this.rows.slice(from, Math.max(from, to)).map((row, offset) => {
      const index = from + offset;
      const made = this.render(row);
      made.classList.add("row");
      Object.assign(made, { id: `${this.root.id}-${index}`, role: "option" });
      made.ariaSelected = index === this.cursor;
      made.dataset.index = index;
      made.style.top = `${index * ROW_HEIGHT}px`;
      return made;
    });
  }

  draw() {
    [this.first, this.end] = this.range();
    this.sheet.replaceChildren(...this.made(this.first, this.end));
    this.root.setAttribute("aria-activedescendant", `${this.root.id}-${this.cursor}`);
  }

  // Scrolling keeps the rows that stay in sight, and with them any selected text.
  follow() {
    const [first, end] = this.range();
    for (const row of [...this.sheet.children]) {
      if (row.dataset.index < first || row.dataset.index >= end) row.remove();
    }
    this.sheet.prepend(...this.made(first, Math.min(end, this.first)));
    this.sheet.append(...this.made(Math.max(first, this.end), end));
    [this.first, this.end] = [first, end];
  }

  // A row just out of sight comes in at the edge, and a far one in the upper part.
  moveTo(index) {
    this.cursor = index;
    const { scrollTop, clientHeight } = this.root;
    const top = index * ROW_HEIGHT;
    const nearest = clamp(scrollTop, top + ROW_HEIGHT - clientHeight, top);
    const isFar = Math.abs(nearest - scrollTop) > 2 * ROW_HEIGHT;
    if (index >= 0) this.root.scrollTop = isFar ? top - clientHeight / 3 : nearest;
    this.draw();
  }

  pick(index, isPressed) {
    const isRepeated = index === this.cursor;
    this.moveTo(index);
    this.choose(this.rows[index], { isPressed, isRepeated });
  }

  // The nearest row that passes `test`, after the cursor or before it, going round; or -1.
  find(test, step = 1) {
    const count = this.rows.length;
    let index = this.cursor < 0 && step < 0 ? 0 : this.cursor;
    for (let tried = 0; tried < count; tried++) {
      index = (index + step + count) % count;
      if (test(this.rows[index], index)) return index;
    }
    return -1;
  }

  step(by, test = () => true) {
    const fits = (row) => row && !row.isHeading && test(row);
    const direction = Math.sign(by);
    const start = clamp(this.cursor + by, 0, this.rows.length - 1);
    for (const way of Math.abs(by) > 1 ? [direction, -direction] : [direction]) {
      for (let index = start; this.rows[index]; index += way) {
        if (fits(this.rows[index])) return index === this.cursor || this.pick(index, false);
      }
    }
  }

  press(event) {
    const page = Math.max(1, Math.floor(this.root.clientHeight / ROW_HEIGHT) - 1);
    const all = this.rows.length;
    const steps = {
      ArrowDown: 1,
      ArrowUp: -1,
      PageDown: page,
      PageUp: -page,
      End: all,
      Home: -all,
    };
    if (event.key === "Enter" && this.cursor >= 0) this.pick(this.cursor, true);
    else if (steps[event.key]) this.step(steps[event.key]);
    else return;
    event.preventDefault();
  }
}
