"""Write LLVM IR as text, with Python operators for arithmetic and `with` for control flow.

llvmlite's own builder makes an object per instruction and then prints it; writing the text at
once costs a fraction of that, and compile time is what a user waits for. No instruction carries
a fast-math flag. Mutable variables are stack slots, which LLVM turns into registers.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

_FLOAT_BITS = {"float": 32, "double": 64}
_FLOAT_PREDICATES = {"<": "olt", "<=": "ole", ">": "ogt", ">=": "oge", "==": "oeq", "!=": "une"}
_INT_PREDICATES = {"<": "slt", "<=": "sle", ">": "sgt", ">=": "sge", "==": "eq", "!=": "ne"}


class Type(NamedTuple):
    """A scalar type, or a vector of `lanes` of them."""

    scalar: str
    lanes: int = 1

    def __str__(self) -> str:
        return self.scalar if self.lanes == 1 else f"<{self.lanes} x {self.scalar}>"

    @property
    def is_float(self) -> bool:
        return self.scalar in _FLOAT_BITS

    @property
    def bits(self) -> int:
        return 64 if self.scalar == "ptr" else _FLOAT_BITS.get(self.scalar) or int(self.scalar[1:])

    @property
    def suffix(self) -> str:
        """This type as it is spelt in the name of an intrinsic."""
        name = "p0" if self.scalar == "ptr" else f"{'f' if self.is_float else 'i'}{self.bits}"
        return name if self.lanes == 1 else f"v{self.lanes}{name}"

    def of(self, scalar: str) -> Type:
        """The type with as many lanes of another scalar."""
        return Type(scalar, self.lanes)

    def widened(self, lanes: int) -> Type:
        return Type(self.scalar, lanes)


VOID, BOOL, I32, I64, POINTER = (Type(name) for name in ("void", "i1", "i32", "i64", "ptr"))


class Register:
    """An SSA value or a constant. Integer operators are signed; numbers take the value's type."""

    __slots__ = ("function", "text", "type")

    def __init__(self, function: Function, type: Type, text: str) -> None:
        self.function, self.type, self.text = function, type, text

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    def __bool__(self) -> bool:
        raise TypeError("a register has no value yet: use select() or Function.when()")

    def like(self, other: Operand) -> Register:
        return other if isinstance(other, Register) else self.function.constant(self.type, other)

    def binary(self, opcode: str, other: Operand) -> Register:
        return self.function.emit(self.type, f"{opcode} {self}, {self.like(other).text}")

    def _arithmetic(self, opcode: str, other: Operand) -> Register:
        return self.binary(f"f{opcode}" if self.type.is_float else opcode, other)

    def __add__(self, other: Operand) -> Register:
        return self._arithmetic("add", other)

    def __sub__(self, other: Operand) -> Register:
        return self._arithmetic("sub", other)

    def __mul__(self, other: Operand) -> Register:
        return self._arithmetic("mul", other)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: float) -> Register:
        return self.like(other) - self

    def __truediv__(self, other: Operand) -> Register:
        return self.binary("fdiv", other)

    def __rtruediv__(self, other: float) -> Register:
        return self.like(other) / self

    def __neg__(self) -> Register:
        return self.function.emit(self.type, f"fneg {self}") if self.type.is_float else 0 - self

    def __abs__(self) -> Register:
        return self.intrinsic("fabs")

    def __and__(self, other: Operand) -> Register:
        return self.binary("and", other)

    def __or__(self, other: Operand) -> Register:
        return self.binary("or", other)

    def __xor__(self, other: Operand) -> Register:
        return self.binary("xor", other)

    def __invert__(self) -> Register:
        return self ^ -1

    def __lshift__(self, other: Operand) -> Register:
        return self.binary("shl", other)

    def __rshift__(self, other: Operand) -> Register:
        return self.binary("ashr", other)

    def compare(self, relation: str, other: Operand, signed: bool = True) -> Register:
        """As in Python, only `!=` holds for a NaN."""
        if self.type.is_float:
            test = f"fcmp {_FLOAT_PREDICATES[relation]}"
        else:
            predicate = _INT_PREDICATES[relation]
            test = f"icmp {predicate if signed else predicate.replace('s', 'u')}"
        return self.function.emit(self.type.of("i1"), f"{test} {self}, {self.like(other).text}")

    def __lt__(self, other: Operand) -> Register:
        return self.compare("<", other)

    def __le__(self, other: Operand) -> Register:
        return self.compare("<=", other)

    def __gt__(self, other: Operand) -> Register:
        return self.compare(">", other)

    def __ge__(self, other: Operand) -> Register:
        return self.compare(">=", other)

    def eq(self, other: Operand) -> Register:
        return self.compare("==", other)

    def ne(self, other: Operand) -> Register:
        return self.compare("!=", other)

    def select(self, if_true: Operand, if_false: Operand) -> Register:
        """Choose lane by lane. At least one side must be a register, to give the type."""
        model = if_true if isinstance(if_true, Register) else if_false
        assert isinstance(model, Register)
        sides = f"{model.like(if_true)}, {model.like(if_false)}"
        return self.function.emit(model.type, f"select {self}, {sides}")

    def convert(self, opcode: str, scalar: str) -> Register:
        """Apply a cast instruction such as `sitofp`, `zext` or `bitcast` to each lane."""
        result = self.type.of(scalar)
        return self.function.emit(result, f"{opcode} {self} to {result}")

    def intrinsic(self, name: str, *others: Operand) -> Register:
        """Call an `llvm.*` function whose operands and result all have this type."""
        operands = [self, *map(self.like, others)]
        return self.function.call(self.type, f"llvm.{name}.{self.type.suffix}", *operands)

    def multiply_add(self, factor: Operand, term: Operand) -> Register:
        """`self * factor + term`, rounded once where the hardware can do so, else twice."""
        if self.function.module.has_fma:
            return self.intrinsic("fma", factor, term)
        return self * factor + term

    def splat(self, lanes: int) -> Register:
        """A scalar repeated in each lane; a vector as it is."""
        if self.type.lanes == lanes:
            return self
        vector = self.type.widened(lanes)
        if not self.text.startswith("%"):
            return Register(self.function, vector, f"splat ({self})")
        return self.function.poison(vector).insert(0, self).shuffle([0] * lanes)

    def lane(self, lane: int | Register) -> Register:
        if self.type.lanes == 1:
            return self
        position = self.function.integer(lane)
        return self.function.emit(self.type.widened(1), f"extractelement {self}, {position}")

    def insert(self, lane: int | Register, value: Register) -> Register:
        if self.type.lanes == 1:
            return value
        position = self.function.integer(lane)
        return self.function.emit(self.type, f"insertelement {self}, {value}, {position}")

    def shuffle(self, lanes: Sequence[int], other: Register | None = None) -> Register:
        """Pick two or more lanes, numbered through this vector and then `other`."""
        second = self.function.poison(self.type) if other is None else other
        picks = self.function.vector(Type("i32", len(lanes)), lanes)
        result = self.type.widened(len(lanes))
        return self.function.emit(result, f"shufflevector {self}, {second}, {picks}")

    def any(self) -> Register:
        """Whether any lane of a mask is set."""
        if self.type.lanes == 1:
            return self
        return self.function.call(BOOL, f"llvm.vector.reduce.or.{self.type.suffix}", self)

    def first(self) -> Register:
        """The number of a mask's first lane that is set."""
        if self.type.lanes == 1:
            return self.function.integer(0)
        bits = Type(f"i{self.type.lanes}")
        packed = self.function.emit(bits, f"bitcast {self} to {bits}")
        name, is_never_zero = f"llvm.cttz.{bits.suffix}", self.function.constant(BOOL, 1)
        return self.function.call(bits, name, packed, is_never_zero)

    def offset(self, scalar: str, count: int | Register) -> Register:
        """This pointer advanced by `count` scalars; a vector of counts gives many pointers."""
        count = self.function.integer(count)
        result = count.type.of("ptr")
        return self.function.emit(result, f"getelementptr {scalar}, {self}, {count}")

    def load(self, type: Type) -> Register:
        return self.function.emit(type, f"load {type}, {self}, align {alignment(type)}")

    def store(self, value: Register) -> None:
        self.function.do(f"store {value}, {self}, align {alignment(value.type)}")


