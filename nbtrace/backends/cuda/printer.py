"""Print a scheduled kernel as a function of numba CUDA Python.

Its parameters are its buffers, then the sizes that it needs, and if it has checks, the status and
the code of its first. A buffer is a bare pointer, which is cheapest to pass, unless an atomic needs
an array. All indices are 64 bits wide, and only divisions of small ones are narrowed.

A failed check is noted in the status, and the kernel goes on, since its threads wait for each
other. So each access at a computed index has a guard of its own.
"""

import re
from collections import ChainMap, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from nbtrace.backends.cuda.code import SHARED, inside, is_private
from nbtrace.backends.cuda.machine import Machine
from nbtrace.backends.cuda.scalars import (
    ATOMICS,
    REINTERPRETING,
    TYPES,
    Lines,
    has_atomic,
    literal,
    select,
    type_name,
)
from nbtrace.backends.nests import ACCESSES, within
from nbtrace.ir import Graph, Node, Value, dims, loops
from nbtrace.ir.dims import Dim, Factor, Variable
from nbtrace.ir.rewriting import free_symbols
from nbtrace.ir.types import BOOL, INDEX, DType

# What a kernel's text takes for granted.
IMPORTS = f"""\
import math
from math import inf, nan

from numba import cuda
from numba.cuda import libdevice, shfl_xor_sync
from numpy import {", ".join(TYPES)}

from nbtrace.backends.cuda.intrinsics import load_2, load_4, store_vector
"""

POINTER, ARRAY, SIZE = "pointer", "array", "size"


class Parameter(NamedTuple):
    kind: str
    dtype: DType


class Source(NamedTuple):
    """Equal kernels have equal sources, whichever program they are in."""

    name: str
    text: str
    parameters: tuple[Parameter, ...]
    threads: int


def kernel_symbols(kernel: Node) -> list[Variable]:
    return free_symbols(Graph("", kernel.operands, [kernel], ()))


def kernel_checks(kernel: Node) -> list[Node]:
    return [node for node in within([kernel]) if node.op is loops.check]


def needs_status(kernel: Node) -> bool:
    return any(node.op in (loops.check, loops.leave) for node in within([kernel]))


def print_kernel(kernel: Node, machine: Machine) -> Source:
    return _Printer(kernel, machine).source()


def _stored(dtype: DType) -> DType:
    """numba does not convert what a pointer to bools gives."""
    return np.dtype(np.uint8) if dtype == BOOL else dtype


def _stored_first(nodes: Iterable[Node]) -> set[tuple[Value, Dim]]:
    """The elements whose first access is a store beside their `alloc`, in no inner region."""
    firsts: dict[tuple[Value, Dim], bool] = {}

    def visit(nodes: Iterable[Node]) -> None:
        beside = set(nodes)
        for node in nodes:
            if node.op in ACCESSES:
                is_plain = node.op is loops.store and node.operands[0].node in beside
                firsts.setdefault((node.operands[0], loops.address(node)), is_plain)
            for region in node.regions:
                visit(region.nodes)

    visit(nodes)
    return {element for element, is_plain in firsts.items() if is_plain}


