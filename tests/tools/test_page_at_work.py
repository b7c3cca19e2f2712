"""Work in the inspector, on a program of real size."""

import json
import os
import re
import runpy
import socket
import subprocess
import sys

import numpy as np
import pytest
from pages import READY, click, texts, view
from small_sizes import SMALL
from systems import plain_numpy
from workloads import WORKLOADS

import nbtrace as nt

in_both_browsers = pytest.mark.parametrize("show", ["chromium", "firefox"], indirect=True)

CURSOR = "#code [aria-selected=true] .text"
SCREEN = 1280, 800


@pytest.fixture(scope="module")
def transformer():
    loss, params, data = WORKLOADS["transformer"][1](plain_numpy(), **SMALL["transformer"])
    return nt.inspect(nt.value_and_grad(loss))(params, *data)


@pytest.fixture
def page(show, transformer):
    return show(transformer, SCREEN, seconds=0)


def find(page, text):
    page.keyboard.press("/")
    page.keyboard.type(text)
    page.keyboard.press("Escape")


def wait_for_address(page, part):
    page.wait_for_url(re.compile(re.escape(part)), wait_until="commit")


@in_both_browsers
def test_search_covers_the_whole_listing_and_the_graph(page, transformer):
    lines = [line.split("  #")[0].rstrip() for line in str(transformer["traced"]).splitlines()]
    with_tanh = [line for line in lines if "tanh" in line]
    page.keyboard.press("/")
    page.keyboard.type("tanh")
    assert page.inner_text("#found") == f"{len(with_tanh)} found"
    for line in [*with_tanh, with_tanh[0]]:
        assert texts(page, CURSOR) == [line]
        page.keyboard.press("Enter")
    page.keyboard.press("Escape")
    find(page, "%15")
    assert texts(page, CURSOR)[0].startswith("  %15:")
    assert (
        page.inner_text("#found")
        == f"{sum(bool(re.search('%15[^0-9]', x + ' ')) for x in lines)} found"
    )
    view(page, "Graph")
    find(page, "= tanh ")
    assert texts(page, ".box.chosen.found text:first-of-type") == ["tanh"]


@in_both_browsers
def test_the_address_holds_the_place(page):
    click(page, ".pass", "simplify")
    wait_for_address(page, "pass=")
    find(page, "= tanh ")
    wait_for_address(page, "find=%3D+tanh+")
    before = page.inner_text("#title"), texts(page, CURSOR), texts(page, "#source .linked .text")
    page.reload()
    page.wait_for_selector(READY)
    view(page, "Graph")
    wait_for_address(page, "view=Graph")
    page.evaluate("history.back()")
    page.wait_for_selector("#code:not([hidden])")
    now = page.inner_text("#title"), texts(page, CURSOR), texts(page, "#source .linked .text")
    assert now == before and before[0] == "simplify"


def products(x, y):
    _unused, a, b = np.exp(x), np.sin(x) * np.cos(y), np.tanh(y) * np.sqrt(x)
    return a.sum(0) @ b.T


@in_both_browsers
def test_an_op_is_followed_through_the_passes_and_views(show):
    page = show(nt.inspect(products)(*np.ones((2, 99, 99))), seconds=0)
    page.locator("#code .line", has_text="= multiply").nth(1).click()
    click(page, ".pass", "fusion")
    listing = texts(page, "#code .text")
    tanh = next(re.match(r" *(%\d+):", line)[1] for line in listing if "= tanh" in line)
    assert f"= multiply {tanh}," in texts(page, CURSOR)[0]
    view(page, "Graph")
    assert texts(page, ".box.chosen text:first-of-type") == ["multiply"]
    page.keyboard.press("4")
    listing = texts(page, "#code .text")
    tanh = next(re.match(r" *(%\d+):", line)[1] for line in listing if "= tanh" in line)
    assert f"= multiply {tanh}," in texts(page, CURSOR)[0]


