// The borders between the panes, which a pointer or the arrow keys move.

const LEAST_PANE = 120;

function resizable(border, pane, sign) {
  const isFlat = () => border.offsetWidth > border.offsetHeight;
  const resize = (by) => {
    const [side, now] = isFlat() ? ["height", pane.offsetHeight] : ["width", pane.offsetWidth];
    const main = document.querySelector("main");
    const most = now + (isFlat() ? main.offsetHeight : main.offsetWidth) - 2 * LEAST_PANE;
    const size = clamp(now + sign * by, LEAST_PANE, Math.max(most, LEAST_PANE));
    document.body.style.setProperty(`--${pane.localName}-${side}`, `${size}px`);
  };
  onDrag(border, (x, y) => resize(isFlat() ? y : x));
  border.addEventListener("keydown", ({ key }) => {
    resize({ ArrowLeft: -20, ArrowUp: -20, ArrowRight: 20, ArrowDown: 20 }[key] ?? 0);
  });
}

resizable(byId("nav-border"), document.querySelector("nav"), 1);
resizable(byId("aside-border"), document.querySelector("aside"), -1);
