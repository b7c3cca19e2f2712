"""Run a task in the project's own virtual environment, which is set up first if need be."""

import argparse
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENT = ROOT / ".venv"
PROGRAMS = ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin")

# The extras that each task needs, and its commands.
TASKS = {
    "digits": ("examples", ["python examples/train_digits.py"]),
    "gpt2": ("gpt2", ["python examples/gpt2.py"]),
    "test": ("test", ["pytest -n auto --dist worksteal"]),
    "test-table": (
        "test",
        ["pytest -n auto tests/frontend/test_function_table.py --long --table-backend=cpu"],
    ),
    "fuzz": ("test-all", ["python tests/fuzz.py"]),
    "test-gpu": ("test-all,bench,cublas,cufft", ["python scripts/check_gpu.py"]),
    "lint": ("lint", ["ruff check .", "ruff format --check .", "mypy", "lint-imports"]),
    "test-aarch64": ("lint", ["python scripts/check_platform.py aarch64"]),
    "test-windows": ("lint", ["python scripts/check_platform.py windows"]),
    "install-check": ("lint", ["python scripts/check_install.py"]),
    "benchmark": ("bench", ["python benchmarks/compare.py"]),
    "benchmark-both-forms": ("bench", ["python benchmarks/both_forms.py"]),
    "benchmark-eager": ("bench", ["python benchmarks/eager.py"]),
    "benchmark-in-place": ("bench", ["python benchmarks/in_place.py"]),
    "benchmark-products": ("bench", ["python benchmarks/products.py"]),
    "benchmark-gpt2": ("bench", ["python benchmarks/gpt2.py"]),
    "benchmark-gpu": ("bench,cublas,cufft", ["python benchmarks/gpu.py"]),
    "benchmark-gpu-calls": ("cuda", ["python benchmarks/gpu_calls.py"]),
    "benchmark-plot": ("bench", ["python benchmarks/plot.py"]),
    "benchmark-python": ("bench", ["python benchmarks/python.py"]),
    "benchmark-scaling": ("bench", ["python benchmarks/scaling.py"]),
    "benchmark-solvers": ("bench", ["python benchmarks/solvers.py"]),
    "benchmark-sparse": ("bench", ["python benchmarks/sparse_matrices.py"]),
    "benchmark-transforms": ("bench", ["python benchmarks/transforms.py"]),
    "benchmark-tape": ("bench", ["python benchmarks/tape.py"]),
}


def run(program: str, *arguments: str) -> None:
    # Installing compiles no bytecode, since little of it is needed. So an import must keep it.
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    # Some machines pin NumPy's BLAS to an old CPU's kernels, which would flatter any comparison.
    if any(x.startswith("benchmarks/") for x in arguments):
        env = {key: value for key, value in env.items() if not key.startswith("OPENBLAS_")}
    if status := subprocess.call([PROGRAMS / program, *arguments], cwd=ROOT, env=env):
        sys.exit(status)


def set_up(extra: str) -> None:
    """Install the checkout with some extras, unless that is done for this very pyproject.toml."""
    stamp, wanted = ENVIRONMENT / f"installed-{extra}", (ROOT / "pyproject.toml").read_bytes()
    if stamp.exists() and stamp.read_bytes() == wanted:
        return
    print(f"Installing nbtrace[{extra}] into {ENVIRONMENT} ...", flush=True)
    if not (ENVIRONMENT / "pyvenv.cfg").exists():
        venv.create(ENVIRONMENT, with_pip=True, symlinks=os.name != "nt")
    run("python", "-m", "pip", "install", "--quiet", "--no-compile", "--editable", f".[{extra}]")
    stamp.write_bytes(wanted)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the task")
    args = parser.parse_args()
    extra, commands = TASKS[args.task]
    # These options go beyond the quick run. tests/conftest.py reads them too.
    if extra == "test" and any(x.startswith(("--all", "--long", "-m")) for x in args.arguments):
        extra = "test-all"
    set_up(extra)
    for command in commands:
        run(*command.split(), *args.arguments)


if __name__ == "__main__":
    main()
