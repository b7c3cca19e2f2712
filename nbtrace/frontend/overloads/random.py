"""Random draws, which a program makes anew at each call, from the plain function's stream."""

import copy
import functools
import itertools
import math
import random
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from nbtrace.core import pytree
from nbtrace.core.primitive import is_staging
from nbtrace.frontend.calls import hooks
from nbtrace.frontend.calls.effects import at_run_time
from nbtrace.frontend.calls.examples import plausible
from nbtrace.frontend.calls.proxies import seen
from nbtrace.frontend.calls.resolver import is_convertible
from nbtrace.frontend.calls.sites import Manner
from nbtrace.frontend.calls.taints import has_gradient, refuse_gradient
from nbtrace.frontend.guards.journal import unbound
from nbtrace.frontend.guards.objects import class_member
from nbtrace.frontend.overloads.builtins import in_numba
from nbtrace.frontend.overloads.numba import in_numbas_stream
from nbtrace.frontend.overloads.numpy.composite import forbid
from nbtrace.frontend.tracers.context import name_of
from nbtrace.frontend.tracers.deferred import deferred
from nbtrace.frontend.tracers.dispatch import has_traced, tracers_among
from nbtrace.frontend.tracers.numbers import Number, Size, python_size
from nbtrace.frontend.tracers.registry import Overload, When, finder, overload
from nbtrace.frontend.tracers.sizes import as_size, is_late
from nbtrace.frontend.tracers.tracer import Tracer
from nbtrace.frontend.tracers.values import as_array
from nbtrace.ir import guards
from nbtrace.ir.dims import Dim, Shape

GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)

# The journal keeps the generator's state in the place of a larger draw.
LARGE_DRAW = 512

# Draws that are a standard one, moved and stretched, so that gradients pass to their parameters.
_STANDARD: dict[str, tuple[str, tuple[str, str], Callable[[Any, Any], Any]]] = {
    "normal": ("standard_normal", ("loc", "scale"), lambda loc, scale: scale),
    "uniform": ("random", ("low", "high"), lambda low, high: high - low),
}
# Where `size` stands among the arguments of each kind of draw.
_SIZE_POSITIONS = {
    name: position
    for position, names in enumerate(
        [
            "random random_sample standard_normal standard_exponential standard_cauchy",
            "exponential poisson rayleigh chisquare standard_t standard_gamma geometric pareto "
            "weibull power zipf logseries choice dirichlet",
            "integers randint beta binomial gamma lognormal laplace logistic gumbel vonmises wald "
            "f negative_binomial noncentral_chisquare multinomial multivariate_normal",
            "triangular hypergeometric noncentral_f",
        ]
    )
    for name in names.split()
}
_GLOBAL = np.random.random.__self__  # type: ignore[attr-defined]


def _constructor(function: Any) -> Any:
    def construct(*args: Any, **kwargs: Any) -> Any:
        if function is np.random.default_rng and args and isinstance(args[0], np.random.Generator):
            return args[0]
        has_seed = any(isinstance(x, GENERATORS[:2]) or deferred(x) for x in args)
        manner = (
            Manner(only_looks=True) if has_seed else Manner(rehearse=lambda *_, **__: function(0))
        )
        return at_run_time(hooks, function, args, kwargs, manner)

    return construct


for _function in (np.random.default_rng, np.random.RandomState, random.Random):
    overload(_function, when=When.RAW)(_constructor(_function))

# The functions of `np.random` that are not themselves methods of its generator.
for _alias, _name in [
    (np.random.seed, "seed"),
    (np.random.sample, "random_sample"),
    (np.random.ranf, "random_sample"),
]:
    overload(_alias, when=When.RAW)(
        lambda *args, name=_name, **kwargs: _draw(_GLOBAL, name, *args, **kwargs)
    )


@finder
def _find(function: Any) -> Overload | None:
    own, receiver = unbound(function)
    if not receiver or not isinstance(receiver[0], GENERATORS) or is_convertible(own):
        return None
    if (name := name_of(own)).startswith("_") or "state" in name or name == "spawn":
        return None
    return Overload(functools.partial(_draw, seen(receiver[0]), name), When.RAW)


