"""Every traced function against NumPy or SciPy, on the table of samples."""

import re
import warnings
from pathlib import Path

import numpy as np
import pytest
from function_samples import SAMPLES, VARIANTS, VARIED
from support import assert_same, check_forward_mode, normal, run_script

import nbtrace as nt
from nbtrace.core import pytree
from nbtrace.frontend.overloads.numpy.table import traced_names

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture
def traced(request):
    backend = request.config.getoption("table_backend")
    return lambda function: nt.trace(function, backend=backend, dynamic=False)


def test_each_function_has_a_sample():
    assert {sample.name for sample in SAMPLES} == {*traced_names()}


def test_the_script_that_lists_the_functions_agrees_with_its_page():
    root = Path(__file__).parents[2]
    names = ["numpy.sin", "scipy.linalg.schur", "scipy.special.jv"]
    said = run_script(root / "scripts/list_functions.py", *names).splitlines()
    page = (root / "docs/functions.md").read_text(encoding="utf-8").splitlines()
    for name, outcome, _ in (line.split(": ", 2) for line in said):
        assert any(f"**{outcome}" in x and f"`{name.rpartition('.')[2]}`" in x for x in page)
    assert [line.partition(":")[0] for line in said] == names[1:]


def arguments(sample, variant):
    return [VARIANTS[variant](x) if name in VARIED else x for name, x in sample.operands.items()]


def on_tensors(function):
    def plain(x):
        return x.numpy() if isinstance(x, nt.Tensor) else x

    return lambda *args: pytree.tree_map(plain, function(*map(nt.tensor, args)))


def as_arrays(tree):
    return pytree.tree_map(np.asarray, tree)


def outcome(function, args):
    try:
        return function(*args)
    except (
        TypeError,
        ValueError,
        IndexError,
        ZeroDivisionError,
        RuntimeError,
        nt.TraceError,
    ) as error:
        return error


def outcome_and_casts(function, args):
    """With whether an imaginary part was dropped."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", np.exceptions.ComplexWarning)
        result = outcome(function, args)
    return result, any(x.category is np.exceptions.ComplexWarning for x in caught)


def in_single_precision(tree):
    """With each dtype. A size that was rounded in single precision may go into a double."""

    def leaf(x):
        for double, single in [("f8", "f4"), ("c16", "c8")]:
            if getattr(x, "dtype", None) == double:
                return x.astype(single), double
        return x

    return pytree.tree_map(leaf, tree)


def with_nans_of(got, expected):
    """Beside a NaN, LAPACK's elimination leaves some meaningless numbers, where ours has NaN."""
    leaves, structure = pytree.flatten(expected)
    pairs = zip(pytree.flatten(got)[0], leaves, strict=True)
    return pytree.unflatten(structure, [np.where(np.isnan(x), x, y)[()] for x, y in pairs])


ELIMINATING = ("solve", "inv", "slogdet")


def is_only_real(sample, variant):
    """The manual lists these."""
    is_listed = re.search(r"histogram|orthogonalize", repr(sample))
    return is_listed and variant.startswith("complex")


@pytest.mark.sampled(one_in=7)  # still each sample, in one variant or two
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("sample", SAMPLES, ids=repr)
def test_value_dtype_and_shape(sample, variant, traced):
    """Where NumPy raises, so must the traced function, with an exception of that type."""
    function, args = sample.function, arguments(sample, variant)
    runs = [(on_tensors(function), as_arrays), (traced(function), lambda tree: tree)]
    for run, converted in runs:
        (got, warns), (expected, must_warn) = (outcome_and_casts(f, args) for f in (run, function))
        if isinstance(expected, Exception):
            # NumPy has private kinds of TypeError.
            kind = TypeError if isinstance(expected, TypeError) else type(expected)
            assert isinstance(got, kind) or is_only_real(sample, variant)
            continue
        if is_only_real(sample, variant) and isinstance(got, nt.TraceError):
            assert "on complex numbers" in str(got)
            continue
        assert warns == must_warn
        if variant == "NaN" and sample.name.endswith(ELIMINATING):
            expected = with_nans_of(got, expected)
        if variant == "complex64":
            got, expected = map(in_single_precision, (got, expected))
        assert_same(converted(got), converted(expected))


def is_valid(sample, variant="float64"):
    with np.errstate(all="ignore"):
        return not isinstance(outcome(sample.function, arguments(sample, variant)), Exception)


def test_numpy_accepts_each_sample_for_floats_or_for_integers():
    assert [s for s in SAMPLES if not (is_valid(s) or is_valid(s, "integer"))] == []


@pytest.mark.sampled(one_in=10)
@pytest.mark.parametrize("variant", ["float64", "integer"])
@pytest.mark.parametrize("sample", SAMPLES, ids=repr)
def test_a_write_to_a_result_reaches_the_operands_that_it_does_in_numpy(sample, variant, traced):
    own = sample.function
    results = pytree.flatten(outcome(own, [x.copy() for x in arguments(sample, variant)]))[0]
    written = [i for i, x in enumerate(results) if type(x) is np.ndarray and x.flags.writeable]

    def function(*args):
        leaves = pytree.flatten(own(*args))[0]
        for i in written:
            leaves[i][...] = 7

    got, expected = ([x.copy() for x in arguments(sample, variant)] for _ in range(2))
    if not isinstance(outcome(function, expected), Exception):
        error = outcome(traced(function), got)
        if not isinstance(error, nt.TraceError):
            assert error is None
            assert_same(got, expected)


