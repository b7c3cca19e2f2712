"""The loop vocabulary: explicit loops, loads and stores over buffers, and scalar arithmetic.

A program at this level is a graph of `alloc`, `subview`, `choose`, `kernel`, `product`, calls and
sequential `for` nodes, whose inputs are the buffers of its arguments and then of its results. Loop
indices are symbols, so an index into a buffer is a tuple of dims, which a back end can analyse.
"""

from typing import Any

import numpy as np

from nbtrace.ir import dims
from nbtrace.ir.dims import Dim, Expr, Shape
from nbtrace.ir.graph import Graph, Node, Op
from nbtrace.ir.types import BOOL, INDEX, DType, Type

# How the iterations of a loop relate to each other.
PARALLEL = "parallel"  # they write to different places
REDUCTION = "reduction"  # they accumulate into the same places, in any order
SEQUENTIAL = "sequential"  # they must run in order

# The `direction` of a sequential loop whose iterations may overwrite what earlier ones have read,
# but never read what those have written. So consecutive ones can still be the lanes of a vector.
UPWARDS, DOWNWARDS = 1, -1

OPS: dict[str, Op] = {}


def require(condition: bool, message: str) -> None:
    """For type rules: a failure is a fault of the compiler or of a pass, never of the user."""
    if not condition:
        raise TypeError(message)


def _op(name: str, infer: Any, **options: Any) -> Op:
    OPS[name] = Op(name, infer, **options)
    return OPS[name]


# Scalar arithmetic, named after NumPy's ufuncs, whose meaning it has.


def _same_type(*operands: Type) -> Type:
    require(len(set(operands)) == 1, "the operands' types differ")
    require(operands[0] == Type(operands[0].dtype), "the operands must be scalars")
    return operands[0]


def _predicate(*operands: Type) -> Type:
    _same_type(*operands)
    return Type(BOOL)


def _where(condition: Type, if_true: Type, if_false: Type) -> Type:
    require(condition == Type(BOOL), "the condition must be a bool")
    return _same_type(if_true, if_false)


_MATHS = (
    *("cbrt", "hypot", "exp", "expm1", "log", "log1p", "log2", "log10", "erf"),
    *("sin", "cos", "tan", "arcsin", "arccos", "arctan", "arctan2"),
    *("sinh", "cosh", "tanh", "tanh_slope", "arcsinh", "arccosh", "arctanh"),
)
_ARITHMETIC = (
    *("add", "subtract", "multiply", "divide", "floor_divide", "remainder", "fmod", "power"),
    *("negative", "absolute", "copysign", "maximum", "minimum", "floor", "ceil", "trunc", "rint"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "invert", "left_shift", "right_shift"),
    *("sqrt", *_MATHS),
)
SCALAR_OPS = {
    **{name: _op(name, _same_type) for name in _ARITHMETIC},
    **{name: _op(name, _predicate) for name in ("equal", "not_equal", "less", "less_equal")},
    "where": _op("where", _where),
    **{name: _op(name, lambda x, *, dtype: Type(dtype)) for name in ("cast", "reinterpret")},
}

# Calls one of SciPy's scalar functions, as the array-level op `scipy_special` describes.
special = _op("special", lambda *operands, function: _same_type(*operands))

# Rough times in units of an addition, for cost models. The ops that are left out take one.
COSTS = {
    **dict.fromkeys(_MATHS, 30),
    **dict.fromkeys(("floor_divide", "remainder", "fmod", "power"), 60),
    **dict.fromkeys(("divide", "sqrt"), 8),
    "special": 600,
}

constant = _op("constant", lambda *, value: Type(value.dtype))

# From a dim to a scalar, and back: `let` makes a computed index available as a symbol.
size = _op("size", lambda *, value: Type(INDEX))
let = _op("let", lambda value, *, symbol: (), binds=("symbol",))


def identity(combine: str, dtype: DType) -> Any:
    """The scalar that an accumulation with the op named `combine` starts from."""
    if combine in ("add", "multiply"):
        return dtype.type(combine == "multiply")
    if dtype == BOOL:
        return np.bool_(combine == "minimum")
    if dtype.kind == "f":
        return dtype.type(np.inf if combine == "minimum" else -np.inf)
    limits = np.iinfo(dtype)
    return dtype.type(limits.max if combine == "minimum" else limits.min)


# Memory.


def _load(buffer: Type, *, index: Shape, lanes: int = 1) -> Type:
    """On a GPU, so many `lanes` of neighbouring accesses, from this one on, may be one vector."""
    require(buffer.is_buffer and len(index) == len(buffer.shape), "the index must fit a buffer")
    return Type(buffer.dtype)


def _store(
    buffer: Type,
    value: Type,
    *,
    index: Shape,
    combine: str = "",
    scatters: bool = False,
    lanes: int = 1,
) -> tuple[()]:
    """Scheduling may note that an accumulation `scatters`: any two iterations may meet in it."""
    require(value == _load(buffer, index=index), "the value's type is not the buffer's")
    return ()


def _alloc(*, dtype: DType, shape: Shape, space: str = "", offset: Dim = 0) -> Type:
    """Scheduling or buffer planning sets the `space` that it is in, and its offset in bytes."""
    return Type(dtype, shape, is_buffer=True)


