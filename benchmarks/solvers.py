"""Time the value and the gradient of ODE fits, against diffrax and CasADi at equal accuracy.

Each system gets the loosest tolerance at which both are right to `ACCURACY`, and its best method.
"""

import argparse
import functools
import statistics
import time
from typing import NamedTuple

import casadi
import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from scaling import in_turns
from scipy.integrate import solve_ivp

import nbtrace as nt

ACCURACY, TOLERANCES = 1e-5, 10.0 ** -np.arange(3, 12.5, 0.5)


class Fit(NamedTuple):
    """`slope(join, y, p)` gives the right-hand side. `floor` is the least size of a state."""

    slope: object
    start: np.ndarray
    parameters: np.ndarray
    times: np.ndarray
    is_stiff: bool = False
    floor: float = 1e-3


def predators(join, y, p):
    return join([p[0] * y[0] - p[1] * y[0] * y[1], p[3] * y[0] * y[1] - p[2] * y[1]])


def springs(join, y, p):
    """A hundred masses in a row, with cubic springs and friction."""
    x, v = y[:100], y[100:]
    stretch = join([x[:1], x[1:] - x[:-1], -x[-1:]])
    force = p[0] * stretch + p[1] * stretch**3
    return join([v, force[1:] - force[:-1] - p[2] * v])


def robertson(join, y, p):
    a, b, c = 0.04 * p[0] * y[0], 1e4 * p[1] * y[1] * y[2], 3e7 * p[2] * y[1] ** 2
    return join([b - a, a - b - c, c])


def photomorphogenesis(join, y, p):
    """The problem HIRES of Hairer and Wanner."""
    bound = 280 * p[0] * y[5] * y[7] - 1.81 * p[1] * y[6]
    return join(
        [
            -1.71 * p[2] * y[0] + 0.43 * y[1] + 8.32 * p[3] * y[2] + 0.0007,
            1.71 * p[2] * y[0] - 8.75 * y[1],
            -10.03 * y[2] + 0.43 * y[3] + 0.035 * y[4],
            8.32 * y[1] + 1.71 * y[2] - 1.12 * y[3],
            -1.745 * y[4] + 0.43 * y[5] + 0.43 * y[6],
            -280 * p[0] * y[5] * y[7] + 0.69 * y[3] + 1.71 * y[4] - 0.43 * y[5] + 0.69 * y[6],
            bound,
            -bound,
        ]
    )


PLUCKED = np.r_[np.exp(-(((np.arange(100) - 30) / 5) ** 2)), np.zeros(100)]
FITS = {
    "predators": Fit(predators, np.ones(2), np.array([1.5, 1, 3, 1]), np.linspace(0, 10, 81)),
    "springs": Fit(springs, PLUCKED, np.array([4, 2, 0.1]), np.linspace(0, 20, 21)),
    "robertson": Fit(
        robertson, np.eye(3)[0], np.ones(3), np.r_[0, np.logspace(-2, 4, 25)], True, 1e-6
    ),
    "hires": Fit(
        photomorphogenesis, np.r_[1, [0] * 6, 0.0057], np.ones(4), np.linspace(0, 320, 33), True
    ),
}


def with_nbtrace(fit, data, method):
    def loss(p, tolerance):
        options = {"t_eval": fit.times, "rtol": tolerance, "atol": fit.floor * tolerance}
        path = solve_ivp(
            lambda t, y: fit.slope(np.hstack, y, p),
            fit.times[[0, -1]],
            fit.start,
            method,
            **options,
        )
        return np.sum((path.y.T - data) ** 2)

    step = nt.trace(nt.value_and_grad(loss))
    return lambda tolerance: functools.partial(step, fit.parameters, tolerance)


def with_diffrax(fit, data, method):
    @jax.jit
    @jax.value_and_grad
    def step(p, tolerance):
        path = diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, y, p: fit.slope(jnp.hstack, y, p)),
            getattr(diffrax, method)(),
            *(0.0, fit.times[-1], None, jnp.asarray(fit.start), p),
            saveat=diffrax.SaveAt(ts=fit.times),
            stepsize_controller=diffrax.PIDController(tolerance, fit.floor * tolerance),
            adjoint=diffrax.RecursiveCheckpointAdjoint(checkpoints=1024),
            throw=False,
        )
        return jnp.sum((path.ys - data) ** 2)

    return lambda tolerance: lambda: jax.block_until_ready(step(fit.parameters, tolerance))