class _Printer:
    def __init__(self, kernel: Node, machine: Machine) -> None:
        self._kernel, self._machine, self._out = kernel, machine, Lines()
        self._threads: int = kernel.attrs["threads"]
        self._names: dict[Value, str] = {}
        self._factors: ChainMap[Factor, str] = ChainMap()
        self._largest: dict[Variable, int | None] = {}
        self._declarations: list[str] = []
        self._exchanges: dict[DType, str] = {}
        self._checks = kernel_checks(kernel)
        nodes = list(within(inside(kernel)))
        self._computed = dims.symbols(*(n.attrs["symbol"] for n in nodes if n.op is loops.let))
        self._atomic = {node.operands[0] for node in nodes if self._is_atomic(node)}
        # A private buffer whose addresses are all constants is a set of plain variables.
        self._variables: dict[Value, dict[Dim, str]] = {
            node.result: {} for node in nodes if node.op is loops.alloc and is_private(node.result)
        }
        for node in nodes:
            if node.op in ACCESSES and node.operands[0] in self._variables:
                if isinstance(address := loops.address(node), int):
                    self._variables[node.operands[0]].setdefault(address, self._out.fresh("r"))
                else:
                    del self._variables[node.operands[0]]
        self._stored_first = _stored_first(inside(kernel))

    def _is_atomic(self, node: Node) -> bool:
        return (
            "scatters" in node.attrs
            and not is_private(node.operands[0])
            and has_atomic(node.attrs["combine"], node.operands[0].type.dtype)
        )

    def source(self) -> Source:
        attrs, out = self._kernel.attrs, self._out
        parameters = {}
        for number, buffer in enumerate(attrs["body"].inputs):
            name = self._names[buffer] = f"x{number}"
            kind = ARRAY if buffer in self._atomic else POINTER
            parameters[name] = Parameter(kind, _stored(buffer.type.dtype))
        for number, symbol in enumerate(kernel_symbols(self._kernel)):
            name = self._factors[symbol] = f"n{number}"
            parameters[name] = Parameter(SIZE, INDEX)
        if needs_status(self._kernel):
            parameters |= {"status": Parameter(ARRAY, INDEX), "code": Parameter(SIZE, INDEX)}
        for name, register, index, count in [
            ("block", "blockIdx", attrs["task"], attrs["tasks"]),
            ("thread", "threadIdx", attrs["thread"], self._threads),
        ]:
            out.add(f"{name} = int64(cuda.{register}.x)")
            self._bind(index, name, count)
        self._nodes(inside(self._kernel))
        name = re.sub(r"\W+", "_", attrs["body"].name, flags=re.ASCII) + "_kernel"
        lines = [f"def {name}({', '.join(parameters)}):", *self._declarations, *out.lines]
        return Source(name, "\n".join(lines) + "\n", tuple(parameters.values()), self._threads)

    # Dims

    def _bind(self, symbol: dims.Expr, name: str, below: Dim | None) -> None:
        most = None if below is None else self._most(below)
        self._factors[dims.variable(symbol)] = name
        self._largest[dims.variable(symbol)] = None if most is None else most - 1

    def _most(self, dim: Dim) -> int | None:
        """A value that `dim` never passes, if one is evident."""
        total = 0
        for monomial, coefficient in dims.terms(dim).items():
            if not dims.is_nonnegative(dims.Expr({monomial: 1}) if monomial else 0):
                return None
            for factor in monomial if coefficient > 0 else ():
                if (most := self._most_of(factor)) is None:
                    return None
                coefficient *= most
            total += coefficient if coefficient > 0 or not monomial else 0
        return total

    def _most_of(self, factor: Factor) -> int | None:
        if isinstance(factor, Variable):
            return self._largest.get(factor)
        left, right = self._most(factor.left), factor.right
        if left is None or not isinstance(right, int):
            return None
        return max(left, right) if factor.function == "max" else left // right

    def _dim(self, dim: Dim) -> str:
        text = ""
        terms = sorted(dims.terms(dim).items(), key=lambda term: (term[1] < 0, not term[0]))
        for monomial, coefficient in terms:
            factors = [self._factor(factor) for factor in monomial]
            if "0" not in factors:
                factors = [str(abs(coefficient))] * (abs(coefficient) != 1 or not factors) + factors
                text += f" {'-+'[coefficient > 0]} {' * '.join(factors)}"
        return text.removeprefix(" +").strip() or "0"

    def _factor(self, factor: Factor) -> str:
        if factor in self._factors:
            return self._factors[factor]
        assert not isinstance(factor, Variable)
        a, b = (self._dim(side) for side in (factor.left, factor.right))
        most, is_unsigned = self._most(factor.left), dims.is_nonnegative(factor.left)
        if factor.function == "max":
            text = select(INDEX, f"{a} > {b}", f"int64({a})", f"int64({b})")
        elif is_unsigned and self._most_of(factor) == 0:
            return "0"
        elif isinstance(factor.right, int) and factor.right.bit_count() == 1:
            text = f"({a}) >> {factor.right.bit_length() - 1}"
        elif not is_unsigned:
            text = f"({a}) // ({b})"
        else:
            is_narrow = isinstance(factor.right, int) and most is not None and most < 1 << 32
            unsigned = "uint32" if is_narrow else "uint64"
            text = f"int64({unsigned}({a}) // {unsigned}({b}))"
        return self._factors.setdefault(factor, self._out.named(text))

    @contextmanager
    def _scope(self, head: str) -> Iterator[None]:
        with self._out.block(head):
            self._factors = self._factors.new_child()
            yield
            self._factors = self._factors.parents

    # Nodes

    def _nodes(self, nodes: Iterable[Node]) -> None:
        out, pending = self._out, deque(nodes)
        while pending:
            node = pending.popleft()
            attrs, operands = node.attrs, [self._names[v] for v in node.operands]
            if node.op in ACCESSES and self._starts_vector(node, pending):
                self._vector([node, *(pending.popleft() for _ in range(attrs["lanes"] - 1))])
            elif node.op is loops.for_:
                bounds = attrs.get("start", 0), attrs["extent"], attrs.get("step", 1)
                listed = ", ".join(map(self._dim, bounds if "step" in attrs else bounds[1:2]))
                index = out.fresh(dims.variable(attrs["index"]).name)
                with self._scope(f"for {index} in range({listed})"):
                    self._bind(attrs["index"], index, attrs["extent"])
                    self._nodes(inside(node))
            elif node.op is loops.when:
                with self._scope(f"if {self._dim(attrs['nonnegative'])} >= 0"):
                    self._nodes(inside(node))
            elif node.op is loops.let:
                self._bind(attrs["symbol"], operands[0], None)
            elif node.op is loops.leave:
                self._leave(attrs["nonnegative"])
            elif node.op is loops.sync:
                out.add("cuda.syncthreads()")
            elif node.op is loops.check:
                self._check(node, *operands)
            elif node.op in (loops.store, loops.accumulate):
                self._write(node, operands[1])
            else:
                self._names[node.result] = self._value(node, operands)

    def _value(self, node: Node, operands: list[str]) -> str:
        out, dtype = self._out, node.result.type.dtype
        if node.op is loops.alloc:
            return self._allocate(node)
        if node.op is loops.load:
            return self._load(node)
        if node.op is loops.combine_threads:
            return self._combine_threads(node.attrs["combine"], dtype, operands[0])
        if node.op is loops.if_:
            result, test = out.fresh(), f"if {self._dim(node.attrs['nonnegative'])} >= 0"
            for head, side in [(test, node.attrs["then"]), ("else", node.attrs["otherwise"])]:
                with self._scope(head):
                    self._nodes(side.nodes)
                    out.add(f"{result} = {self._names[side.outputs[0]]}")
            return result
        if node.op is loops.constant:
            return out.named(literal(node.attrs["value"], dtype))
        if node.op is loops.size:
            return out.named(f"int64({self._dim(node.attrs['value'])})")
        source = node.operands[-1].type.dtype
        if node.op.name == "reinterpret":
            return out.named(f"libdevice.{REINTERPRETING[dtype]}({operands[0]})")
        if node.op.name == "cast":
            return out.named(out.cast(operands[0], source, dtype))
        return out.named(out.apply(node.op.name, source, *operands))

    def _leave(self, nonnegative: Dim) -> None:
        """After a failed check the condition means nothing, and might hold for ever."""
        out, fence = self._out, ["cuda.syncthreads()"] * bool(self._checks)
        for line in [*fence, f"{(failed := out.fresh())} = status[0] != 0", *fence]:
            out.add(line)
        with out.block(f"if {failed} | ({self._dim(nonnegative)} < 0)"):
            out.add("break")

    def _check(self, node: Node, holds: str, *details: str) -> None:
        claim = f"cuda.atomic.cas(status, 0, 0, code + {self._checks.index(node)})"
        with self._out.block(f"if not {holds}"), self._out.block(f"if {claim} == 0"):
            for position, detail in enumerate(details, 1):
                self._out.add(f"status[{position}] = {detail}")

    def _combine_threads(self, combine: str, dtype: DType, value: str) -> str:
        """A butterfly of shuffles within each warp. Then all threads read the warps' results."""
        out, warp = self._out, self._machine.warp
        total, step = out.named(value), out.fresh("step")
        moved = dtype if dtype.kind == "f" else np.dtype(f"i{max(dtype.itemsize, 4)}")
        with out.block(f"for {step} in range({warp.bit_length() - 1})"):
            shuffled = f"shfl_xor_sync(0xFFFFFFFF, {type_name(moved)}({total}), int32(1 << {step}))"
            other = out.named(f"{type_name(dtype)}({shuffled})")
            out.add(f"{total} = {out.apply(combine, dtype, total, other)}")
        if (warps := self._threads // warp) > 1:
            if dtype not in self._exchanges:
                self._exchanges[dtype] = self._declare("shared", warps, moved)
            exchange = self._exchanges[dtype]
            out.add("cuda.syncthreads()")
            with out.block(f"if thread & {warp - 1} == 0"):
                out.add(f"{exchange}[thread >> {warp.bit_length() - 1}] = {moved.name}({total})")
            out.add("cuda.syncthreads()")
            out.add(f"{total} = {type_name(dtype)}({exchange}[0])")
            with out.block(f"for {step} in range(1, {warps})"):
                other = out.named(f"{type_name(dtype)}({exchange}[{step}])")
                out.add(f"{total} = {out.apply(combine, dtype, total, other)}")
        return total

    # Memory

    def _declare(self, space: str, size: int, dtype: DType) -> str:
        name = self._out.fresh(space)
        self._declarations.append(f"    {name} = cuda.{space}.array({max(size, 1)}, {dtype.name})")
        return name

    def _allocate(self, node: Node) -> str:
        type = node.result.type
        if node.result not in self._variables:
            space = "shared" if node.attrs["space"] == SHARED else "local"
            return self._declare(space, dims.estimate(type.size), _stored(type.dtype))
        for address, name in self._variables[node.result].items():
            if (node.result, address) not in self._stored_first:  # numba wants it defined anyway
                self._out.add(f"{name} = {literal(0, _stored(type.dtype))}")
        return ""

    def _starts_vector(self, node: Node, later: deque[Node]) -> bool:
        """Unless later passes have parted the lanes."""
        buffer, others = node.operands[0], node.attrs.get("lanes", 1) - 1
        if not 0 < others <= len(later) or buffer in self._atomic:
            return False
        return all(later[i].op is node.op and later[i].operands[0] is buffer for i in range(others))

    def _vector(self, lanes: list[Node]) -> None:
        buffer, out = lanes[0].operands[0], self._out
        place = f"{self._names[buffer]}, {self._dim(loops.address(lanes[0]))}"
        if lanes[0].op is loops.store:
            stored = _stored(buffer.type.dtype).name
            values = ", ".join(f"{stored}({self._names[x.operands[1]]})" for x in lanes)
            out.add(f"store_vector({place}, ({values}))")
            return
        vector = out.named(f"load_{len(lanes)}({place})")
        for number, node in enumerate(lanes):
            element = f"{vector}[{number}]{' != 0' * (buffer.type.dtype == BOOL)}"
            self._names[node.result] = out.named(element)

    def _is_guarded(self, node: Node) -> bool:
        return not self._computed.isdisjoint(dims.symbols(loops.address(node)))

    @contextmanager
    def _element(self, node: Node) -> Iterator[tuple[str, str]]:
        """An access's element and its address, within a guard if it needs one."""
        buffer, address = node.operands[0], loops.address(node)
        if buffer in self._variables:
            yield self._variables[buffer][address], ""
        elif self._is_guarded(node):
            at = self._out.named(self._dim(address))
            with self._out.block(f"if uint64({at}) < uint64({self._dim(buffer.type.size)})"):
                yield f"{self._names[buffer]}[{at}]", at
        else:
            at = self._dim(address)
            yield f"{self._names[buffer]}[{at}]", at

    def _load(self, node: Node) -> str:
        dtype, result = node.result.type.dtype, self._out.fresh()
        if self._is_guarded(node):
            self._out.add(f"{result} = {literal(0, dtype)}")
        with self._element(node) as (element, _):
            self._out.add(f"{result} = {element}{' != 0' * (dtype == BOOL)}")
        return result

    def _write(self, node: Node, value: str) -> None:
        out, dtype = self._out, node.operands[0].type.dtype
        with self._element(node) as (element, at):
            if self._is_atomic(node):
                function, buffer = ATOMICS[node.attrs["combine"]], self._names[node.operands[0]]
                out.add(f"cuda.atomic.{function}({buffer}, {at}, {value})")
                return
            if node.op is loops.accumulate:
                old = out.named(f"{element}{' != 0' * (dtype == BOOL)}")
                value = out.apply(node.attrs["combine"], dtype, old, value)
            out.add(f"{element} = {f'uint8({value})' if dtype == BOOL else value}")
