"""The inspector's page, in a real browser."""

import importlib.util
import re
import runpy

import numpy as np
import pytest
from pages import READY, click, texts, view

import nbtrace as nt
from nbtrace.backends.cpu import jit
from nbtrace.backends.cuda import adapter

ARGS = np.ones((30, 20)), np.ones((50, 30)), np.ones((50, 20))


def loss(w, x, y):
    hidden = np.tanh(x @ w)
    error = hidden * 1 - y
    return np.mean(error**2)


@pytest.fixture(scope="module")
def report():
    return nt.inspect(loss)(*ARGS)


def without_comments(ir):
    return [re.sub(r" +# \S+$", "", line) for line in ir.splitlines()]


def test_passes_are_listed_and_each_shows_its_ir(show, report):
    page = show(report)
    stages = report.stages
    assert texts(page, ".pass .name") == [stage.name for stage in stages]
    assert texts(page, ".pass .nodes") == [str(len(list(s.graph.walk()))) for s in stages]
    assert all(float(time) >= 0 for time in texts(page, ".pass .time")[1:])
    assert texts(page, ".unchanged .name") == [s.name for s in stages if not s.diff()]
    assert texts(page, "#tabs button") == ["IR", "Diff", "Graph", "Kernels", "Decisions"]
    click(page, ".pass", "fusion")
    assert texts(page, "#code .text") == without_comments(str(report["fusion"]))


def test_a_diff_marks_what_changed_and_not_what_was_renumbered(show):
    def f(x, y):
        _unused, a = np.exp(x), np.exp(y)
        b = np.sin(a) + np.sin(a)
        for _ in range(12):
            b = np.cos(b)
        return b + x

    page = show(nt.inspect(f, backend="numpy")(np.ones(9), np.ones(9)))
    view(page, "Diff")
    click(page, "#passes .pass:not(.unchanged)", re.compile("dead_data|inline"))
    assert texts(page, ".removed .text") == ["  %0\N{PRIME}: f64[9] = exp %x"]
    assert texts(page, ".added") == []
    click(page, ".pass", "common_subexpressions")
    assert texts(page, ".added .text") == ["  %2: f64[9] = add %1, %1"]
    assert len(texts(page, ".removed")) == 2
    click(page, ".fold", "unchanged lines")
    assert sum("cos" in line for line in texts(page, "#code .text")) == 12
    click(page, ".pass", "fusion")
    assert texts(page, ".removed") == [] and len(texts(page, ".added")) == 3
    click(page, ".pass", "forwarding")
    assert "changed nothing" in page.inner_text("#note")


def test_source_and_ir_are_linked_both_ways(show, report):
    page = show(report)
    click(page, "#code .line", "subtract")
    assert texts(page, "#source .linked .text") == ["    error = hidden * 1 - y"]
    click(page, "#source .line", "np.tanh")
    first, second = texts(page, "#code .linked .text")
    assert "matmul" in first and "tanh" in second
    click(page, "#source .line", "np.tanh")
    assert texts(page, "#code [aria-selected=true] .text") == [second]
    assert "def report" not in page.inner_text("#source")


def test_several_files_and_a_function_without_source(show, tmp_path):
    steps = [eval("lambda x: np.sin(x)")]
    for folder, op in (("one", "exp"), ("two", "cos")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "m.py").write_text(f"import numpy as np\nf = lambda x: np.{op}(x)\n")
        steps.append(runpy.run_path(str(tmp_path / folder / "m.py"))["f"])
    chained = eval("lambda x: a(b(c(x)))", dict(zip("abc", steps, strict=True)))
    page = show(nt.inspect(chained, backend="numpy")(np.ones(9)))
    assert texts(page, "#source .file") == ["two/m.py", "one/m.py", "<string>"]
    for op, line in (("exp", "np.exp(x)"), ("cos", "np.cos(x)"), ("sin", "(no source)")):
        click(page, "#code .line", f"= {op}")
        assert line in page.inner_text("#source .linked")
    assert texts(page, "#tabs button") == ["IR", "Diff", "Graph", "Decisions"]


def is_inside(inner, outer):
    sides = ("x", "width"), ("y", "height")
    return all(0 <= inner[at] - outer[at] <= outer[size] - inner[size] for at, size in sides)


