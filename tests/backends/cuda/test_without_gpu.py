"""Processes that have no GPU: the errors, `inspect`, and numba's simulator."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import run_python

TESTS = str(Path(__file__).parents[2])


def run(source, **environment):
    variables = {**os.environ, "PYTHONPATH": TESTS, "CUDA_VISIBLE_DEVICES": "", **environment}
    return run_python(source, env=variables)


def test_the_import_loads_nothing_of_cuda():
    source = """
        import sys, numpy as np, nbtrace as nt
        nt.trace(nt.grad(np.sin))(0.0)
        packages = "cuda.", "numba.cuda", "numba_cuda", "nvmath"
        print([name for name in sys.modules if name.startswith(packages)])
    """
    assert run(source) == "[]"


ATTEMPTS = """
import numpy as np, nbtrace as nt
for attempt in [
    lambda: nt.tensor([1.0], device="cuda"),
    lambda: nt.tensor([1.0]).to("cuda"),
    lambda: nt.trace(np.exp, backend="cuda")(np.ones(3)),
    lambda: nt.partial_trace(lambda x: x if x > 0 else -x, backend="cuda")(np.ones(1)),
    lambda: nt.partial_trace(nt.grad(nt.partial_trace(np.exp, backend="cuda")))(1.0),
]:
    try:
        print("ran", attempt())
    except nt.DeviceError as error:
        print(str(error).replace("\\n", " "))
"""

SET_UPS = {
    "[cuda], which is not installed. Install": "import sys; sys.modules['numba_cuda'] = None",
    "There is no GPU": "from emulator.driver import Driver; driver = Driver(has_gpu=False)",
    "no CUDA driver. Install": (
        "from cuda.bindings import driver\n"
        "import ctypes.util\n"
        "if ctypes.util.find_library('cuda'):  # as the bindings fail where there is none\n"
        "    driver.cuInit = lambda flags: exec('raise RuntimeError')"
    ),
}


@pytest.mark.parametrize("message", SET_UPS)
def test_the_error_says_what_is_missing(message):
    lines = run(SET_UPS[message] + ATTEMPTS).splitlines()
    assert len(lines) == 5
    assert all(line.startswith("<string>:") and message in line for line in lines), lines


def test_a_broken_installation_is_not_advised_to_repeat_itself():
    source = """
        import sys, numpy as np, nbtrace as nt
        sys.modules["cuda.core"] = None
        try:
            nt.inspect(np.exp, backend="cuda")(np.ones(3)).kernels[0].ptx
        except nt.DeviceError as error:
            print(error)
    """
    assert re.search(r"cannot be loaded: .*cuda.core.*\n.*--upgrade-strategy eager", run(source))


def test_kernels_compile_with_a_numpy_that_has_no_row_stack():
    source = """
        import numpy as np, nbtrace as nt
        vars(np).pop("row_stack", None)
        np.__all__ = [name for name in np.__all__ if name != "row_stack"]
        (kernel,) = nt.inspect(np.exp, backend="cuda")(np.ones(3)).kernels
        print(".entry" in kernel.ptx, hasattr(np, "row_stack"))
    """
    assert run(source) == "True False"


def test_numbas_debug_settings_do_not_change_a_kernel():
    source = """
        import numpy as np, nbtrace as nt
        from emulator.driver import Driver
        driver = Driver()
        print(nt.trace(lambda x: 1 / x, backend="cuda")(np.array([1.0, 0, 2])).tolist())
    """
    assert run(source, NUMBA_CUDA_DEBUGINFO="1") == "[1.0, inf, 0.5]"


@pytest.mark.slow
def test_gpu_tests_fail_where_there_is_none(tmp_path):
    script = Path(TESTS).parent / "scripts" / "check_gpu.py"
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    one_test = [f"{TESTS}/backends/cuda/test_tensors.py", "-m", "gpu", "-k", "moving_copies"]
    for arguments in ([script, "--out", tmp_path], ["-m", "pytest", *one_test]):
        done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True)
        assert done.returncode == 1 and b"DeviceError" in done.stdout
    assert "DeviceError" in (tmp_path / "report.md").read_text()


def test_inspect_gives_source_and_ptx():
    source = """
        import numpy as np, nbtrace as nt
        x = np.ones((2048, 1000), np.float32)
        report = nt.inspect(lambda x: np.exp(x).sum(1), backend="cuda", wrt=0)(x)
        for kernel in report.kernels:
            exec(kernel.source, {})
            print("cuda.threadIdx" in kernel.source, ".target sm_80" in kernel.ptx)
        print("== per_thread (backward)" in str(report))
    """
    assert run(source).split() == ["True"] * 5


def test_small_programs_in_the_simulator():
    source = """
        import warnings
        import numpy as np, nbtrace as nt, pytest
        from support import assert_same, normal
        warnings.simplefilter("error")

        def check(fn, *args):
            compiled = nt.trace(fn, backend="cuda", cuda_graph=True)
            with np.errstate(all="ignore"):
                expected = fn(*args)
            for _ in range(2):
                assert_same(compiled(*args), expected)

        def network(w, x):
            y = np.exp(x @ w)
            return np.log(y / y.sum(1, keepdims=True))[:, 0].mean()

        check(nt.value_and_grad(network), normal(7, 9, dtype="f4"), normal(11, 7, dtype="f4"))
        floats, integers = np.arange(-2.0, 3), np.arange(-99, 99, 9, "i1")
        check(lambda x: (np.log(x), 1 / x, np.cbrt(x), x % 2, x.astype("i1") // 0), floats)
        check(lambda x: (x * x, x ** 3, x >> 2, (x > 0).all(), x.max()), integers)
        check(nt.grad(lambda x, i: (x[i] ** 2).sum()), normal(5), np.array([0, -1, 4, 4, 2]))
        check(lambda x: nt.scan(lambda c, x: (np.sin(c) + x, c.sum()), x[0], x), normal(4, 15))
        check(lambda x: (x.sum(0), x.sum()), normal(150, 9))
        with pytest.raises(IndexError):
            nt.trace(lambda x, i: x[i], backend="cuda")(normal(4), np.array([-1, 4]))
        with pytest.raises(MemoryError):
            nt.trace(lambda x: x[:, None, None] * x[:, None] * x, backend="cuda")(normal(1 << 17))
        print("done")
    """
    assert run(source, NUMBA_ENABLE_CUDASIM="1") == "done"


def test_a_partly_traced_training_loop_in_the_simulator():
    source = """
        from support import assert_same
        from training import train
        assert_same(train("cuda", "partly", "AdamW"), train("cpu", "eager", "AdamW"))
        print("done")
    """
    assert run(source, NUMBA_ENABLE_CUDASIM="1") == "done"


def test_the_manuals_example_in_the_simulator(tmp_path):
    manual = (Path(TESTS).parent / "docs" / "cuda.md").read_text()
    (tmp_path / "page.py").write_text(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1])
    printed = run("import page", NUMBA_ENABLE_CUDASIM="1", PYTHONPATH=str(tmp_path))
    assert printed.startswith("cuda [0.04")
