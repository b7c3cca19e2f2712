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

// `move(x, y, event)` is told of each step. A press that stays within `SLIP` pixels is a click.
const SLIP = 4;

function onDrag(target, move) {
  target.addEventListener("pointerdown", (start) => {
    let last = start;
    const follow = (event) => {
      const [x, y] = [event.clientX - last.clientX, event.clientY - last.clientY];
      if (!event.buttons) return target.removeEventListener("pointermove", follow);
      if (last === start && Math.hypot(x, y) < SLIP && target.role !== "separator") return;
      target.setPointerCapture(event.pointerId);
      last = event;
      move(x, y, event);
    };
    if (target.role === "separator") target.setPointerCapture(start.pointerId);
    target.addEventListener("pointermove", follow);
    addEventListener("pointerup", () => target.removeEventListener("pointermove", follow), {
      once: true,
    });
  });
}

class List {
  // `choose(row, how)` is told of a click, of Enter, and of each move of the cursor.
  constructor(id, choose) {
    this.root = byId(id);
    this.sheet = element("div", "sheet");
    Object.assign(this, { choose, rows: [], cursor: -1 });
    Object.assign(this.root, { className: "list", role: "listbox", tabIndex: 0 });
    this.root.append(this.sheet);
    this.root.addEventListener("scroll", () => this.follow());
    this.root.addEventListener("keydown", (event) => this.press(event));
    this.root.addEventListener("pointerdown", (event) => (this.pressed = event));
    this.root.addEventListener("click", (event) => {
      const row = event.target.closest(".row");
      const { clientX, clientY } = this.pressed ?? event;
      // A drag or a double click selects text, which drawing the rows again would undo.
      const hasMoved = Math.hypot(event.clientX - clientX, event.clientY - clientY) > SLIP;
      const isSelecting = (hasMoved || event.detail > 1 || event.shiftKey) && this.selected();
      if (row && !isSelecting) this.pick(Number(row.dataset.index), true);
    });
    addEventListener("pointerdown", () => (this.isAllSelected = false));
    addEventListener("copy", (event) => this.copy(event));
    new ResizeObserver(() => this.draw()).observe(this.root);
  }

  // `render(row)` gives a row's element. `columns` is the width of the widest, in characters.
  show(rows, render, columns = 0) {
    Object.assign(this, { rows, render, columns, cursor: -1, isAllSelected: false });
    this.sheet.style.height = `${rows.length * ROW_HEIGHT}px`;
    this.sheet.style.width = `${columns}ch`;
    this.draw();
  }

  selectAll() {
    getSelection().selectAllChildren(this.sheet);
    this.isAllSelected = true;
  }

  // The rows in which the selection starts and ends, if it is in this list.
  selected() {
    const selection = getSelection();
    if (selection.isCollapsed) return null;
    const { startContainer, endContainer } = selection.getRangeAt(0);
    const rows = [startContainer, endContainer].map((node) =>
      [...this.sheet.children].find((row) => row.contains(node)),
    );
    return rows.every(Boolean) ? rows : null;
  }

  // The browser would copy only the rows that have elements. From several rows, it gets them whole.
  copy(event) {
    const [first, last] = this.selected()?.map((row) => Number(row.dataset.index)) ?? [];
    if (this.root.hidden || (!this.isAllSelected && first === last)) return;
    const rows = this.isAllSelected ? this.rows : this.rows.slice(first, last + 1);
    const texts = rows.flatMap((row) => row.hidden ?? row).map((row) => row.text ?? row.name ?? "");
    event.clipboardData.setData("text/plain", texts.join("\n"));
    event.preventDefault();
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
    this.sheet.replaceChildren(...this.made(...this.range()));
    this.root.setAttribute("aria-activedescendant", `${this.root.id}-${this.cursor}`);
  }

  // Scrolling keeps the rows that stay in sight, and those that hold the selection's ends.
  follow() {
    const [first, end] = this.range();
    const ends = [getSelection().anchorNode, getSelection().focusNode];
    const kept = new Map();
    for (const row of [...this.sheet.children]) {
      const index = Number(row.dataset.index);
      const stays = (index >= first && index < end) || ends.some((node) => row.contains(node));
      if (stays) kept.set(index, row);
      else row.remove();
    }
    for (let index = first; index < end; index++) {
      const next = [...kept].find(([own]) => own > index)?.[1] ?? null;
      if (!kept.has(index)) this.sheet.insertBefore(this.made(index, index + 1)[0], next);
    }
    if (this.isAllSelected) this.selectAll();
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
