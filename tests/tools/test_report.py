import difflib
import itertools

import numpy as np
import pytest
from support import normal

import nbtrace as nt
from nbtrace.tools import diffs

ARGS = normal(30, 20), normal(50, 30), normal(50, 20)


def loss(w, x, y):
    return np.mean((np.tanh(x @ w) - y) ** 2)


def test_stages_run_from_the_trace_to_the_loop_ir_and_change_nothing():
    step = nt.trace(nt.value_and_grad(loss))
    report = nt.inspect(step)(*ARGS)
    assert [stage.name for stage in report.stages] == [
        "traced",
        "inline",
        "likely_cases",
        "speculation",
        "decompose",
        "split_complex",
        *(transform.__name__ for transform in nt.passes.default_pipeline()),
        *("winners", "factoring", "shared_checks", "outlining", "explicit_copies"),
        *("fusion", "lower"),
        *("epilogues", "planes", "alignment", "collapse", "tile"),
        *("vectorise", "parallelise", "jam", "prefetching", "kept_panels", "fourier_tasks"),
        "buffer_planning",
    ]
    assert {stage.program for stage in report.stages} == {"main"}
    assert all(stage.seconds > 0 for stage in report.stages[1:])
    assert report["dead_data"] is [s for s in report.stages if s.name == "dead_data"][-1]
    assert all(f"== {s.name}:" in str(report) and str(s) in str(report) for s in report.stages)
    assert step.stats.calls == step.stats.traces == step.stats.compiles == 0
    with pytest.raises(KeyError, match="fusion"):
        report["fuson"]


def test_the_backward_names_the_forwards_line():
    graph = nt.inspect(nt.grad(loss))(*ARGS)["traced"].graph
    lines = [node.location.line for node in graph.nodes if "matmul" in node.op.name]
    assert lines == [loss.__code__.co_firstlineno + 1] * 2


def test_a_diff_shows_what_a_pass_changed():
    report = nt.inspect(lambda x: np.exp(x) * 1)(np.ones(9))
    removed = [line for line in report["simplify"].diff().splitlines() if line.startswith("- ")]
    assert "multiply" in removed[0]
    assert report["loop_invariants"].diff() == ""


def test_kernels_have_loop_ir_llvm_and_assembly():
    product, _, kernel, *_ = nt.inspect(loss)(*ARGS).kernels
    assert "product" in product.source and product.name in product.asm
    assert "tanh" in kernel.name and "= tanh" in kernel.source and "lanes=" in kernel.source
    assert " x double>" in kernel.llvm and f"{kernel.name}:" in kernel.asm


def test_options_come_from_the_traced_function_unless_given():
    step = nt.trace(loss, backend="numpy", opt_level=0)
    assert [s.name for s in nt.inspect(step)(*ARGS).stages] == [
        "traced",
        "inline",
        "zero_guards",
        "decompose",
        "split_complex",
        "explicit_copies",
    ]
    assert nt.inspect(step, opt_level=2)(*ARGS).stages[-1].name == "fusion"
    assert nt.inspect(step)(*ARGS).kernels == []


def test_dump_writes_every_stage(tmp_path, monkeypatch):
    def f(x):
        return np.exp(x).sum()

    f.__name__ = "../odd name"
    stages = nt.inspect(f)(np.ones(9)).stages
    monkeypatch.setenv("NBTRACE_DUMP", str(tmp_path / "dump"))
    nt.trace(f)(np.ones(9))
    (folder,) = (tmp_path / "dump").iterdir()
    files = sorted(folder.iterdir())
    assert [file.name for file in files] == [f"{i:02}-{s.name}.ir" for i, s in enumerate(stages)]
    assert [file.read_text().strip() for file in files] == [str(stage) for stage in stages]


def activation(w, x):
    return np.tanh(x @ w).sum()


def test_wrt_shows_the_joint_forward_and_backward_programs_and_what_is_saved():
    report = nt.inspect(activation, wrt=(0,))(*ARGS[:2])
    programs = [stage.program for stage in report.stages]
    assert list(dict.fromkeys(programs)) == ["main", "joint", "forward", "backward"]
    before, after = (report[name] for name in ("backward_opt", "dead_data"))
    assert before.program == after.program == "backward"
    assert len(before.graph.inputs) > len(after.graph.inputs) == len(report.saved) + 1
    x, inner = report.saved
    assert (x.name, x.shape, x.dtype, x.bytes) == ("x", (50, 30), np.float64, ARGS[1].nbytes)
    assert "input" in x.reason and report.saved_bytes == x.bytes + inner.bytes
    assert inner.source.endswith(f"test_report.py:{activation.__code__.co_firstlineno + 1}")
    assert str(inner) in str(report)


def test_a_diff_has_the_form_of_difflibs():
    old = [f"line {n}" for n in range(40)]
    for new in (old[1:], old[:-1], [], [*old[:9], "x", *old[15:21], *old[22:29], "y", *old[29:]]):
        for a, b in ((old, new), (new, old)):
            expected = "\n".join(difflib.unified_diff(a, b, "a", "b", lineterm=""))
            assert diffs.unified_diff(a, b, "a", "b") == expected


@pytest.mark.parametrize("in_halves", [False, True])
def test_common_lines_are_a_longest_subsequence(in_halves, monkeypatch):
    if in_halves:
        monkeypatch.setattr(diffs, "_MOST_BITS", 30)
    rng = np.random.default_rng(0)
    for _ in range(100):
        old, new = (rng.integers(5, size=rng.integers(25)).tolist() for _ in range(2))
        pairs = diffs.common(old, new)
        assert all(old[i] == new[j] for i, j in pairs)
        assert all(a < i and b < j for (a, b), (i, j) in itertools.pairwise(pairs))
        table = np.zeros((len(old) + 1, len(new) + 1), int)
        for i, j in np.ndindex(len(old), len(new)):
            table[i + 1, j + 1] = max(
                table[i, j] + (old[i] == new[j]), table[i, j + 1], table[i + 1, j]
            )
        assert in_halves or len(pairs) == table[-1, -1]