def test_the_drawing_groups_each_kernels_nodes(show, report):
    page = show(report)
    view(page, "Graph")
    assert texts(page, ".group") == []
    click(page, ".pass", "fusion")
    bodies = [n.attrs["body"] for n in report["fusion"].graph.nodes if n.op.name == "fused"]
    assert texts(page, ".group.kernel") == [body.name for body in bodies]
    boxes = [box.bounding_box() for box in page.locator(".box rect").all()]
    groups = [group.bounding_box() for group in page.locator(".group rect").all()]
    inside = [sum(is_inside(box, group) for box in boxes) for group in groups]
    assert inside == [len(body.nodes) for body in bodies]
    click(page, ".box", "subtract")
    assert "error =" in page.inner_text("#source .linked")
    click(page, "#source .line", "np.tanh")
    assert texts(page, ".box.linked text:first-of-type") == ["matmul", "tanh"]
    click(page, ".pass", "vectorise")
    assert page.inner_text("#title") == "fusion" and "loop IR" in page.inner_text("#note")


def branching(x):
    while x.sum() < 100:
        x = nt.cond(x[0] > 1, lambda v: np.sort(v) * 2, lambda v: np.cumsum(v) + 1, x)
    return x


@pytest.mark.parametrize("fn", [branching, lambda x: x, lambda x: None])
def test_every_view_of_every_stage_opens(show, fn):
    report = nt.inspect(fn, passes=[])(np.ones(9))
    page = show(report, seconds=0)
    page.evaluate(
        "keys => [...keys].forEach(key => dispatchEvent(new KeyboardEvent('keydown', {key})))",
        "n2n3nj1" * len(report.stages) + "4jn3",
    )
    assert texts(page, ".pass[aria-selected=true] .name") == ["buffer_planning"]
    assert bool(texts(page, ".group.region")) == (fn is branching)


def test_programs_and_saved_values(show):
    report = nt.inspect(loss, wrt=0, backend="numpy")(*ARGS)
    page = show(report)
    assert texts(page, "#passes .heading") == ["main", "joint", "forward", "backward"]
    view(page, "Saved")
    assert texts(page, "td.op") == [value.name for value in report.saved]
    assert texts(page, "td.reason") == [value.reason for value in report.saved]
    click(page, "td.op", "matmul")
    assert "x @ w" in page.inner_text("#source .linked")


def assert_listed(page, title, text):
    click(page, "#tools button", title)
    lines = texts(page, "#code .text")
    assert lines and lines == text.splitlines()[: len(lines)]


def test_kernels_have_loop_ir_llvm_and_assembly(show, report):
    page, kernel = show(report), report.kernels[2]
    view(page, "Kernels")
    assert texts(page, "#kernels .name") == [kernel.name for kernel in report.kernels]
    click(page, "#source .line", "error =")
    assert page.inner_text("#title") == kernel.name
    assert texts(page, "#code .text") == without_comments(kernel.source)
    assert_listed(page, "LLVM", kernel.llvm)
    assert_listed(page, "Assembly", kernel.asm)


def test_equal_kernels_are_compiled_once_and_none_after_the_time_is_spent(show, monkeypatch):
    compiled, listings = [], jit.listings
    monkeypatch.setattr(jit, "listings", lambda *args: compiled.append(args) or listings(*args))
    report = nt.inspect(lambda a, b, c: (a + 1, b + 1, c + 2), opt_level=1)(*np.ones((3, 9)))
    page = show(report, seconds=0)
    view(page, "Kernels")
    click(page, "#tools button", "LLVM")
    assert not compiled and "report.kernels[0].llvm" in page.inner_text("#note")
    page = show(report)
    assert (len(report.kernels), len(compiled)) == (3, 2)
    view(page, "Kernels")
    page.keyboard.press("j")
    assert_listed(page, "LLVM", report.kernels[0].llvm)
    assert report.kernels[0].name in page.inner_text("#detail")


@pytest.mark.parametrize("has_extra", [False, True])
def test_cuda_kernels_have_python_and_ptx(show, monkeypatch, has_extra):
    if has_extra:
        pytest.importorskip("numba_cuda")
    else:
        find = importlib.util.find_spec
        monkeypatch.setattr(
            importlib.util, "find_spec", lambda n, *p: None if n == "numba_cuda" else find(n, *p)
        )
        adapter.to_ptx.cache_clear()
    report = nt.inspect(lambda x: x + 1, backend="cuda")(np.ones(999))
    page, (kernel,) = show(report), report.kernels
    view(page, "Kernels")
    assert_listed(page, "numba Python", kernel.source)
    if has_extra:
        assert_listed(page, "PTX", kernel.ptx)
    else:
        click(page, "#tools button", "PTX")
        assert "nbtrace[cuda]" in page.inner_text("#note")


