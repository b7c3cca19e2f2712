"""Write a group of statements as one loop nest. This is the inner half of the `lower` pass.

Inside each loop the statements are grouped again for the next. A value lives at the innermost
level that holds all its readers, and has only the axes that are not yet bound there: so an n by n
intermediate shrinks to a row, or to a scalar in a register.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from nbtrace.ir import Graph, Node, Value, dims, loops
from nbtrace.ir.dims import Dim, Expr, Shape
from nbtrace.ir.graph import Location, Op, node_key
from nbtrace.ir.loops import PARALLEL, REDUCTION, SEQUENTIAL
from nbtrace.ops.indexing import is_in_place
from nbtrace.ops.products import matmul
from nbtrace.ops.reductions import without
from nbtrace.passes.grouping import group
from nbtrace.passes.overlap import direction
from nbtrace.passes.statements import Reader, Statement
from nbtrace.passes.target import Target

# The name of a kernel that gives a reduction its starting value.
FILL = "fill"

_INDEX_NAMES = "ijklpqrs"


class _Place(NamedTuple):
    """A buffer, or scalars by index, that holds a value without its `bound` axes."""

    storage: Value | dict[Shape, Value]
    bound: tuple[int, ...] = ()


class _Scope(NamedTuple):
    nodes: list[Node]
    known: dict[Any, Value]


class Nest(Reader):
    """Builds one kernel. `buffers` has the memory of the values that are used outside it."""

    def __init__(self, buffers: Mapping[Value, Value], target: Target) -> None:
        self._buffers, self._target = buffers, target
        self._parameters: dict[Value, Value] = {}
        self._places: dict[Value, _Place] = {}
        self._readers: dict[Value, list[Statement]] = {}
        self._indices: list[Expr] = []
        self._latest: dict[Value, Value] = {}  # a recurrence's last element
        self._initialised: set[Statement] = set()
        self._scopes = [_Scope([], {})]
        self._location: Location | None = None

    def sweep(self, name: str, statements: Sequence[Statement], shared: int) -> Node:
        """The kernel of a group. If its `shared` outer loops accumulate, `starting` comes first."""
        for statement in statements:
            for value in statement.reads:
                self._readers.setdefault(value, []).append(statement)
            if starts_outside(statement, shared) or is_in_place(statement.node):
                self._initialised.add(statement)
        (self._shared_loop if statements[0].loops else self._body)(statements)
        return self._kernel(name)

    def starting(self, statement: Statement) -> Node:
        """The kernel that gives a reduction's result its starting value."""
        self._initialise(statement)
        return self._kernel(FILL)

    def _kernel(self, name: str) -> Node:
        body = Graph(name, self._parameters.values(), self._scopes[0].nodes, ())
        return Node(loops.kernel, self._parameters, {"body": body}, self._location)

    # Loops and statements

    def _shared_loop(self, statements: Sequence[Statement]) -> None:
        own = [statement.loops[len(self._indices)] for statement in statements]
        kinds = {loop.kind for loop in own}
        kind = next(kind for kind in (SEQUENTIAL, REDUCTION, PARALLEL) if kind in kinds)
        first = statements[0]
        if kind == SEQUENTIAL and own[0] is first.loops[-1] and not (first.unrolled or first.fold):
            # Reading back what the last iteration stored would take longer than its arithmetic.
            dtype = first.result.type.dtype
            self._latest[first.result] = self._add(loops.alloc, dtype=dtype, shape=()).result
        way = direction(dict(zip(statements, own, strict=True)), len(self._indices))
        assert way is not None, "grouping has made sure of that"
        order = {"kind": SEQUENTIAL, "direction": way} if way else {"kind": kind}
        with self._loop(own[0].extent, **order):
            self._body(statements)
        self._latest.clear()

    def _body(self, statements: Sequence[Statement]) -> None:
        depth = len(self._indices)
        members: Any
        for members in group(statements, depth, self._target.most_fused):
            if len(members[0].loops) <= depth:
                for statement in members:
                    self._allocate(statement)
                    self._leaf(statement)
                continue
            for statement in members:
                if not set(members).issuperset(self._readers.get(statement.result, ())) or (
                    statement.loops[depth].kind != PARALLEL
                ):
                    self._allocate(statement)
                if _accumulates(statement) and statement.loops[depth].result_axis is None:
                    self._initialise(statement)
            self._shared_loop(members)

    def _bound(self, statement: Statement) -> dict[int, Expr]:
        """The axes of the result that the enclosing loops run along."""
        enclosing = zip(statement.loops, self._indices, strict=False)
        return {loop.result_axis: i for loop, i in enclosing if loop.result_axis is not None}

    def _allocate(self, statement: Statement) -> None:
        value = statement.result
        if value in self._places or value in self._buffers:
            return
        self._location = statement.node.location
        bound = tuple(self._bound(statement))
        is_leaf = len(statement.loops) <= len(self._indices)
        readers = self._readers.get(value, ())
        is_leaf = is_leaf and (statement.fold is None or _accumulates(statement))
        if is_leaf and all(_reads_at_constants(reader, value, bound) for reader in readers):
            self._places[value] = _Place({}, bound)
        else:
            shape = without(value.type.shape, bound)
            buffer = self._add(loops.alloc, dtype=value.type.dtype, shape=shape).result
            self._places[value] = _Place(buffer, bound)

    def _initialise(self, statement: Statement) -> None:
        if statement in self._initialised:
            return
        self._initialised.add(statement)
        self._location = statement.node.location
        bound, shape = self._bound(statement), statement.result.type.shape

        def fill(index: Shape) -> None:
            axis = len(index)
            if axis == len(shape):
                self._write(statement.result, index, self._identity(statement), final=False)
            elif axis in bound or shape[axis] == 1:
                fill((*index, bound.get(axis, 0)))
            else:
                with self._loop(shape[axis], kind=PARALLEL) as i:
                    fill((*index, i))

        fill(())

    def _identity(self, statement: Statement) -> Value:
        assert statement.fold and statement.fold.combine
        value = loops.identity(statement.fold.combine, statement.result.type.dtype)
        return self.apply("constant", value=value)

    def _leaf(self, statement: Statement) -> None:
        """Emit each unrolled copy. Terms for the same place are combined before they go there."""
        self._location = statement.node.location
        result, combine = statement.result, statement.fold and statement.fold.combine
        starts_here = statement not in self._initialised
        terms: dict[Shape, list[Value]] = {}
        is_outer_product = statement.node.op is matmul and not statement.node.attrs["depth"]
        if combine and starts_here and not is_outer_product:
            bound = self._bound(statement)
            sizes: Any = result.type.shape
            axes: Any = ([bound[a]] if a in bound else range(size) for a, size in enumerate(sizes))
            terms = {place: [self._identity(statement)] for place in itertools.product(*axes)}
        index: list[Any] = [0] * len(statement.domain)
        axes_in_order = [loop.axis for loop in (*statement.loops, *statement.unrolled)]
        for short in itertools.product(
            *(range(dims.estimate(u.extent)) for u in statement.unrolled)
        ):
            for axis, entry in zip(axes_in_order, (*self._indices, *short), strict=True):
                index[axis] = entry
            place, scalar = self.run(statement.node, tuple(index))
            if combine:
                terms.setdefault(place, []).append(scalar)
            else:
                self._write(result, place, scalar)
        for place, scalars in terms.items():
            assert combine
            total = functools.reduce(functools.partial(self.apply, combine), scalars)
            if starts_here:
                self._write(result, place, total)
            else:
                buffer, at = self._locate(result, place)
                self._add(loops.accumulate, buffer, total, index=at, combine=combine)

    # Memory

    def _locate(self, value: Value, index: Shape) -> tuple[Any, Shape]:
        if value in self._places:
            storage, bound = self._places[value]
            return storage, without(index, bound)
        buffer = self._buffers[value]
        if buffer not in self._parameters:
            self._parameters[buffer] = Value(buffer.type, name=buffer.name)
        return self._parameters[buffer], index

    def _write(self, value: Value, index: Shape, scalar: Value, final: bool = True) -> None:
        if value in self._latest:
            self._add(loops.store, self._latest[value], scalar, index=())
        storage, index = self._locate(value, index)
        if isinstance(storage, dict):
            storage[index] = scalar
            return
        self._add(loops.store, storage, scalar, index=index)
        if final:
            self._scopes[-1].known[node_key(loops.load, [storage], {"index": index})] = scalar

    def load(self, value: Value, index: Shape) -> Value:
        if value in self._latest:
            return self._add(loops.load, self._latest[value], index=()).result
        storage, index = self._locate(value, index)
        if isinstance(storage, dict):
            return storage[index]
        return self.apply("load", storage, index=index)

    # Scalars

    def apply(self, name: str, *operands: Value, **attrs: Any) -> Any:
        op = loops.OPS[name]
        if op.effect:
            return self._add(op, *operands, **attrs)
        key = node_key(op, operands, attrs)
        for scope in self._scopes:
            if key in scope.known:
                return scope.known[key]
        return self._scopes[-1].known.setdefault(key, self._add(op, *operands, **attrs).result)

    def as_index(self, scalar: Value) -> Dim:
        if scalar.node and scalar.node.op is loops.size:
            return scalar.node.attrs["value"]
        symbol = dims.symbol("at")
        self._add(loops.let, scalar, symbol=symbol)
        return symbol

    def branch(
        self, nonnegative: Dim, then: Callable[[], Value], otherwise: Callable[[], Value]
    ) -> Value:
        if dims.is_nonnegative(nonnegative):
            return then()
        if dims.is_nonnegative(-nonnegative - 1):
            return otherwise()
        sides = {}
        for name, side in [("then", then), ("otherwise", otherwise)]:
            self._scopes.append(_Scope([], {}))
            result = side()
            sides[name] = Graph("", (), self._scopes.pop().nodes, [result])
        return self._add(loops.if_, nonnegative=nonnegative, **sides).result

    @contextmanager
    def _loop(self, extent: Dim, **order: object) -> Iterator[Expr]:
        index = dims.symbol(_INDEX_NAMES[len(self._indices) % len(_INDEX_NAMES)])
        self._indices.append(index)
        self._scopes.append(_Scope([], {}))
        yield index
        self._indices.pop()
        body = Graph("", (), self._scopes.pop().nodes, ())
        self._add(loops.for_, index=index, extent=extent, **order, body=body)

    def _add(self, op: Op, *operands: Value, **attrs: Any) -> Node:
        self._scopes[-1].nodes.append(Node(op, operands, attrs, self._location))
        return self._scopes[-1].nodes[-1]


def starts_outside(statement: Statement, shared: int) -> bool:
    """Whether the result needs its starting value before so many of the outermost loops."""
    reduces = any(loop.result_axis is None for loop in statement.loops[:shared])
    return _accumulates(statement) and not is_in_place(statement.node) and reduces


def _accumulates(statement: Statement) -> bool:
    return statement.fold is not None and statement.fold.combine is not None


def _reads_at_constants(reader: Statement, value: Value, bound: tuple[int, ...]) -> bool:
    unrolled = dims.symbols(*(loop.symbol for loop in reader.unrolled))
    return all(dims.symbols(*without(at, bound)) <= unrolled for at in reader.reads[value])
