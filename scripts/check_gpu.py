"""Run the tests and the benchmark on a GPU, with this Python's packages, and write a report.

It needs no network, and installs nothing into the environment. It fails if there is no GPU, if a
part fails, or if the time runs out.
"""

import argparse
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent

# So many of the last lines that a part printed go into the report. Its log has them all.
REPORTED_LINES = 60

SET_UP = """
import importlib.metadata, platform
print("Python", platform.python_version())
for name in "numpy numba numba-cuda cuda-bindings cuda-core nvmath-python torch jax".split():
    for found in list(importlib.metadata.distributions(name=name))[:1]:
        print(name, found.version, flush=True)

import numpy as np, nbtrace as nt
from nbtrace.runtime.devices import gpu
assert nt.trace(np.square, backend="cuda")(np.arange(3.0)).tolist() == [0, 1, 4]
assert gpu().stream is not None, "this is numba's simulator: unset NUMBA_ENABLE_CUDASIM"
print("Large products go to", "cuBLAS" if gpu().machine.has_blas else "generated kernels")
print("Fourier transforms go to", "cuFFT" if gpu().machine.has_fft else "the host")
"""

SANITISED = """
import nbtrace as nt
from systems import plain_numpy
from workloads import WORKLOADS
for name in ("softmax_xent", "layernorm"):
    loss, params, data = WORKLOADS[name][1](plain_numpy(), rows=300)
    print(name, nt.trace(nt.value_and_grad(loss), backend="cuda")(params, *data)[0])
"""


class Outcome(NamedTuple):
    verdict: str
    seconds: float
    output: str


def commands() -> dict[str, list[str]]:
    """The parts by name. The sanitizer's are there only where the toolkit has it."""
    python = sys.executable
    workers = ["-n", "auto"] if importlib.util.find_spec("xdist") else []
    tests = ["-m", "gpu", "-q", "-rfEs", "--tb=short", *workers, "tests/backends/cuda"]
    parts = {"set-up": [python, "-c", SET_UP], "tests": [python, "-m", "pytest", *tests]}
    if sanitizer := shutil.which("compute-sanitizer"):
        for tool in ("memcheck", "racecheck"):
            # nbtrace asks the driver questions to which an error is an answer.
            options = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
            parts[tool] = [sanitizer, *options, python, "-c", SANITISED]
    return parts | {"benchmark": [python, "benchmarks/gpu.py"]}


def environment(scratch: Path, wheels: Path | None) -> dict[str, str]:
    paths = [ROOT, ROOT / "benchmarks"]
    if wheels:
        paths.append(scratch / "site")
        options = ["--quiet", "--no-index", "--no-deps", "--no-compile", "--target", paths[-1]]
        install = [sys.executable, "-m", "pip", "install", *options, *wheels.glob("*.whl")]
        subprocess.run(install, check=True)
    path = os.pathsep.join(filter(None, [*map(str, paths), os.environ.get("PYTHONPATH")]))
    cache = str(scratch / "cache")
    return os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "NBTRACE_CACHE_DIR": cache}


def run(command: list[str], env: dict[str, str], log: Path, deadline: float) -> Outcome:
    start = time.monotonic()
    with log.open("wb") as file:
        process = subprocess.Popen(
            command, cwd=ROOT, env=env, stdout=file, stderr=file, start_new_session=True
        )
    try:
        verdict = "FAILED" if process.wait(max(deadline - start, 0)) else "passed"
    except subprocess.TimeoutExpired:
        verdict = "OUT OF TIME"
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)  # with its workers
    return Outcome(verdict, time.monotonic() - start, log.read_text(errors="replace"))


def section(name: str, outcome: Outcome) -> str:
    lines = "".join(f"    {line}\n" for line in outcome.output.splitlines()[-REPORTED_LINES:])
    return f"## {name}: {outcome.verdict} after {outcome.seconds:.0f} s\n\n{lines}\n"


def main() -> None:
    parts = commands()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="part", help=f"of {', '.join(parts)}")
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu", help="for the report")
    parser.add_argument("--wheels", type=Path, help="a folder of wheels that the machine lacks")
    parser.add_argument("--seconds", type=float, default=570, help="default: %(default)s")
    args = parser.parse_args()
    if unknown := {*args.names} - {*parts}:
        parser.error(f"unknown: {', '.join(sorted(unknown))}")
    if args.wheels and not any(args.wheels.glob("*.whl")):
        parser.error(f"there is no wheel in {args.wheels}")
    deadline, report, failed = time.monotonic() + args.seconds, "# nbtrace on a GPU\n\n", False
    args.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        env = environment(Path(scratch), args.wheels)
        for name in dict.fromkeys(["set-up", *(args.names or parts)]):
            outcome = run(parts[name], env, args.out / f"{name}.log", deadline)
            print(text := section(name, outcome), end="", flush=True)
            (args.out / "report.md").write_text(report := report + text, encoding="utf-8")
            failed |= outcome.verdict != "passed"
            if failed and name == "set-up":
                break
    print(f"The report is {args.out / 'report.md'}.")
    sys.exit(failed)


if __name__ == "__main__":
    main()
