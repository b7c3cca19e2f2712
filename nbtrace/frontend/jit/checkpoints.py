"""`checkpoint`: a part of a function whose backward pass computes its values again."""

import functools
from collections.abc import Callable
from typing import Any

from nbtrace.control.checkpoint import checkpointed
from nbtrace.core.primitive import Array, is_staging
from nbtrace.frontend.calls.hooks import convert
from nbtrace.frontend.jit.traced import partial_trace
from nbtrace.frontend.tracers.context import without_stores
from nbtrace.frontend.tracers.tracer import Form, Tracer
from nbtrace.frontend.tracers.values import form_of, unpack
from nbtrace.frontend.transforms.custom import note_origins
from nbtrace.frontend.transforms.pickling import with_recipe


@with_recipe
def checkpoint(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, of which only the inputs are kept for the backward pass. The rest is computed again.

    Called eagerly, it is compiled as by `partial_trace`.
    """

    def run(*args: Any, **kwargs: Any) -> Any:
        if is_staging():
            return _checkpoint(fn, args, kwargs)
        return _compiled_checkpoint(getattr(fn, "__code__", None))(fn, args, kwargs)

    return run


@functools.lru_cache(256)
def _compiled_checkpoint(code: object) -> Callable[..., Any]:
    """One for each piece of code, so that `checkpoint(block)(x)` in a loop compiles once."""
    return partial_trace(_checkpoint)


def _checkpoint(fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if not is_staging():  # it has fallen back
        return fn(*args, **kwargs)
    operands, given = unpack(
        (args, kwargs), lambda x: isinstance(x, Tracer) and form_of(x) is not Form.WEAK
    )
    packings = []

    def body(*values: Array) -> list[Array]:
        note_origins(values, operands)
        args, kwargs = given.rebuild(values, protected_as="an argument of a checkpoint")
        outputs, packing = unpack(convert(fn)(*args, **kwargs), lambda x: isinstance(x, Tracer))
        packings.append(packing)
        return outputs

    with without_stores("a checkpoint"):
        results = checkpointed(getattr(fn, "__name__", "checkpoint"), body, operands)
    return packings[0].rebuild(results)
