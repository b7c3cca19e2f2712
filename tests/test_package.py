"""The package's layout and its documents."""

import re
import tomllib
from pathlib import Path

import pytest
from support import run_python, run_script

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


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


def blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


# The page on CUDA needs a device, so the tests of that back end run it.
RUNNABLE = [p for p in PAGES if "import" in "".join(blocks(p)) and p.name != "cuda.md"]


@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.name)
def test_code_blocks_run(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join([*blocks(page), "print('the end')"]))
    assert run_script("page.py", cwd=tmp_path).endswith("the end")


def test_every_link_leads_to_a_file_and_a_heading():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings}

    for page in PAGES:
        for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
            target = page.parent / (file or page.name)
            assert target.exists() and (not anchor or anchor in anchors(target)), (page, file)