def test_keys_and_colour_schemes(show, report):
    page = show(report)
    page.keyboard.type("jjk")
    assert page.inner_text("#title") == report.stages[1].name
    page.keyboard.type("J2n")
    assert page.inner_text("#title") == next(s.name for s in report.stages[2:] if s.diff())
    assert page.locator("#code :is(.added, .removed)[aria-selected=true]").count() == 1
    page.keyboard.type("1")
    page.focus("#passes")
    for key in ("Home", "Tab", "Tab", "Home", "ArrowDown"):
        page.keyboard.press(key)
    assert page.inner_text("#title") == "traced" and "x @ w" in page.inner_text("#source .linked")
    backgrounds = set()
    for scheme in ("dark", "light"):
        page.emulate_media(color_scheme=scheme)
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2


MARKUP = "<img src=x onerror=document.title=1><!-- \"'&amp;$data\u2028"
HOSTILE = f"</script><script>document.title=1</script>{MARKUP}"


@pytest.mark.parametrize("is_framed", [False, True])
def test_hostile_names_stay_text(show, tmp_path, is_framed):
    file = tmp_path / f"{MARKUP}.py"
    line = f"    return np.sin(*d.values()).sum()  # {HOSTILE}."
    file.write_text(f"import numpy as np\ndef f(d):\n{line}\n", encoding="utf-8")
    f = runpy.run_path(str(file))["f"]

    def same(graph):
        return graph

    name = f.__name__ = same.__name__ = f"{HOSTILE}\ud800."
    report = nt.inspect(f, wrt=0, passes=[same])({name: np.ones(9)})
    page = show(report._repr_html_()).frames[1] if is_framed else show(report)
    page.wait_for_selector(READY)

    def plain(selector):
        """Lone surrogates do not survive the way from the browser."""
        script = "all => all.map(e => e.textContent.replace('\\ud800', ''))"
        return page.locator(selector).evaluate_all(script)

    assert plain("h1") == [f"{HOSTILE}."] and f"{HOSTILE}." in plain(".pass .name")
    assert plain("#source .file") == [file.name] and line in plain("#source .text")
    for title in ("Diff", "Graph", "Kernels", "Decisions", "Saved"):
        view(page, title)
        assert page.locator("img").count() == 0 and page.locator("script").count() == 2
    assert plain("td.where") == [f"{file.name}:3"]
    assert page.title().endswith("nbtrace")


def test_the_policy_forbids_all_but_the_pages_own_script_and_style(report, tmp_path):
    report.save_html(str(tmp_path / "report.html"))
    text = (tmp_path / "report.html").read_text(encoding="utf-8")
    policy = re.search(r'"Content-Security-Policy"\s+content="(.*?)"', text)[1]
    assert "default-src 'none'" in policy
    allowed = {word for rule in policy.split(";") for word in rule.split()[1:]}
    assert all(word == "'none'" or word.startswith("'sha256-") for word in allowed)


def test_two_reports_share_a_notebook_and_leave_it_alone(show, report):
    other = nt.inspect(branching, backend="numpy")(np.ones(9))
    page = show(f"<!doctype html><h1>Notebook</h1>{report._repr_html_()}{other._repr_html_()}")
    first, second = (page.frame_locator("iframe").nth(n) for n in range(2))
    click(first, ".pass", "simplify")
    assert [texts(f, "#title") for f in (first, second)] == [["simplify"], ["traced"]]
    assert texts(first, "h1") + texts(second, "h1") == ["loss", "branching"]
    assert page.locator("[id], style, script").count() == 0


def test_five_thousand_nodes_keep_the_document_small(show):
    def chain(x, factors):
        for factor in factors:
            x = np.tanh(x * factor) * 1
        return np.exp(x)

    report = nt.inspect(chain, backend="numpy")(np.ones(9), list(np.ones((1250, 9))))
    assert len(report["traced"].graph.nodes) > 5000
    page = show(report)
    page.focus("#code")
    page.keyboard.press("End")
    assert texts(page, "#code .text")[-3:] == without_comments(str(report["traced"]))[-3:]
    click(page, ".pass", "fusion")
    for key in "123":
        page.keyboard.press(key)
        assert page.locator("*").count() < 3000
    click(page, "#source .line", "np.exp")
    assert texts(page, ".box.linked text:first-of-type") == ["exp"]
    view(page, "Diff")
    click(page, ".pass", "simplify")
    # Each product with 1 goes, and its one reader changes.
    assert page.inner_text("#detail").startswith("+1,250 \N{MINUS SIGN}2,500 ")
