"""Time the numerical kernels against their peers, and their gradients against their values.

numba gets plain loops with `fastmath`, with threads or without, whichever is faster. JAX gets the
kernels whose slices have fixed sizes, with `fori_loop` for each `range`.
"""

import ast
import inspect
import os
import statistics
import time
import warnings

import numba
import numerics_in_loops
import numpy as np
from compare import chosen_names
from numerics import KERNELS
from roofline import operations_of

import nbtrace as nt

FOR_JAX = """jacobi_1d upwind shallow_water jacobi_2d fdtd_2d burgers_2d zebra_relaxation
implicit_lines heat_3d viterbi normal_equations rank_two_update"""

# Long enough for the threads of OpenBLAS and of numba to stop spinning.
PAUSE_SECONDS = 0.15

# The systems take turns, and each one's best round counts, since a shared machine's speed drifts.
ROUNDS = 4


def best_seconds(function, arguments, seconds=0.15):
    """The arguments are put back before each call. Returns the time, and the result."""
    own, times, start = [x.copy() for x in arguments], [], time.perf_counter()
    while len(times) < 2 or time.perf_counter() - start < seconds:
        for x, original in zip(own, arguments, strict=True):
            x[...] = original
        before = time.perf_counter()
        function(*own)
        times.append(time.perf_counter() - before)
        start = time.perf_counter() if len(times) == 1 else start
    return statistics.median(times[1:]), own[0]


def on_numba(function):
    loops = getattr(numerics_in_loops, function.__name__, None)
    options = {"fastmath": True, "error_model": "numpy"}
    forms = [numba.njit(loops or function, **options)]
    if loops and "prange" in inspect.getsource(loops):
        forms.append(numba.njit(loops, parallel=True, **options))
    return forms


def on_jax(function):
    """The same source, on cells that hold JAX's arrays."""
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)

    class Cell:
        def __init__(self, value):
            self.value = value

        def __getattr__(self, name):
            return getattr(self.value, name)

        def __jax_array__(self):
            return self.value

        def __len__(self):
            return len(self.value)

        def __getitem__(self, key):
            return self.value[key]

        def __setitem__(self, key, value):
            self.value = self.value.at[key].set(value)

    def loop(cells, steps, body):
        def step(number, values):
            for cell, value in zip(cells, values, strict=True):
                cell.value = value
            body(steps.start + steps.step * number)
            return [cell.value for cell in cells]

        values = jax.lax.fori_loop(0, len(steps), step, [cell.value for cell in cells])
        for cell, value in zip(cells, values, strict=True):
            cell.value = value

    names = list(inspect.signature(function).parameters)

    class Rewrite(ast.NodeTransformer):
        def visit_AugAssign(self, node):
            if not isinstance(node.target, ast.Name):
                return self.generic_visit(node)
            node.target = ast.parse(f"{node.target.id}[...] = 0").body[0].targets[0]
            return self.generic_visit(node)

        def visit_BinOp(self, node):
            self.generic_visit(node)
            for side in ("left", "right"):
                if getattr(getattr(node, side), "id", None) in names:
                    setattr(node, side, ast.Attribute(getattr(node, side), "value"))
            return node

        def visit_For(self, node):
            self.generic_visit(node)
            if not (steps := ast.unparse(node.iter)).startswith("range"):
                return node
            body, call = ast.parse(
                f"def body({node.target.id}): pass\nloop([{', '.join(names)}], {steps}, body)"
            ).body
            body.body = node.body
            return [body, call]

    scope = {"np": jnp, "loop": loop}
    tree = Rewrite().visit(ast.parse(inspect.getsource(function)))
    tree.body[0].decorator_list = []
    exec(ast.unparse(tree), scope)

    @jax.jit
    def run(*arrays):
        cells = [*map(Cell, arrays)]
        scope[function.__name__](*cells)
        return [cell.value for cell in cells]

    return run


def jax_seconds(run, arguments):
    import jax

    on_device = jax.device_put(arguments)
    seconds, _ = best_seconds(lambda _: jax.block_until_ready(run(*on_device)), [np.zeros(1)])
    return seconds, run(*on_device)[0]


def gradient_of(function, arguments):
    def loss(*arrays):
        own = [x.copy() for x in arrays]
        function(*own)
        return np.sum(own[0] ** 3)

    floats = tuple(i for i, x in enumerate(arguments) if x.dtype.kind == "f")
    return loss, nt.trace(nt.value_and_grad(loss, floats)), floats


def check_gradient(loss, step, floats, arguments):
    """Against central differences of the compiled loss, along one direction."""
    rng, loss = np.random.default_rng(1), nt.trace(loss)
    direction = {i: rng.standard_normal(arguments[i].shape) for i in floats}
    ends = (
        loss(*(x + h * direction[i] if i in floats else x for i, x in enumerate(arguments)))
        for h in (1e-7, -1e-7)
    )
    slope = sum(map(np.vdot, step(*arguments)[1], direction.values()))
    np.testing.assert_allclose(slope, np.subtract(*ends) / 2e-7, 2e-3)


def measure(name):
    function, make = KERNELS[name]
    arguments = make()
    loss, step, floats = gradient_of(function, arguments)
    check_gradient(loss, step, floats, arguments)
    forms = [("numpy", function), *(("numba", form) for form in on_numba(function))]
    forms += [("jax", on_jax(function))] if name in FOR_JAX.split() else []
    forms += [("nbtrace", nt.trace(function)), ("gradient", step)]
    times, truth = {}, best_seconds(function, arguments)[1]
    for system, form in forms * ROUNDS:
        time.sleep(PAUSE_SECONDS)
        seconds, result = (jax_seconds if system == "jax" else best_seconds)(form, arguments)
        times[system] = min(seconds, times.get(system, seconds))
        if form is not step:
            np.testing.assert_allclose(result, truth, 0, 1e-7 * abs(truth).max(), err_msg=system)
    return times, operations_of(step, arguments).total() / operations_of(
        function, arguments
    ).total()


def main():
    names = chosen_names(KERNELS, __doc__)
    os.environ["NBTRACE_CACHE_DIR"] = ""
    warnings.simplefilter("ignore", numba.NumbaWarning)
    ratios = "Against the best | Gradient against value | The same in operations"
    print(f"| Kernel | nbtrace | numpy | numba | jax | {ratios} |")
    print("|---" * 8 + "|")
    gains, costs, works = [], [], []
    for name in names:
        times, work = measure(name)
        works.append(work)
        own, gradient = times.pop("nbtrace"), times.pop("gradient")
        gains.append(min(times.values()) / own)
        costs.append(gradient / own)
        peers = (f"{times[x] * 1e3:.3g}" if x in times else "-" for x in ("numpy", "numba", "jax"))
        cells = name, f"{own * 1e3:.3g}", *peers, f"{gains[-1]:.2f}x", f"{costs[-1]:.1f}x"
        print("|", " | ".join(cells), f"| {work:.1f}x |", flush=True)
    gain, cost, work = map(statistics.geometric_mean, (gains, costs, works))
    print(f"\nGeometric means {gain:.2f}x (worst {min(gains):.2f}x), {cost:.2f}x and {work:.2f}x.")


if __name__ == "__main__":
    main()