def test_the_page_names_the_pass_that_removed_an_op(show):
    report = nt.inspect(products, backend="numpy")(*np.ones((2, 9, 9)))
    page, culprit = show(report), next(x for x in report.stages if "= exp" not in str(x))
    click(page, "#code .line", "= exp")
    click(page, ".pass", "fusion")
    assert page.inner_text("#fate") == f"%0 = exp, of traced, is removed by {culprit.name}."
    assert texts(page, CURSOR) == []


def test_a_backward_pass_leads_to_the_backwards_kernel(show):
    page = show(nt.inspect(lambda x: np.tanh(x @ x), wrt=0)(np.ones((99, 99))), seconds=0)
    click(page, "#code .line", "= tanh")
    page.focus("#passes")
    page.keyboard.press("End")
    page.keyboard.press("4")
    assert page.inner_text("#title").startswith("backward")


def test_every_op_that_computes_reaches_a_kernel(transformer):
    """The page's answers rest on this."""
    nodes = transformer.stages[-1].graph.walk()
    reached = {x for node in nodes for x in transformer._lineage.ancestry(node)}
    computing = ("multiply", "add", "exp", "tanh", "sum", "matmul", "divide")
    lost = [
        x for x in transformer["fusion"].graph.walk() if x.op.name in computing and x not in reached
    ]
    assert lost == []


@in_both_browsers
def test_a_click_works_while_text_is_selected(page):
    box = page.locator("#code-3 .text").bounding_box()
    page.mouse.move(box["x"] + 20, box["y"] + 10)
    page.mouse.down()
    page.mouse.move(box["x"] + 120, box["y"] + 50, steps=4)
    page.mouse.up()
    assert page.evaluate("getSelection().toString()")
    click(page, ".pass", "simplify")
    assert page.inner_text("#title") == "simplify"


COPIED = """() => {
  const event = new ClipboardEvent("copy", { clipboardData: new DataTransfer(), bubbles: true });
  document.activeElement.dispatchEvent(event);
  return event.clipboardData.getData("text/plain");
}"""


def test_a_long_listing_is_copied_whole(show):
    report = nt.inspect(lambda x: np.sin(x) ** np.tanh(x))(np.ones(999))
    page, lines = show(report, SCREEN), report.kernels[0].asm.rstrip().split("\n")
    view(page, "Kernels")
    click(page, "#tools button", "Assembly")
    page.keyboard.press("Control+a")
    assert len(lines) > 500 and page.evaluate(COPIED).split("\n") == lines
    page.locator("#code-5 .text").click()
    page.locator("#code-5 .text").dblclick()
    page.evaluate("document.getElementById('code').scrollTop = 400 * 20")
    page.locator("#code-410 .text").click(modifiers=["Shift"])
    assert page.evaluate(COPIED).split("\n") == lines[5:411]


def test_the_source_is_that_which_was_traced(show, tmp_path):
    (file := tmp_path / "m.py").write_text("import numpy as np\ndef f(x):\n    return np.exp(x)\n")
    report = nt.inspect(runpy.run_path(str(file))["f"], backend="numpy")(np.ones(3))
    file.write_text("# a new line\n# and another\n" + file.read_text())
    page = show(report)
    click(page, "#code .line", "= exp")
    assert texts(page, "#source .linked .text") == ["    return np.exp(x)"]


CLIPPED = """selector => [...document.querySelectorAll(selector)].filter(own => {
  const box = own.getBoundingClientRect();
  const isCut = own.clientWidth && own.scrollWidth > own.clientWidth + 1;
  return box.width && (isCut || box.right > innerWidth + 1);
}).map(own => own.textContent)"""