def _draw(generator: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    is_numpys = not isinstance(generator, random.Random)
    is_numbas = in_numba.get() and not isinstance(generator, np.random.Generator)
    is_differentiated = has_gradient(args, kwargs)
    if is_numbas and not (is_differentiated and is_numpys and name in _STANDARD):
        if is_differentiated:
            refuse_gradient(getattr(generator, name))
        function = in_numbas_stream(np.random if is_numpys else random, name)
        manner = Manner(rehearse=getattr(generator.__class__(0), name))
        return at_run_time(hooks, function, args, kwargs, manner)
    if name == "shuffle":
        return _shuffle(generator, *args, **kwargs)
    if (out := kwargs.pop("out", None)) is not None:
        kwargs = {"size": out.shape, "dtype": out.dtype} | kwargs
        hooks.indexed_target(out)[...] = _draw(generator, name, *args, **kwargs)
        return out
    if name in _STANDARD and is_numpys:
        return _moved_and_stretched(generator, name, *args, **kwargs)

    method = class_member(generator.__class__, name)
    replay = functools.partial(_again, method)
    if is_numpys and name != "seed" and is_staging():
        args, kwargs = _with_sizes(name, args, kwargs)
        if found := _symbolic_example(generator.__class__, method, args, kwargs):
            manner = Manner(rehearse=lambda: found[0], replay=replay, shape=found[1])
            return at_run_time(hooks, method, (generator, *args), kwargs, manner)

    def static(x: Any) -> Any:
        """An int may be a size, which decides the result's shape; but a seed is none."""
        is_int = (type(x) is Size and x.is_known) or (
            isinstance(x, Number) and x.is_known and isinstance(x, int)
        )
        return int(x) if is_int and name != "seed" else x

    args, kwargs = pytree.tree_map(static, (args, kwargs))
    if is_differentiated and not is_staging():
        return method(generator, *args, **kwargs)  # which refuses to drop the gradient
    manner = Manner(rehearse=functools.partial(_on_a_copy, method), replay=replay)
    return at_run_time(hooks, method, (generator, *args), kwargs, manner)


def _with_sizes(name: str, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """With a size in the place of each traced integer that decides the result's shape."""

    def sized(x: Any) -> Any:
        if type(x) in (tuple, list):
            return tuple(map(sized, x))
        return python_size(as_size(x)) if is_late(x) and not np.ndim(x) else x

    if name in ("rand", "randn", "permutation"):
        return tuple(x if type(x) is list else sized(x) for x in args), kwargs
    at = _SIZE_POSITIONS.get(name, len(args))
    own = {"size": sized(kwargs["size"])} if "size" in kwargs else {}
    return (*args[:at], *map(sized, args[at : at + 1]), *args[at + 1 :]), kwargs | own


def _symbolic_example(kind: Any, method: Any, args: Any, kwargs: Any) -> tuple[Any, Shape] | None:
    """A draw and its shape, if its arguments have symbols. Small numbers stand in for those."""
    tracers = [*tracers_among((args, kwargs))]
    sizes = [n for x in tracers for n in ((x.dim,) if type(x) is Size else x.type.shape)]
    if not (symbolic := [*dict.fromkeys(n for n in sizes if not isinstance(n, int))]):
        return None
    leaves = pytree.flatten((args, kwargs))[0]
    taken = {
        *sizes,
        *(x for x in leaves if type(x) is int),
        *(n for x in leaves for n in np.shape(x) if type(n) is int),
    }
    free = [*itertools.islice((n for n in itertools.count(2) if n not in taken), len(symbolic))]
    stand_ins: dict[Dim, int] = dict(zip(symbolic, free, strict=True))

    def example(x: Any) -> Any:
        if type(x) is Size:
            return stand_ins[x.dim]
        if not isinstance(x, Tracer):
            return x
        shape = [stand_ins.get(n, n) for n in x.type.shape]
        if all(isinstance(n, int) for n in x.type.shape):
            return plausible(x.value)[()]
        return np.full(shape, 1 / shape[-1] if x.type.is_float else 1, x.type.dtype)  # type: ignore[operator]

    args, kwargs = pytree.tree_map(example, (args, kwargs))
    if method.__name__ == "choice":  # a stand-in may be more than there is to choose from
        args, kwargs = args[:2], {k: x for k, x in kwargs.items() if k not in ("replace", "p")}
    with suppress(ValueError):
        drawn = method(
            np.random.default_rng(0) if kind is np.random.Generator else kind(0), *args, **kwargs
        )
        meanings = {n: size for size, n in stand_ins.items()}
        return (drawn, tuple(meanings.get(n, n) for n in drawn.shape)) if np.ndim(drawn) else None
    for size in symbolic:  # the stand-ins do not suit it, so the real sizes must serve
        guards.concrete(size)
    return None


def _on_a_copy(method: Any, generator: Any, /, *args: Any, **kwargs: Any) -> Any:
    spare = generator if isinstance(generator, random.SystemRandom) else copy.deepcopy(generator)
    return method(spare, *args, **kwargs)


def _again(method: Any, generator: Any, /, *args: Any, **kwargs: Any) -> Any:
    sizes = [*kwargs.values(), *args]
    counts = (
        x.size if type(x) is np.ndarray else math.prod(x) if type(x) is tuple else x for x in sizes
    )
    if (
        isinstance(generator, random.Random)
        or math.prod(x for x in counts if type(x) is int and x) < LARGE_DRAW
    ):
        return None
    return functools.partial(
        _from_state, type(generator), *_state_of(generator), method, args, kwargs
    )


def _state_of(generator: Any) -> tuple[type, Any]:
    bits = getattr(generator, "bit_generator", None) or generator._bit_generator
    return type(bits), bits.state if isinstance(
        generator, np.random.Generator
    ) else generator.get_state(legacy=False)


def _from_state(kind: Any, bits: Any, state: Any, method: Any, args: Any, kwargs: Any) -> Any:
    spare = kind(bits(0))
    if isinstance(spare, np.random.Generator):
        spare.bit_generator.state = state
    else:
        spare.set_state(state)
    return method(spare, *args, **kwargs)


def _moved_and_stretched(generator: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    standard, names, stretch = _STANDARD[name]
    given = dict(zip((*names, "size"), args, strict=False)) | kwargs
    first, second, size = given.get(names[0], 0.0), given.get(names[1], 1.0), given.get("size")
    if not all(type(x) in (int, float) for x in (first, second)):
        first, second = (
            np.multiply(as_array(x) if has_traced(x) else x, 1.0, dtype=np.float64)
            for x in (first, second)
        )
        size = np.shape(first + second) or None if size is None else size
    if name == "normal":
        forbid(second < 0, ValueError, "scale < 0")
    draw = _draw(generator, standard, size=size)
    is_standard = all(type(x) in (int, float) for x in (first, second)) and (first, second) == (
        0,
        1,
    )
    return draw if is_standard else first + stretch(first, second) * draw


def _shuffle(generator: Any, x: Any, **options: Any) -> None:
    """It moves the items as it would their positions."""
    if isinstance(generator, random.Random):
        order = at_run_time(
            hooks, _shuffled, (generator, len(x)), {}, Manner(rehearse=lambda _, n: np.arange(n))
        )
    else:
        order = _draw(
            generator, "permutation", x.shape[options.get("axis", 0)] if options else len(x)
        )
    if isinstance(x, np.ndarray | Tracer):
        hooks.indexed_target(x)[...] = hooks.callee(np.take)(x, order, options.get("axis", 0))
    else:
        hooks.indexed_target(x)[:] = [hooks.indexable(x)[i] for i in order]


def _shuffled(generator: random.Random, count: int) -> np.ndarray:
    generator.shuffle(order := list(range(count)))
    return np.array(order, int)