def on_selected_rows(sample, count):
    """Its operands have first axes whose sizes only the running program knows."""

    def function(masks, *args):
        pairs = zip(sample.operands, masks, args, strict=True)
        return sample.function(*(x[mask] if name in VARIED else x for name, mask, x in pairs))

    args = arguments(sample, "float64")
    return function, [[np.arange(len(x)) < count for x in args], *args]


@pytest.mark.sampled(one_in=8, with_all=2)
@pytest.mark.filterwarnings("ignore::nbtrace.FallbackWarning")
@pytest.mark.parametrize("sample", [*filter(is_valid, SAMPLES)], ids=repr)
def test_sizes_that_are_found_at_run_time(sample, traced):
    compiled = traced(on_selected_rows(sample, 0)[0])
    for count in (99, 2, 1, 0):
        function, args = on_selected_rows(sample, count)
        got, expected = outcome(compiled, args), outcome(function, args)
        if isinstance(expected, Exception):
            assert isinstance(got, type(expected))
        else:
            assert_same(got, expected)


def float_results(function):
    def floats(*args):
        leaves = pytree.flatten(function(*args))[0]
        return [x for x in leaves if getattr(x, "dtype", None) in ("f8", "c16")]

    return floats


def has_derivatives(sample, variant="float64"):
    args = arguments(sample, variant)
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        has_results = is_valid(sample, variant) and float_results(sample.function)(*args)
    return has_results and any(x.dtype == variant for x in args)


# The phase of a vector that completes a complex basis is LAPACK's own, and has no derivative.
WITH_OPEN_PHASES = ('np.linalg.qr(x.T, "complete")', "np.linalg.svd(x)")

# The manual lists these.
WITHOUT_COMPLEX_SLOPES = r"special\.(ndtr|log_ndtr|gamma|psi|xlogy|xlog1py)\("

DIFFERENTIABLE = [(s, "float64") for s in SAMPLES if has_derivatives(s)] + [
    (s, "complex128")
    for s in SAMPLES
    if has_derivatives(s, "complex128")
    and not (is_only_real(s, "complex128") or repr(s) in WITH_OPEN_PHASES)
]


@pytest.mark.sampled(one_in=63, with_all=9)
@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
@pytest.mark.parametrize(("sample", "variant"), DIFFERENTIABLE, ids=str)
def test_derivatives_to_second_order_in_both_modes(sample, variant, traced):
    function, args = float_results(sample.function), arguments(sample, variant)
    function = traced(function)
    if variant == "complex128" and re.search(WITHOUT_COMPLEX_SLOPES, repr(sample)):
        with pytest.raises(nt.TraceError, match=r"the derivative of .* is not known"):
            nt.check_grads(function, args, order=2)
        return
    nt.check_grads(function, args, order=2)
    check_forward_mode(function, args)


@pytest.mark.sampled(one_in=10)
@pytest.mark.parametrize("sample", [*filter(has_derivatives, SAMPLES)], ids=repr)
def test_the_eager_gradient_is_the_traced_one(sample, traced):
    function, args = float_results(sample.function), arguments(sample, "float64")

    def loss(*args):
        return sum(np.sum(y * normal(*y.shape, dtype=y.dtype)).real for y in function(*args))

    gradient = nt.grad(loss, [i for i, x in enumerate(args) if x.dtype == "f8"])
    for eager, compiled in zip(gradient(*args), traced(gradient)(*args), strict=True):
        # Some slopes are differences that cancel a few digits.
        np.testing.assert_allclose(eager, compiled, 0, 1e-10 * abs(compiled).max(initial=0))


@pytest.mark.sampled(one_in=12, with_all=3)
@pytest.mark.parametrize(
    "sample", [s for s in SAMPLES if is_valid(s) and not s.is_ragged], ids=repr
)
def test_vmap_matches_a_loop(sample, traced):
    own = sample.function

    def function(*args):
        return [x for x in pytree.flatten(own(*args))[0] if not isinstance(x, str)]

    entries = [
        [x * scale if x.dtype == "f8" else x for x in arguments(sample, "float64")]
        for scale in (1, 0.9)
    ]
    stacks = [*map(np.stack, zip(*entries, strict=True))]
    expected = [*map(np.stack, zip(*(function(*entry) for entry in entries), strict=True))]
    assert_same(traced(nt.vmap(function))(*stacks), expected)
    for mapped in range(len(stacks)):
        axes = [0 if i == mapped else None for i in range(len(stacks))]
        mixed = [[*entries[0][:mapped], x, *entries[0][mapped + 1 :]] for x in stacks[mapped]]
        expected = [*map(np.stack, zip(*(function(*entry) for entry in mixed), strict=True))]
        args = [stacks[i] if i == mapped else x for i, x in enumerate(entries[0])]
        assert_same(nt.trace(nt.vmap(function, axes), backend="numpy")(*args), expected)
    if has_derivatives(sample):
        floats = [i for i, x in enumerate(stacks) if x.dtype == "f8"]

        def loss(*args):
            results = float_results(function)(*args)
            return sum(np.sum(y * normal(*y.shape, dtype=y.dtype)).real for y in results)

        gradient = nt.grad(loss, floats)
        expected = tuple(map(np.stack, zip(*(gradient(*entry) for entry in entries), strict=True)))
        assert_same(traced(nt.vmap(gradient))(*stacks), expected)
