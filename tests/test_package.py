"""The package's layout, its documents and its examples."""

import re
import tomllib
from pathlib import Path

import numpy as np
import pytest
from support import run_python

import nbtrace as nt

ROOT = Path(__file__).parent.parent


def test_every_folder_is_listed_for_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {file.parent for top in ("nbtrace", "passes") for file in (ROOT / top).rglob("*.py")}
    names = {".".join(folder.relative_to(ROOT).parts) for folder in folders}
    assert {re.sub("^passes", "nbtrace.passes", name) for name in names} == set(listed)


def test_passes_is_importable_only_inside_the_package():
    source = "try:\n import passes\nexcept ImportError as error:\n print(error)"
    assert "nbtrace.passes" in run_python(source, cwd=ROOT)


def test_it_runs_without_scipy():
    source = """
        import sys
        sys.modules["scipy"] = None
        import numpy as np, nbtrace as nt
        print(nt.trace(nt.grad(np.sin))(0.0))
    """
    assert run_python(source) == "1.0"


def test_a_missing_extra_says_how_to_install_it():
    source = """
        import sys
        sys.modules["torch"] = sys.modules["mpi4py"] = None
        import nbtrace as nt
        for use in (lambda: nt.to_torch(abs), nt.distributed.allreduce):
            try:
                use()
            except nt.Error as error:
                print(isinstance(error, ImportError), error)
    """
    found = re.findall(r"True .*\n.*pip install \S*\[(\w+)\]", run_python(source))
    assert found == ["torch", "mpi"]


def test_the_manual_names_all_that_is_exported():
    manual = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in nt.__all__ if not re.search(rf"`(nt\.)?{name}\b", manual)] == []


@pytest.mark.parametrize(
    "page", ["README.md", "docs/api.md", "docs/python.md", "docs/partial-tracing.md"]
)
def test_code_blocks_run(page, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    (tmp_path / "page.py").write_text("\n".join(blocks))
    printed = run_python("import page", cwd=tmp_path)
    assert ("== fusion" in printed) == ("nt.inspect" in "".join(blocks))


def run_example(name):
    return run_python(
        f"import runpy; runpy.run_path({str(ROOT / 'examples' / name)!r}, run_name='__main__')"
    )


def test_the_digits_example_learns():
    assert float(re.search(r"test accuracy: ([\d.]+)%", run_example("train_digits.py"))[1]) >= 95


def test_the_inspection_example_shows_each_level():
    output = run_example("inspect_passes.py")
    assert all(word in output for word in ("graph ", "+++ simplify", "fused", "lanes=", "define "))


def test_the_partial_trace_example_trains_alike_in_all_three_ways():
    output = run_example("partial_trace_model.py")
    curves = np.array(
        [line.split()[2:] for line in output.splitlines() if " losses " in line], float
    )
    assert curves.shape[0] == 3 and curves[0, -1] < curves[0, 0] / 4
    np.testing.assert_allclose(curves[1:], curves[[0, 0]], rtol=1e-4)
    assert "bool[128, 64]" in output  # the dropout mask is kept, and not the draw


def test_the_gradient_penalty_example_brings_the_slope_to_one():
    slopes = re.findall(r"slope ([\d.]+)", run_example("gradient_penalty.py"))
    assert abs(float(slopes[-1]) - 1) < 0.15 < abs(float(slopes[0]) - 1)
