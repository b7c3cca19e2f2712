"""Run the README's examples and a sample of the tests on another platform, under emulation.

`aarch64` runs Debian's Python for Arm under qemu, and needs Debian's `apt-get`. `windows` runs
conda-forge's Python under Wine, and needs `wine` and `micromamba`. What they download is kept in
`build/platforms`. An emulator cannot show faults of memory ordering.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
PYTHON = "3.11"  # that of Debian 12

# Tracing, vectors and maths, products, threads, LAPACK, calls to Python, and errors.
TESTS = ["tests/test_platform.py"]


class Platform(NamedTuple):
    """The command that starts its Python, and what that needs in its environment."""

    python: list[str | Path]
    variables: dict[str, str]


def run(*command: str | Path, cwd: Path = ROOT) -> None:
    subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.DEVNULL)


def install_packages(site: Path, *tags: str) -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    options = ["--quiet", "--no-compile", "--only-binary=:all:", f"--python-version={PYTHON}"]
    options += [f"--platform={tag}" for tag in tags]
    # pip reads a requirement's markers as for this machine, and so misses pytest's colorama.
    packages = [*project["dependencies"], "scipy", "pytest", "colorama"]
    run(sys.executable, "-m", "pip", "install", "--target", site, *options, *packages)


def unpack_debian(folder: Path, architecture: str | None, *packages: str) -> None:
    """With what they depend on, and without touching the system's own packages or lists."""
    state = folder.with_suffix(".apt")
    for name in ("lists/partial", "archives/partial"):
        (state / name).mkdir(parents=True, exist_ok=True)
    (state / "status").touch()
    settings = {"Dir::State::Lists": state / "lists", "Dir::State::status": state / "status"}
    settings |= {"Dir::Cache": state}
    options = [f"-o{name}={value}" for name, value in settings.items()]
    if architecture:
        options += [f"-oAPT::Architecture{s}={architecture}" for s in ("", "s")]
    apt = ["apt-get", "-qq", "-oDebug::NoLocking=1", "-oAPT::Sandbox::User=root", *options]
    run(*apt, "update")
    run(*apt, "install", "-y", "--download-only", "--no-install-recommends", *packages)
    for package in state.glob("archives/*.deb"):
        run("dpkg", "--extract", package, folder)
    shutil.rmtree(state)


def aarch64(folder: Path, is_new: bool) -> Platform:
    if is_new:
        unpack_debian(folder / "qemu", None, "qemu-user-static")
        unpack_debian(folder / "root", "arm64", f"python{PYTHON}", "libstdc++6", "libgomp1")
        tags = ("manylinux_2_28", "manylinux_2_27", "manylinux2014")
        install_packages(folder / "site", *(f"{tag}_aarch64" for tag in tags))
    qemu = [
        folder / "qemu/usr/bin/qemu-aarch64-static",
        "-cpu",
        "neoverse-n1",
        "-L",
        folder / "root",
    ]
    python = [*qemu, folder / f"root/usr/bin/python{PYTHON}"]
    return Platform(python, {"PYTHONPATH": f"{folder / 'site'}:{folder / 'source'}"})


def windows(folder: Path, is_new: bool) -> Platform:
    if missing := [name for name in ("wine", "micromamba") if not shutil.which(name)]:
        sys.exit(f"This needs {' and '.join(missing)} on the PATH.")
    if is_new:
        options = ["--yes", "--quiet", "--platform=win-64", "--channel=conda-forge"]
        run("micromamba", "create", *options, "--prefix", folder / "python", f"python={PYTHON}")
        install_packages(folder / "site", "win_amd64")
    variables = {
        "PYTHONPATH": f"Z:{folder / 'site'};Z:{folder / 'source'}",
        "WINEPATH": f"Z:{folder / 'python/Library/bin'}",
        "WINEPREFIX": str(folder / "wine"),
        "WINEDEBUG": "-all",
        # No browser, no debugger; and Microsoft's C library, which has all that NumPy calls.
        "WINEDLLOVERRIDES": "mscoree,mshtml,winedbg.exe=;ucrtbase=n,b",
    }
    return Platform(["wine", folder / "python/python.exe"], variables)


PLATFORMS = {"aarch64": aarch64, "windows": windows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("platform", choices=PLATFORMS)
    parser.add_argument("tests", nargs="*", default=TESTS, help="default: %(default)s")
    args = parser.parse_args()
    folder = ROOT / "build" / "platforms" / args.platform
    is_new = not (stamp := folder / "installed").exists()
    shutil.rmtree(folder if is_new else folder / "source", ignore_errors=True)
    shutil.copytree(ROOT / "nbtrace", folder / "source/nbtrace")  # with the link as a folder
    platform = PLATFORMS[args.platform](folder, is_new)
    stamp.touch()

    examples = re.findall(
        r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL
    )
    (folder / "readme.py").write_text("\n".join(examples), encoding="utf-8")
    # OpenBLAS must choose its kernels for the emulated CPU.
    env = {name: value for name, value in os.environ.items() if name != "OPENBLAS_CORETYPE"}
    env |= platform.variables | {"NBTRACE_CACHE_DIR": "", "PYTHONDONTWRITEBYTECODE": ""}
    pytest = ["-m", "pytest", "-q", "--all", "-p", "no:cacheprovider", *args.tests]
    parts = [(["readme.py"], folder), (pytest, ROOT)]
    # -P keeps the checkout itself off the path.
    processes = [
        subprocess.Popen(
            [*platform.python, "-P", *arguments], cwd=cwd, env=env, stdin=subprocess.DEVNULL
        )
        for arguments, cwd in parts
    ]
    if any([process.wait() for process in processes]):  # noqa: C419
        sys.exit(f"Failed on {args.platform}.")
    print(f"On {args.platform}, the README's examples run and the tests pass.")


if __name__ == "__main__":
    main()