Operand = Register | float


def alignment(type: Type) -> int:
    """NumPy aligns an array to its element, not to a vector."""
    return max(1, type.bits // 8)


class Variable:
    """A mutable local."""

    def __init__(self, initial: Register) -> None:
        self.type = initial.type
        self._slot = initial.function.allocate(initial.type)
        self.set(initial)

    def get(self) -> Register:
        return self._slot.function.emit(self.type, f"load {self.type}, {self._slot}")

    def set(self, value: Register) -> None:
        self._slot.function.do(f"store {value}, {self._slot}")


class Function:
    """A function under construction. Code is appended to its last block."""

    def __init__(
        self,
        module: Module,
        name: str,
        result: Type,
        parameters: Sequence[Type],
        *,
        exported: bool = False,
        attributes: str = "",
        noalias: bool = False,
    ) -> None:
        """`noalias` promises that nothing written through one pointer is reached by another."""
        self.module, self.name, self.result = module, name, result
        self.parameters = [Register(self, type, f"%a{i}") for i, type in enumerate(parameters)]
        listed = ", ".join(
            f"ptr noalias {p.text}" if noalias and p.type == POINTER else str(p)
            for p in self.parameters
        )
        self.exported, self.is_inlined = exported, "alwaysinline" in attributes
        self._signature = f"{result} @{name}({listed}) nounwind {attributes}"
        self._slots: list[str] = []
        self._lines: list[str] = []
        self._ends: list[str] = []  # of the loops that are being written
        self._count = 0
        self.callees: dict[str, None] = {}
        module.functions[name] = self

    def __str__(self) -> str:
        return self.definition("" if self.exported else "internal ")

    def definition(self, linkage: str) -> str:
        header = f"define {linkage}{self._signature} {{"
        return "\n".join([header, "entry:", *self._slots, *self._lines, "}"])

    def _fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def do(self, instruction: str) -> None:
        self._lines.append(f"  {instruction}")

    def emit(self, type: Type, instruction: str) -> Register:
        name = self._fresh("%v")
        self._lines.append(f"  {name} = {instruction}")
        return Register(self, type, name)

    def constant(self, type: Type, value: float) -> Register:
        """`value` in every lane, rounded or wrapped to the type."""
        return Register(self, type.widened(1), _literal(type, value)).splat(type.lanes)

    def vector(self, type: Type, values: Sequence[float]) -> Register:
        items = ", ".join(f"{type.scalar} {_literal(type, value)}" for value in values)
        return Register(self, type, f"<{items}>")

    def integer(self, value: int | Register) -> Register:
        return value if isinstance(value, Register) else self.constant(I64, value)

    def poison(self, type: Type) -> Register:
        return Register(self, type, "poison")

    def address_of(self, function: Function) -> Register:
        self.callees[function.name] = None
        return Register(self, POINTER, f"@{function.name}")

    def allocate(self, type: Type, count: int = 1) -> Register:
        """Stack memory that lasts as long as the call, wherever it is asked for."""
        name = self._fresh("%s")
        self._slots.append(f"  {name} = alloca {type}, i64 {count}")
        return Register(self, POINTER, name)

    def call(self, result: Type, callee: str | Register, *operands: Register) -> Register:
        """Call a function pointer, or a function by name, which is declared if it is not ours."""
        if isinstance(callee, str):
            self.callees[callee] = None
            if callee not in self.module.functions:
                types = ", ".join(str(operand.type) for operand in operands)
                self.module.declarations[callee] = f"declare {result} @{callee}({types}) nounwind"
            callee = Register(self, POINTER, f"@{callee}")
        instruction = f"call {result} {callee.text}({', '.join(map(str, operands))})"
        if result != VOID:
            return self.emit(result, instruction)
        self.do(instruction)
        return self.poison(VOID)

    def finish(self, value: Register | None = None) -> None:
        """Return. Inside `when`, this is an early exit."""
        self.do("ret void" if value is None else f"ret {value}")

    def _jump(self, label: str) -> None:
        if not (self._lines and self._lines[-1].startswith("  ret ")):
            self.do(f"br label %{label}")

    def _begin(self, label: str) -> None:
        self._lines.append(f"{label}:")

    @contextmanager
    def _block(self, label: str, then: str) -> Iterator[None]:
        self._begin(label)
        yield
        self._jump(then)

    @contextmanager
    def when(self, condition: Register) -> Iterator[None]:
        body, end = self._fresh("then"), self._fresh("end")
        self.do(f"br {condition}, label %{body}, label %{end}")
        with self._block(body, end):
            yield
        self._begin(end)

    def branches(self, condition: Register) -> Iterator[bool]:
        """An if and its else: iterate, and emit each side when it is yielded."""
        labels = {True: self._fresh("then"), False: self._fresh("else")}
        end = self._fresh("end")
        self.do(f"br {condition}, label %{labels[True]}, label %{labels[False]}")
        for side, label in labels.items():
            with self._block(label, end):
                yield side
        self._begin(end)

    @contextmanager
    def forever(self) -> Iterator[None]:
        """A loop that only a `finish` inside it leaves. Nothing may follow it."""
        body = self._fresh("again")
        self._jump(body)
        with self._block(body, body):
            yield

    @contextmanager
    def repeat_while(self, condition: Callable[[], Register]) -> Iterator[None]:
        test = self._fresh("test")
        self._jump(test)
        self._begin(test)
        body, end = self._fresh("loop"), self._fresh("end")
        self.do(f"br {condition()}, label %{body}, label %{end}")
        with self._block(body, test):
            yield
        self._begin(end)

    @contextmanager
    def loop(
        self, start: int | Register, stop: int | Register, step: int = 1
    ) -> Iterator[Register]:
        """`for index in range(start, stop, step)`, with a positive step."""
        first = self.integer(start)
        counter = Variable(first)
        body, end = self._fresh("loop"), self._fresh("end")
        self.do(f"br {first < stop}, label %{body}, label %{end}")
        self._begin(body)
        index = counter.get()
        self._ends.append(end)
        yield index
        self._ends.pop()
        following = index.binary("add nsw", step)
        counter.set(following)
        self.do(f"br {following < stop}, label %{body}, label %{end}")
        self._begin(end)

    def leave_unless(self, condition: Register) -> None:
        """Go on, or else end the innermost `loop`."""
        rest = self._fresh("rest")
        self.do(f"br {condition}, label %{rest}, label %{self._ends[-1]}")
        self._begin(rest)


class Module:
    """Functions that are compiled together."""

    def __init__(self, has_fma: bool, has_avx512: bool = False) -> None:
        self.has_fma, self.has_avx512 = has_fma, has_avx512
        self.functions: dict[str, Function] = {}
        self.declarations: dict[str, str] = {}
        self.imports: dict[str, int] = {}  # addresses that the process does not export by name
        self._by_text: dict[str, Function] = {}
        self._serials = itertools.count()

    def fresh_name(self, stem: str) -> str:
        return f"{stem}{next(self._serials)}"

    def shared(self, function: Function) -> Function:
        """The first function with the same text, so that identical ones are compiled once."""
        first = self._by_text.setdefault(
            str(function).replace(f"@{function.name}(", "(", 1), function
        )
        if first is not function:
            del self.functions[function.name]
        return first

    def helper(self, name: str, parameters: Sequence[Type], emit: Callable[..., None]) -> str:
        """Define a function without a result, once. `emit` gets it and its parameters."""
        if name not in self.functions:
            function = Function(self, name, VOID, parameters, attributes="noinline")
            emit(function, *function.parameters)
            function.finish()
        return name

    def __str__(self) -> str:
        return "\n\n".join([*map(str, self.functions.values()), *self.declarations.values()])

    def parts(self, most_instructions: int) -> list[str]:
        """Texts that can be compiled one by one and then linked. Each has what it inlines."""
        groups: list[dict[str, Function]] = []
        room = 0
        for function in (f for f in self.functions.values() if not f.is_inlined):
            callees = (self.functions.get(name) for name in function.callees)
            own = [function, *(callee for callee in callees if callee and callee.is_inlined)]
            if room <= 0:
                groups.append({})
                room = most_instructions
            groups[-1] |= {f.name: f for f in own}
            room -= sum(len(f._lines) for f in own)
        return [str(self)] if len(groups) == 1 else [*map(self._part, groups)]

    def _part(self, own: dict[str, Function]) -> str:
        needed = dict.fromkeys(name for f in own.values() for name in f.callees if name not in own)
        declared = (
            self.declarations.get(name) or f"declare {self.functions[name]._signature}"
            for name in needed
        )
        defined = (f.definition("internal " if f.is_inlined else "") for f in own.values())
        return "\n\n".join([*defined, *declared])


def _literal(type: Type, value: float) -> str:
    if not type.is_float:
        half = 1 << (type.bits - 1)
        return str((int(value) + half) % (2 * half) - half)
    if type.scalar == "float":  # LLVM spells a float as the double that equals it
        with np.errstate(over="ignore"):
            value = float(np.float32(value))
    return "0x" + struct.pack(">d", value).hex().upper()
