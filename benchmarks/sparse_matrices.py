"""Time a sparse solve, sparse products and a sparse Jacobian, each against its best peer."""

import functools
import time

import casadi
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import sparse as jax_sparse
from scaling import in_turns
from scipy import sparse
from scipy.sparse.linalg import splu, spsolve

import nbtrace as nt

rng = np.random.default_rng(0)


def compliance(side=142):
    """Heat flows through a plate of 20,000 nodes, which is cooled along one edge."""
    nodes = np.arange(side * side).reshape(side, side)
    corners = np.stack(
        [nodes[:-1, :-1], nodes[1:, :-1], nodes[1:, 1:], nodes[:-1, 1:]], -1
    ).reshape(-1, 4)
    element = np.array([np.roll([4, -1, -2, -1], k) for k in range(4)]) / 6
    places = np.repeat(corners, 4, 1).ravel(), np.tile(corners, 4).ravel()
    free, load = nodes[1:].ravel(), np.ones(side * side - side) / side**2

    def matrix(density):
        entries = (density[:, None] ** 3 * element.ravel()).ravel()
        return sparse.coo_array((entries, places)).tocsc()[free][:, free]

    def by_hand(density):
        u = np.zeros(side * side)
        u[free] = splu(matrix(density)).solve(load)  # the problem is its own adjoint
        return load @ u[free], -3 * density**2 * np.sum(u[corners] @ element * u[corners], 1)

    own = nt.trace(nt.value_and_grad(lambda density: load @ spsolve(matrix(density), load)))

    def alternating(step):
        """As in an optimiser, each call has another matrix."""
        densities = list(np.random.default_rng(1).uniform(0.3, 1, (2, len(corners))))
        return lambda: (densities.reverse(), step(densities[0]))[1]

    return alternating(own), {"adjoint by hand": alternating(by_hand)}


def products(side=300):
    """Thirty steps of diffusion with a reaction, on a graph of 90,000 nodes."""
    line = sparse.diags_array([1.0, -2.0, 1.0], offsets=[-1, 0, 1], shape=(side, side))
    matrix = sparse.csr_array(sparse.kronsum(line, line))
    matrix.data *= rng.uniform(0.1, 0.2, matrix.nnz)
    rows, x = matrix.tocoo().row, rng.normal(size=side * side)

    def loss(x):
        for _ in range(30):
            x = np.tanh(x + matrix @ x)
        return np.sum(x * x)

    def in_jax(product):
        def loss(x):
            return jnp.sum(jax.lax.fori_loop(0, 30, lambda _, x: jnp.tanh(x + product(x)), x) ** 2)

        step, start = jax.jit(jax.value_and_grad(loss)), jnp.asarray(x)
        return lambda: jax.block_until_ready(step(start))

    def by_segments(x):
        return jax.ops.segment_sum(matrix.data * x[matrix.indices], rows, len(x), True)

    forms = {"segments": by_segments}
    forms |= {
        kind.__name__: kind.from_scipy_sparse(matrix).__matmul__
        for kind in (jax_sparse.BCOO, jax_sparse.BCSR)
    }
    step = nt.trace(nt.value_and_grad(loss))
    return functools.partial(step, x), {f"JAX, {name}": in_jax(own) for name, own in forms.items()}


def jacobian(side=317):
    """That of Bratu's problem on a grid of 100,000 points."""

    def residual(u, exp):
        inner = u[1:-1, 1:-1]
        return (
            u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * inner + exp(inner) / side
        )

    u, symbol = rng.random((side, side)), casadi.MX.sym("u", side, side)
    own = nt.trace(nt.jacobian(lambda u: residual(u, np.exp), sparse=True))
    # CasADi counts along columns. This gives its entries in our order, into a buffer.
    entries = casadi.jacobian(residual(symbol, casadi.exp), symbol).T
    calls = {}
    for name in ("MX", "SX"):
        function = casadi.Function("jacobian", [symbol], [entries])
        buffer, run = (function.expand() if name == "SX" else function).buffer()
        buffer.set_arg(0, memoryview(u.ravel()))
        buffer.set_res(0, memoryview(result := np.empty(entries.nnz())))
        calls[f"CasADi, {name}"] = lambda run=run, result=result, buffer=buffer: (run(), [result])[
            1
        ]
    return lambda: [own(u).data], calls


def main():
    jax.config.update("jax_enable_x64", True)
    nt.trace(np.sin)(np.ones(3))  # starts numba
    print(
        "| Task | First call, s | nbtrace, ms | Best peer | Its ms | Ratio |\n" + "|---" * 6 + "|"
    )
    for task in (compliance, products, jacobian):
        own, peers = task()
        start, results = time.perf_counter(), own()
        first = time.perf_counter() - start
        for peer in peers.values():
            for got, expected in zip(results, peer(), strict=True):
                np.testing.assert_allclose(got, expected, 1e-7, 1e-9 * np.abs(expected).max())
        seconds, *others = in_turns(own, *peers.values(), turns=5)
        best, name = min(zip(others, peers, strict=True))
        cells = (
            f"{first:.1f} | {1e3 * seconds:.3g} | {name} | {1e3 * best:.3g} | {best / seconds:.2f}x"
        )
        print(f"| {task.__name__} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