alloc = _op("alloc", _alloc)
table = _op("table", lambda *, value: Type(value.dtype, value.shape, is_buffer=True))
subview = _op("subview", lambda buffer, *, at: buffer.with_shape(buffer.shape[1:]))
choose = _op("choose", lambda then, otherwise, *, nonnegative: then)  # between two buffers
load = _op("load", _load)
store = _op("store", _store, effect=True)
accumulate = _op("accumulate", _store, effect=True)
# A hint that the element at this position in the buffer will soon be read, or written.
prefetch = _op("prefetch", lambda buffer, *, at, writes: (), effect=True)


def address(node: Node) -> Dim:
    """The position in its buffer of the element that a load, store or accumulate touches."""
    return dims.flat_index(node.attrs["index"], node.operands[0].type.shape)


# Control.


def _for(
    *,
    index: Expr,
    extent: Dim,
    kind: str,
    body: Graph,
    direction: int = 0,
    lanes: int = 1,
    vectors: int = 1,
    part: Shape = (),
    across: str = "",
    start: Dim = 0,
    step: Dim = 1,
) -> tuple[()]:
    """Scheduling may set the `lanes` of a step, which make up so many hardware `vectors`.

    It may also restrict the loop to a `part`: (start, length), both multiples of `lanes`. For a GPU
    it spreads a loop `across` blocks or threads, each of which then has its own `start`.
    """
    require(kind in (PARALLEL, REDUCTION, SEQUENTIAL), f"no loop is {kind}")
    require(not body.inputs and not body.outputs, "a loop's body has no inputs or outputs")
    require(lanes == 1 or kind != SEQUENTIAL or direction != 0, "a recurrence cannot be vectorised")
    require(not across or kind != SEQUENTIAL, "a sequential loop cannot be spread")
    return ()


def _if(*, nonnegative: Dim, then: Graph, otherwise: Graph) -> Type:
    return _same_type(*(side.outputs[0].type for side in (then, otherwise)))


def _kernel(
    *buffers: Type,
    body: Graph,
    task: Expr | None = None,
    tasks: Dim = 1,
    thread: Expr | None = None,
    threads: int = 1,
) -> tuple[()]:
    """Scheduling may split a kernel into `tasks` that run at once, numbered by a symbol.

    On a GPU a task is a block of `threads`, which are numbered by another.
    """
    require(buffers == tuple(value.type for value in body.inputs), "the operands must fit the body")
    return ()


def _product(
    left: Type, right: Type, out: Type, /, *panels: Type, axes: tuple[Shape, ...], **attrs: Any
) -> tuple[()]:
    """`out[batch, rows, columns] = sum over depth of left[...] * right[...]`.

    `axes` holds the symbols of those four groups of axes and `extents` their sizes, and the
    attributes `left` and `right` are the operands' indices in those symbols. Scheduling may
    put it in a kernel, where it does one `task`, a `tile` of so many rows, columns and depth. If
    that cuts the depth, each cut has an output of its own along a new first axis of `out`. With a
    buffer for the `panels` of `right`, it fills that only where the dim `packs` is nonnegative.
    """
    require(left.dtype == right.dtype == out.dtype, "the operands' dtypes differ")
    require(len(axes) == len(attrs["extents"]) == 4, "there are four groups of axes")
    return ()


for_ = _op("for", _for, closed=False, binds=("index",))
if_ = _op("if", _if, closed=False)
kernel = _op("kernel", _kernel, binds=("task", "thread"))
product = _op("product", _product, effect=True, binds=("axes",))

# Between kernels: `read` gives a symbol the value of a buffer's one integer or bool, and `leave`
# ends the loop around it unless a dim is nonnegative. So data can decide how often a loop runs.
read = _op("read", lambda buffer, *, symbol: (), effect=True, binds=("symbol",))
leave = _op("leave", lambda *, nonnegative: (), effect=True)
# It stops the program unless a dim is nonnegative, as `check` does inside a kernel.
stop = _op("stop", lambda *, nonnegative, detail, error, message: (), effect=True)
FOR_EVER = dims.UNBOUNDED


def once() -> Expr:
    """The index of a loop of one step or none, which is how a branch is written."""
    return dims.symbol("once")


def is_branch(loop: Node) -> bool:
    return dims.variable(loop.attrs["index"]).name == "once"


# What a GPU's schedule adds. Every thread of a block must reach each `sync`, where it waits for the
# others, and each `combine_threads`, which gives them all the combination of their scalars.
when = _op("when", lambda *, nonnegative, body: (), closed=False)
sync = _op("sync", lambda: (), effect=True)
combine_threads = _op("combine_threads", lambda x, *, combine: _same_type(x), effect=True)
multiply_add = _op("multiply_add", _same_type)  # with one rounding

# Calls `function` on the first `inputs` buffers, and fills the others with its results. Before
# those, it gets a dict with the values of the symbols in `sizes`.
host = _op("host", lambda *buffers, function, inputs, sizes, name: (), effect=True)

# From one buffer to another, as the array-level op `whole_fft` describes. Scheduling may put it in
# a kernel with further buffers, where it does a `part` of the lines, which takes so much `work`.
fourier = _op("fourier", lambda *buffers, axes, inverse, **attrs: (), effect=True)

# Calls LAPACK, as the array-level op `lapack` describes.
routine = _op("routine", lambda *buffers, name, arguments, count: (), effect=True)

# Unless its first operand is true, the program stops and raises `error` with `message`, in which
# the other operands, two integers at most, fill the braces.
# A `Room` as the error grows to the first of them.
check = _op("check", lambda holds, *details, error, message: (), effect=True)
