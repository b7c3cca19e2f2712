"""Complex numbers in whole programs. The function table has each function on its own."""

import cmath
import warnings

import mpmath
import numba
import numpy as np
import pytest
import scipy.special
from support import assert_same, check, check_forward_mode, check_gradient, normal

import nbtrace as nt

Z, W, X = normal(3, 5, dtype=complex), normal(3, 5, dtype=complex, seed=1), normal(3, 5)


def energy(z):
    return np.sum(abs(z * W + 1) ** 2 + z.imag * X)


def test_the_gradient_is_by_the_real_part_plus_i_times_that_by_the_imaginary_part():
    check(lambda z: nt.grad(energy)(z), Z)
    assert_same(nt.grad(energy)(Z), 2 * (Z * W + 1) * W.conj() + 1j * X)


def test_jvp_is_the_directional_derivative_and_vjp_its_adjoint():
    assert_same(
        nt.jvp(lambda z: z.conj() * z**2, [Z], [W])[1], W.conj() * Z**2 + 2 * abs(Z) ** 2 * W
    )
    assert_same(nt.vjp(np.exp, Z)[1](W)[0], np.exp(Z).conj() * W)


def test_a_jacobian_takes_real_arguments_and_may_be_complex():
    x = normal(4)
    assert_same(nt.jacobian(lambda x: np.exp(1j * x))(x), np.diag(1j * np.exp(1j * x)))
    with pytest.raises((TypeError, nt.TraceError), match="real"):
        nt.jacobian(np.exp)(Z)


def test_the_gradient_of_a_complex_result_is_refused():
    with pytest.raises((TypeError, nt.TraceError), match=r"\.real.*abs"):
        nt.grad(np.sum)(Z)


def writes_parts(z, x):
    out = z * 2
    out.real = x
    out.imag[1:] *= x[:-1]
    part = out[0].real
    out[0] += 1j + z[2]
    return np.sum(abs(out) ** 3) + part @ x[0]


def through_views(z, x):
    out = z.copy()
    floats = out.view(float)
    floats[:, ::3] += x[:, :4]
    return np.sum((floats[:, 2:6].copy().view(complex) * out[:, :2]).imag)


def in_a_loop(z, x):
    total = 0
    for row, weights in zip(z, x, strict=True):
        for k in range(len(row)):
            total = total * 0.5j + (row[k] if weights[k] > 0 else weights[k])
    return abs(total)


def until_it_is_small(z, x):
    w = z[0, 0] * 9
    while abs(w) > 0.3:
        w = cmath.sqrt(w) * 0.4 + 0.01j * x[0, 0]
    return cmath.phase(w) + cmath.polar(w + 1)[0] + cmath.rect(x[0, 1], x[0, 2]).imag


def with_masks(z, x):
    out = np.zeros(z.shape, complex)
    out[x > 0] = np.log(z[x > 0])
    np.add.at(out, [0, 0, 2], z)
    return np.cumprod(out[abs(z) > 0.7] + 1).sum().real


def with_python_numbers(z, x):
    a = complex(x[0, 0], x[0, 1]) ** 2 / (1 - 2j)
    return (cmath.exp(a).conjugate() * z[1, 1]).real + abs(complex(z[0, 0]))


def with_tiny_matrices(z, x):
    a = z[:, :3] + 2 * np.eye(3)
    return abs(np.linalg.solve(a, x).sum() + np.linalg.det(a)) + np.linalg.norm(np.linalg.inv(a))


def with_poles(z, x):
    return abs(np.roots(x[0])).max() + np.linalg.eigvals(z[:, :3]).real.max()