def with_casadi(fit, data, mode):
    y, p = casadi.SX.sym("y", len(fit.start)), casadi.SX.sym("p", len(fit.parameters))
    system = {"x": y, "p": p, "ode": fit.slope(casadi.vcat, y, p)}
    explicit = {"linear_multistep_method": "adams", "nonlinear_solver_iteration": "functional"}

    def at(tolerance):
        options = {"reltol": tolerance, "abstol": fit.floor * tolerance, "max_num_steps": 100_000}
        options |= {"disable_internal_warnings": True} | ({} if fit.is_stiff else explicit)
        integrate = casadi.integrator("path", "cvodes", system, 0, fit.times[1:], options)
        own = casadi.MX.sym("p", len(fit.parameters))
        loss = casadi.sumsqr(integrate(x0=fit.start, p=own)["xf"].T - data[1:])
        slope = casadi.jacobian(loss, own, {"helper_options": {"ad_weight": mode == "adjoint"}})
        return functools.partial(casadi.Function("step", [own], [loss, slope]), fit.parameters)

    return at


def numbers(results):
    return float(results[0]), np.asarray(results[1], float).ravel()


def accurate(at, truth):
    """The call at the loosest tolerance that serves, or None."""
    for tolerance in TOLERANCES:
        try:
            value, gradient = numbers((call := at(tolerance))())
        except RuntimeError:
            continue
        errors = abs(value / truth[0] - 1), abs(gradient - truth[1]).max() / abs(truth[1]).max()
        if all(error < ACCURACY for error in errors):
            return call
    return None


def compared(fit):
    """The seconds of nbtrace's first call, and each system's of a later one."""
    slope = functools.partial(fit.slope, np.hstack, p=1.05 * fit.parameters)
    data = solve_ivp(
        lambda t, y: slope(y),
        fit.times[[0, -1]],
        fit.start,
        "LSODA",
        fit.times,
        rtol=1e-8,
        atol=1e-12,
    ).y.T
    truth = numbers(with_casadi(fit, data, "forward")(1e-13)())
    start, own = time.perf_counter(), with_nbtrace(fit, data, "Radau" if fit.is_stiff else "RK45")
    own(TOLERANCES[0])()
    first = time.perf_counter() - start
    methods = ["Kvaerno5"] if fit.is_stiff else ["Tsit5", "Dopri8"]
    forms = [("nbtrace", own), *(("diffrax", with_diffrax(fit, data, x)) for x in methods)]
    forms += [("CasADi", with_casadi(fit, data, mode)) for mode in ("forward", "adjoint")]
    calls = [(name, call) for name, at in forms if (call := accurate(at, truth))]
    best = {}
    for (name, _), seconds in zip(
        calls, in_turns(*(call for _, call in calls), turns=5), strict=True
    ):
        best[name] = min(seconds, best.get(name, seconds))
    return first, best


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="name", help=f"some of {', '.join(FITS)}")
    names, ratios = parser.parse_args().names or FITS, []
    jax.config.update("jax_enable_x64", True)
    nt.trace(np.sin)(np.ones(3))  # starts numba
    print(
        "| Fit | States | First call, s | nbtrace, ms | diffrax, ms | CasADi, ms | Ratio |\n"
        + "|---" * 7
        + "|"
    )
    for name in names:
        first, best = compared(FITS[name])
        times = [best.get(system, np.inf) for system in ("nbtrace", "diffrax", "CasADi")]
        ratios.append(min(times[1:]) / times[0])
        cells = " | ".join(f"{1e3 * seconds:.3g}" for seconds in times)
        print(
            f"| {name} | {len(FITS[name].start)} | {first:.1f} | {cells} | {ratios[-1]:.1f}x |",
            flush=True,
        )
    print(f"\nGeometric mean: {statistics.geometric_mean(ratios):.1f}x")


if __name__ == "__main__":
    main()
