"""Install from a wheel and from a git URL, and run the README's example outside the checkout."""

import os
import re
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

CHECKS = """
import importlib.util, pathlib, sys
assert pathlib.Path(nt.passes.__file__).resolve().is_relative_to(pathlib.Path(sys.prefix).resolve())
assert (pathlib.Path(nt.__file__).parent / "py.typed").exists()
assert not any(map(importlib.util.find_spec, ["passes", "scipy"]))
assert "</script>" in pathlib.Path("step.html").read_text(encoding="utf-8")
h = np.tanh(x @ w)
np.testing.assert_allclose(value, loss(w, x, y))
np.testing.assert_allclose(dw, x.T @ (2 * (h - y) * (1 - h * h)) / y.size, atol=1e-14)
"""


def main() -> None:
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    example = blocks[1]  # it needs no SciPy
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        # `build` makes the wheel from the sdist, which checks both.
        build = [sys.executable, "-m", "build", "--outdir", folder, ROOT]
        subprocess.run(build, check=True, stdout=subprocess.DEVNULL)
        (wheel,) = folder.glob("*.whl")
        for name, source in [("wheel", wheel), ("git", f"git+{ROOT.as_uri()}")]:
            venv.create(folder / name, with_pip=True, symlinks=os.name != "nt")
            python = folder / name / ("Scripts" if os.name == "nt" else "bin") / "python"
            subprocess.run(
                [python, "-m", "pip", "install", "--quiet", "--no-compile", source], check=True
            )
            command = [python, "-I", "-c", example + CHECKS]
            subprocess.run(command, check=True, cwd=folder, stdout=subprocess.DEVNULL)
            print(f"Installed from {name}: the example runs and is right.")


if __name__ == "__main__":
    main()