@pytest.mark.parametrize("width", [800, 1280])
def test_nothing_is_clipped_and_saved_values_are_whole(show, width):
    loss, params, data = WORKLOADS["transformer"][1](plain_numpy(), **SMALL["transformer"])
    report = nt.inspect(loss, wrt=0)(params, *data)
    page = show(report, (width, 800), seconds=0)
    for name in ("IR", "Diff", "Graph", "Kernels", "Decisions", "Saved"):
        view(page, name)
        parts = "body, :is(header, footer, .bar) > *, button, .pass .name, #table, td, th"
        assert page.evaluate(CLIPPED, parts) == []
    assert len(texts(page, "th")) == 6 and texts(page, "td.reason") == [
        x.reason for x in report.saved
    ]
    name = page.locator("tr", has=page.locator("td.op", has_text="matmul")).first
    name.click()
    value = name.locator("td.value").inner_text()
    view(page, "IR")
    click(page, ".pass", "backward_opt")
    assert re.match(rf" *{value}: \S+ = matmul", texts(page, CURSOR)[0])


def test_a_line_or_a_group_leads_to_its_kernels(page, transformer):
    click(page, ".pass", "fusion")
    find(page, "= exp ")
    place = page.inner_text("#code [aria-selected=true] .place")
    page.keyboard.press("4")
    assert "= exp " in texts(page, CURSOR)[0]
    wanted = {x.name for x in transformer.kernels if f"# {place}\n" in x.source + "\n"}
    seen = set()
    for _ in wanted:
        seen.add(page.inner_text("#title"))
        page.keyboard.press("n")
    assert seen == wanted and len(wanted) > 1
    page.keyboard.type("3")
    find(page, "= tanh ")
    page.locator(".group.kernel text", has_text="tanh").first.click()
    page.keyboard.press("4")
    assert "tanh" in next(
        x.source for x in transformer.kernels if x.name == page.inner_text("#title")
    )


@in_both_browsers
def test_moving_about_a_tall_graph(page):
    def sight():
        return [*map(float, page.get_attribute("#canvas", "viewBox").split())]

    def drag(*points):
        page.mouse.move(*points[0])
        page.mouse.down()
        page.mouse.move(*points[1], steps=5)
        page.mouse.up()
        page.evaluate(
            "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"
        )

    view(page, "Graph")
    whole, first = float(page.get_attribute("#map", "viewBox").split()[3]), sight()
    drag((500, 600), (500, 300))
    assert whole > 5000 and sight()[1] - first[1] == pytest.approx(300 / 0.85, abs=5)
    box = page.locator("#map").bounding_box()
    drag(*[(box["x"] + 40, box["y"] + box["height"] * share) for share in (0.2, 0.7)])
    assert sight()[1] + sight()[3] / 2 == pytest.approx(0.7 * whole, rel=0.02)
    page.keyboard.type("--")
    width = sight()[2]
    click(page, ".pass", "simplify")
    assert sight()[2] == pytest.approx(width) and width > 1.5 * first[2]
    page.keyboard.press("f")
    assert sight()[3] >= float(page.get_attribute("#map", "viewBox").split()[3]) - 1


def test_missing_listings_are_marked(show):
    pytest.importorskip("numba_cuda")
    report = nt.inspect(lambda x: np.cumsum(x[::-1]) * 2, backend="cuda")(np.ones(10**6))
    for seconds, count in [(0, len(report.kernels)), (None, 0)]:
        page = show(report, seconds=seconds)
        view(page, "Kernels")
        assert texts(page, ".kernel .missing").count("incomplete") == count
        assert (f"{count} with listings missing" in page.inner_text("#summary")) == bool(count)
        assert ("PTX (missing)" in texts(page, "#tools button")) == bool(count)


@in_both_browsers
def test_panes_resize(page):
    for border, pane, change in [("#nav-border", "nav", 60), ("#aside-border", "aside", -60)]:
        box, before = page.locator(border).bounding_box(), page.locator(pane).bounding_box()
        page.mouse.move(box["x"] + 2, 400)
        page.mouse.down()
        page.mouse.move(box["x"] + 62, 400, steps=3)
        page.mouse.up()
        width = page.locator(pane).bounding_box()["width"]
        assert width == pytest.approx(before["width"] + change, abs=2)


