"""Time Python as it is written: whole programs, scalar kernels, and programs for any size."""

import functools
import os
import statistics

import numba
import numpy as np
from compare import chosen_names, seconds
from programs import PROGRAMS
from scalar_kernels import KERNELS
from scaling import in_turns
from selections import SELECTIONS
from systems import plain_numpy
from workloads import WORKLOADS

import nbtrace as nt


def against_plain_values(builders):
    print("| Program | Plain value, ms | Value and gradient, ms | Speed-up | First call, s |")
    print("|---" * 5 + "|")
    ratios = []
    for name, build in builders.items():
        function, args = build()
        plain, own = (
            functools.partial(f, *args) for f in (function, nt.trace(nt.value_and_grad(function)))
        )
        first = seconds(own)
        np.testing.assert_allclose(own()[0], plain(), 1e-10)
        a, b = in_turns(plain, own)
        ratios.append(a / b)
        print(f"| {name} | {a * 1e3:.3g} | {b * 1e3:.3g} | {a / b:.3g}x | {first:.2f} |")
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.1f}x.\n")


def programs():
    against_plain_values(PROGRAMS)


def selections():
    against_plain_values(SELECTIONS)


def masks():
    """Masks that cancel, against the same written with `np.where`."""

    def masked(x, w):
        y, m = np.zeros_like(x), x > 0
        y[m] = np.log(x[m]) * w[m]
        return y[w > 0].mean()

    def selected(x, w):
        y = np.where(x > 0, np.log(x) * w, 0)
        return np.where(w > 0, y, 0).sum() / (w > 0).sum()

    ratios = []
    for shape in [(1000,), (1_000_000,), (1000, 1000)]:
        args = tuple(np.random.default_rng(0).normal(size=(2, *shape)))
        own = (nt.trace(nt.value_and_grad(f)) for f in (masked, selected))
        a, b = in_turns(*(functools.partial(f, *args) for f in own))
        ratios.append(f"{a / b:.2f}x at {shape}")
    print(f"With masks against np.where: {', '.join(ratios)}.\n")


def jax_kernels():
    """Loops with fixed bounds, which reverse mode needs, over masked rows where that is faster."""
    import jax
    import jax.numpy as jnp
    from jax.lax import fori_loop

    jax.config.update("jax_enable_x64", True)

    def lu_elimination(a):
        def step(k, a):
            later = jnp.arange(len(a)) > k
            factors = jnp.where(later, a[:, k] / a[k, k], 0)
            a = a - jnp.outer(factors, jnp.where(later, a[k], 0))
            return a.at[:, k].set(jnp.where(later, factors, a[:, k]))

        return jnp.sum(fori_loop(0, len(a) - 1, step, a) ** 2)

    def gauss_seidel(source):
        def row(i, u):
            rest = u[i - 1, 1:-1] + u[i + 1, 1:-1] + u[i, 2:] + source[i, 1:-1]
            return u.at[i, 1:-1].set(jax.lax.scan(lambda x, y: ((x + y) / 4,) * 2, 0.0, rest)[1])

        def sweep(_, u):
            return fori_loop(1, len(u) - 1, row, u)

        return jnp.sum(fori_loop(0, 20, sweep, jnp.zeros_like(source)) ** 2)

    def triangular_solve(lower, b):
        def step(i, x):
            return x.at[i].set((b[i] - lower[i] @ x) / lower[i, i])

        return jnp.sum(fori_loop(0, len(b), step, jnp.zeros_like(b)) ** 2)

    def time_warping(a, b):
        def row(i, above):
            terms = (a[i] - b) ** 2, jnp.minimum(above[1:], above[:-1])
            costs = jax.lax.scan(lambda x, y: (y[0] + jnp.minimum(x, y[1]),) * 2, 1e30, terms)[1]
            return jnp.append(1e30, costs)

        return fori_loop(0, len(a), row, jnp.full(len(b) + 1, 1e30).at[0].set(0))[-1]

    def timed(function, args):
        function, args = jax.jit(function), jax.device_put(args)
        return lambda: jax.block_until_ready(function(*args))

    own = (lu_elimination, gauss_seidel, triangular_solve, time_warping)
    return {
        f.__name__: lambda args, f=f: (timed(f, args), timed(jax.value_and_grad(f), args))
        for f in own
    }


def kernels():
    print("| Kernel | numba, ms | Value | With gradient | JAX's value | JAX's with gradient |")
    print("|---" * 6 + "|")
    peers = jax_kernels()
    for name, build in KERNELS.items():
        function, args = build()
        own = numba.njit(function), nt.trace(function), nt.trace(nt.value_and_grad(function))
        calls = [*(functools.partial(f, *args) for f in own), *peers[name](args)]
        np.testing.assert_allclose([calls[1](), calls[3]()], calls[0](), 1e-10)
        gradient = calls[4]()[1]
        np.testing.assert_allclose(calls[2]()[1], gradient, 0, 1e-9 * abs(gradient).max())
        base, *others = in_turns(*calls, turns=8)
        print(f"| {name} | {base * 1e3:.3g} |", " | ".join(f"{x / base:.2f}x" for x in others), "|")
    print()


# For each large workload, a smaller size of the axis that changes from call to call.
RESIZED = {
    **{name: {"rows": 100} for name in ("bias_gelu", "layernorm", "softmax_xent")},
    **{name: {"n": 100} for name in ("black_scholes", "nbody", "heat", "gmm")},
    **{name: {"batch": 3} for name in ("mlp", "lstm", "transformer", "convnet")},
}


def sizes():
    ratios = []
    for name, smaller in RESIZED.items():
        build = functools.partial(WORKLOADS[name][1], plain_numpy(nt.scan))
        (loss, params, data), (_, other_params, other_data) = build(), build(**smaller)
        static, symbolic = (nt.trace(nt.value_and_grad(loss)) for _ in range(2))
        symbolic(other_params, *other_data)
        a, b = in_turns(*(functools.partial(f, params, *data) for f in (static, symbolic)))
        _, params, data = build(**{key: size + 4 for key, size in smaller.items()})
        symbolic(params, *data)
        assert symbolic.stats.traces == 2, f"{name} has no program for all sizes"
        ratios.append(f"{name} {b / a:.2f}x")
    print(f"With a symbolic axis against static sizes: {', '.join(ratios)}.")


def main():
    parts = {part.__name__: part for part in (programs, selections, masks, kernels, sizes)}
    names = chosen_names(parts, __doc__)
    os.environ["NBTRACE_CACHE_DIR"] = ""
    nt.trace(np.negative)(np.ones(3))
    for name in names:
        parts[name]()


if __name__ == "__main__":
    main()