PROGRAMS = [
    writes_parts,
    through_views,
    in_a_loop,
    until_it_is_small,
    with_masks,
    with_python_numbers,
    with_tiny_matrices,
    with_poles,
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_values_and_derivatives(program):
    check(program, Z, X)
    check_gradient(program, Z, X)
    check_forward_mode(nt.trace(program, backend="numpy"), [Z, X], order=1)


def test_writes_reach_the_callers_array():
    def rotate(z, part):
        z.imag = -z.imag
        z[0] *= 1j
        part += 1

    got, expected = Z.copy(), Z.copy()
    nt.trace(rotate)(got[:2], got[2].real)
    rotate(expected[:2], expected[2].real)
    assert_same(got, expected)


def test_a_write_to_an_argument_that_is_a_part_of_another_is_refused():
    def step(z, part):
        part *= 2
        return z * z

    z = Z.copy()
    with pytest.raises(nt.TraceError, match="shares memory"):
        nt.trace(step)(z, z.imag)
    assert_same(z, Z)


def store(z):
    out = np.zeros(z.shape)
    out[...] = z
    return out


@pytest.mark.parametrize("cast", [store, lambda z: z.astype("f8"), lambda z: np.array(z, float)])
def test_a_cast_that_drops_the_imaginary_part_warns_at_each_call(cast):
    for function in (nt.trace(cast), nt.trace(nt.grad(lambda z: cast(z).sum()))):
        for _ in range(2):
            with pytest.warns(np.exceptions.ComplexWarning):
                function(Z)
    with warnings.catch_warnings(action="ignore"):
        assert_same(function(Z), np.ones_like(Z))


def test_a_part_of_a_scalar_is_no_view():
    def function(z):
        total = z.sum()
        part = total.real
        part *= 2
        return abs(total) ** 2 + part

    assert_same(function(nt.tensor(Z)).numpy()[()], function(Z))


def test_a_part_of_a_python_number_is_weak():
    def function(c, x):
        return np.real(c) * x, np.imag(c) * x

    assert_same(nt.trace(function)(1 + 2j, x := np.ones(3, "f4")), function(1 + 2j, x))


def test_scipys_log1p_keeps_small_digits():
    z = np.array([1e-18, 1e-14 + 1e-14j, 0.3j, -2 + 1j])
    np.testing.assert_allclose(nt.trace(scipy.special.log1p)(z), scipy.special.log1p(z), 1e-15)


def test_a_captured_number_may_become_complex():
    box = [0]
    scaled = nt.trace(lambda x: x * box[0])
    for box[0] in (1.0, 2.0, np.complex128(3j), 1, 2, np.complex128(4j)):
        with warnings.catch_warnings(action="error"):
            assert_same(scaled(Z.real), Z.real * box[0])


def test_a_warning_in_a_loop_is_no_store():
    names = {"np": np, "__name__": "without_warnings"}
    step = eval("lambda total, z: (total + z.astype('f8'), None)", names)
    with pytest.warns(np.exceptions.ComplexWarning):
        total, _ = nt.trace(lambda z: nt.scan(step, np.zeros(5), z))(Z)
        gradient = nt.grad(lambda z: nt.scan(step, np.zeros(5), z)[0].sum())(Z)
    assert_same((total, gradient), (Z.real.sum(0), np.ones_like(Z)))


@pytest.mark.parametrize("scale", [1e-300, 1e300])
def test_nothing_overflows_early(scale):
    for function in (abs, np.sqrt, np.log, np.sign, lambda z: z / (W * scale)):
        check(function, Z * scale)
    assert_same(nt.trace(nt.grad(lambda z: abs(z).sum()))(Z * scale), Z / abs(Z))


def test_a_slope_on_a_cut_is_that_of_its_side():
    z = np.array([complex(-4, 0.0), complex(-4, -0.0)])
    assert_same(
        nt.trace(lambda z: nt.jvp(np.sqrt, [z], [np.ones(2, complex)]))(z)[1], 0.5 / np.sqrt(z)
    )


def test_a_squared_modulus_has_its_curvature_at_zero():
    def loss(x):
        return np.sum(abs(x * (1 + 2j)) ** 2)

    assert_same(nt.trace(nt.hessian(loss))(np.zeros(2)), 10 * np.eye(2))


def op_names(function, *args):
    return {node.op.name for node in nt.inspect(function)(*args).stages[-1].graph.walk()}


def test_a_squared_modulus_takes_no_root_and_a_phase_factor_no_exponential():
    def loss(x):
        return np.sum(abs(np.exp(1j * x) * W + Z) ** 2)

    names = op_names(nt.value_and_grad(loss), X)
    assert {"sin", "cos"} <= names and not names & {"sqrt", "hypot", "exp", "divide"}


def test_a_formula_is_one_kernel():
    program = nt.inspect(lambda z, w: np.tanh(z / w) * z.conj())(Z, W).stages[-1].graph
    assert [node.op.name for node in program.walk()].count("kernel") == 1


def test_tiny_matrices_need_no_library():
    assert not op_names(nt.grad(with_tiny_matrices), Z, X) & {"host", "routine"}


@pytest.mark.parametrize("point", [(0.0, 1.0, 0.5), (3.0, 0.2, 0.01), (-40.0, 1.5, 2.0)])
def test_the_slopes_of_a_voigt_profile_against_mpmath(point):
    def profile(x, sigma, gamma):
        z = (x + 1j * gamma) / sigma / mpmath.sqrt(2)
        value = mpmath.exp(-(z**2)) * mpmath.erfc(-1j * z)
        return value.real / sigma / mpmath.sqrt(2 * mpmath.pi)

    with mpmath.workdps(40):
        expected = [float(mpmath.diff(profile, point, order)) for order in np.eye(3, dtype=int)]
    got = nt.trace(nt.grad(scipy.special.voigt_profile, (0, 1, 2)))(*point)
    np.testing.assert_allclose(got, expected, 1e-9, 1e-16)


def test_the_faddeeva_function_and_its_slope_against_mpmath():
    sizes, angles = np.geomspace(1e-3, 300, 23)[:, None], np.linspace(-0.2, 3.3, 12)
    z = (sizes * np.exp(1j * angles)).ravel()
    got = nt.trace(lambda z: nt.jvp(scipy.special.wofz, [z], [np.ones_like(z)]))(z)
    with mpmath.workdps(40):
        values = [mpmath.exp(-(x**2)) * mpmath.erfc(-1j * x) for x in map(mpmath.mpc, z)]
        slopes = [2j / mpmath.sqrt(mpmath.pi) - 2 * x * w for x, w in zip(z, values, strict=True)]
    np.testing.assert_allclose(got[0], np.array(values, complex), 1e-13)
    np.testing.assert_allclose(got[1], np.array(slopes, complex), 1e-11)


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("make", [nt.optim.SGD, nt.optim.AdamW])
def test_an_optimiser_treats_the_parts_as_real_parameters(make, traced):
    def train(start, to_complex):
        p = nt.tensor(start)
        manager, optimiser = nt.GradManager().attach(p), make([p], lr=0.01)

        def step():
            with manager:
                manager.backward(energy(to_complex(p)))
            optimiser.step()
            optimiser.zero_grad()

        step = nt.trace(step) if traced else step
        for _ in range(3):
            step()
        return to_complex(p.numpy())

    assert_same(
        train(Z, lambda z: z), train(np.stack([Z.real, Z.imag]), lambda x: x[0] + 1j * x[1])
    )


def test_numba_calls_a_complex_function():
    def spectrum(z, shift):
        return np.fft.fft(z) + shift, z[0, 0] * shift

    native = nt.to_numba(spectrum, Z, 2j)
    got = numba.njit(lambda z: native(z, 1 - 1j))(W)
    assert_same(np.asarray(got[0]), spectrum(W, 1 - 1j)[0])
    assert got[1] == pytest.approx(W[0, 0] * (1 - 1j), rel=1e-14)


def test_the_ir_prints_complex_numbers():
    text = str(nt.inspect(lambda z: z * (1 - 2j))(Z.astype("c8"))["traced"])
    assert "c64[3,5]" in text and "1-2j" in text
