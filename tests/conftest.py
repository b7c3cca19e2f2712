"""What the quick run leaves to `--all`. CONTRIBUTING.md says how to mark a test."""

import functools
import gc
import inspect
import os
import re
from collections import Counter

import pytest

# The tests count compiles, and must neither read nor fill the user's cache.
os.environ["NBTRACE_CACHE_DIR"] = ""

# The compilers make many objects that live on, and looking through them took a fifth of the time.
gc.set_threshold(50_000, 20, 100)

# Only the extra `test-all` installs these.
SLOW_PACKAGES = {"matplotlib", "mpi4py", "playwright", "tokenizers", "torch", "transformers"}
# A new process takes seconds to import numba and start LLVM.
SLOW_HELPERS = {"run_python", "run_ranks", "run_script"}
SLOW_FIXTURES = {"browser", "emulator", "gpu", "real_gpu", "script"}


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run the slow tests too, and compile all")
    parser.addoption("--long", action="store_true", help="--all, with every case of every list")
    parser.addoption(
        "--table-backend", default="numpy", help="what the table of functions' samples runs on"
    )


def is_quick(config):
    """With `-m`, that alone chooses the tests."""
    return not (config.option.all or config.option.long or config.option.markexpr)


def pytest_report_header(config):
    return "the quick run: --all adds the slow tests" if is_quick(config) else None


def slow_imports(path):
    imported = re.findall(r"^(?:import|from) (\w+)", path.read_text("utf-8"), re.MULTILINE)
    return SLOW_PACKAGES.intersection(imported)


def pytest_ignore_collect(collection_path, config):
    """A file cannot be collected without the packages that it imports at its top."""
    is_test = collection_path.match("test_*.py")
    return True if is_test and is_quick(config) and slow_imports(collection_path) else None


@functools.cache
def needs_something_slow(function):
    """By the names that it uses, and those that the functions of its file that it calls use."""
    function = inspect.unwrap(function)
    names, codes = set(), [function.__code__]
    while codes:
        code = codes.pop()
        codes += filter(inspect.iscode, code.co_consts)
        for name in {*code.co_names} - names:
            names.add(name)
            helper = function.__globals__.get(name)
            if inspect.isfunction(helper) and helper.__globals__ is function.__globals__:
                codes.append(helper.__code__)
    return any(name.partition(".")[0] in SLOW_PACKAGES | SLOW_HELPERS for name in names)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    """The marks come before `-m` and `-k` choose, so that a sample does not depend on those."""
    cases, imports = Counter(), functools.cache(slow_imports)
    for item in items:
        sampled = item.get_closest_marker("sampled")
        if (
            (sampled and cases[item.function] % sampled.kwargs["one_in"])
            or SLOW_FIXTURES.intersection(item.fixturenames)
            or needs_something_slow(item.function)
            or imports(item.path)
        ):
            item.add_marker("slow")
        if sampled and cases[item.function] % sampled.kwargs.get("with_all", 1):
            item.add_marker("long")
        cases[item.function] += 1
    yield
    if not (config.option.long or config.option.markexpr):
        left_out = "long" if config.option.all else "slow"
        config.hook.pytest_deselected(items=[x for x in items if x.get_closest_marker(left_out)])
        items[:] = [x for x in items if not x.get_closest_marker(left_out)]


@pytest.fixture(autouse=True)
def fewer_compiles(request):
    """In the quick run, `check` leaves out the lower levels, and `interpreted` has its effect."""
    with pytest.MonkeyPatch.context() as patch:
        if is_quick(request.config):
            import support

            import nbtrace as nt

            checked = [{"opt_level": 2}, {"backend": "numpy"}]
            if request.node.get_closest_marker("interpreted"):
                patch.setitem(nt.trace.__kwdefaults__, "backend", "numpy")
                checked = [{"backend": "numpy"}]
            patch.setattr(support, "CHECKED", checked)
        yield