# The colour of each text, and the first background behind it.
COLOURS = """() => [...document.querySelectorAll("body *:not(script)")]
  .filter(own => own.checkVisibility() && [...own.childNodes].some(x => x.data?.trim()))
  .map(own => {
    let behind = own, style = getComputedStyle(own);
    if (own.ownerSVGElement) {
      const fill = getComputedStyle(own.parentNode.firstChild).fill;
      if (!fill.startsWith("rgba")) return [style.fill, fill];
    }
    const background = () => getComputedStyle(behind).backgroundColor;
    while (background().startsWith("rgba")) behind = behind.parentElement;
    return [own.ownerSVGElement ? style.fill : style.color, background()];
  })"""


def luminance(colour):
    """As the Web Content Accessibility Guidelines define it."""
    parts = np.array(re.findall(r"\d+", colour), float) / 255
    linear = np.where(parts <= 0.04045, parts / 12.92, ((parts + 0.055) / 1.055) ** 2.4)
    return linear @ [0.2126, 0.7152, 0.0722] + 0.05


def test_text_has_contrast_in_the_dark(page):
    page.emulate_media(color_scheme="dark")
    click(page, ".pass", "simplify")
    find(page, "= tanh ")
    pairs = set()
    for key in "12346":
        page.keyboard.press(key)
        pairs |= {*map(tuple, page.evaluate(COLOURS))}
    page.emulate_media(color_scheme="light")
    assert len(pairs) > 15 and min(luminance(a) / luminance(b) for a, b in pairs) >= 4.5


SECRET, DATA = "a password", np.ones(9)


def decided(x, steps):
    layers = [np.sin, np.cos] * 10
    for i in range(steps):
        x = layers[i](x) * DATA
    print(len(SECRET))
    return x


def test_decisions_have_their_reasons_and_lines(show):
    page = show(nt.inspect(decided, backend="numpy")(np.ones(9), 20))
    view(page, "Decisions")
    rows = dict(zip(texts(page, "td.subject"), texts(page, "tbody tr"), strict=True))
    assert re.match(
        "unrolled.*could not be compiled as a loop.*Python int", rows["a loop of 20 steps"]
    )
    assert rows["print"].startswith("host call") and rows["DATA"].startswith("guard")
    assert "compiled in as 20" in rows["steps"] and SECRET not in rows["SECRET"]
    click(page, "td.subject", "a loop")
    assert texts(page, "#source .linked .text") == ["    for i in range(steps):"]


CELL = """
import numpy as np, nbtrace as nt
def wave(x):
    return np.sin(x) * 2
nt.inspect(wave, backend="numpy")(np.ones(9))
"""


def test_a_report_in_jupyter(browser, tmp_path):
    cell = {
        "cell_type": "code",
        "source": CELL,
        "metadata": {},
        "outputs": [],
        "execution_count": None,
    }
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python"}}
    notebook = {"cells": [cell], "metadata": kernel, "nbformat": 4, "nbformat_minor": 4}
    (tmp_path / "report.ipynb").write_text(json.dumps(notebook))
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={port}"]
    options += [f"--IdentityProvider.token={(token := os.urandom(16).hex())}"]
    folders = {f"JUPYTER_{x}_DIR": str(tmp_path / x) for x in ("CONFIG", "DATA", "RUNTIME")}
    command = [sys.executable, "-m", "notebook", *options]
    with subprocess.Popen(
        command, cwd=tmp_path, env=os.environ | folders, stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            next(line for line in server.stderr if "is running at" in line)
            page = browser("chromium")
            page.goto(f"http://127.0.0.1:{port}/notebooks/report.ipynb?token={token}")
            # A run is dropped until the kernel has answered, which gives the cell its language.
            page.click(".cm-content[data-language=python]")
            page.keyboard.press("Shift+Enter")
            frame = page.frame_locator("iframe[title='nbtrace report']")
            click(frame, "#code .line", "= sin")
            assert texts(frame, "#source .linked .text") == ["    return np.sin(x) * 2"]
            page.keyboard.press("3")
            assert texts(frame, ".box.chosen text:first-of-type") == ["sin"]
            page.goto("about:blank")
        finally:
            server.terminate()
