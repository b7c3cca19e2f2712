"""What the code being emitted knows: its symbols' values, its active lanes, and its memory."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nbtrace.backends.cpu import arithmetic
from nbtrace.backends.cpu.assembler import I32, I64, VOID, Function, Register, Type, alignment
from nbtrace.ir import dims
from nbtrace.ir.dims import Dim, Variable
from nbtrace.ir.types import BOOL, DType


class Buffer(NamedTuple):
    """One allocated inside a vector loop is `private`: each element has a slot for each lane."""

    pointer: Register
    dtype: DType
    private: bool = False
    is_written: bool = True


@dataclass(frozen=True)
class Frame:
    """
    Attributes:
        symbols: The vector loop's index has its value in lane 0.
        along: The index of the enclosing vector loop, if any.
        mask: The active lanes, unless all are. At least one always is.
        leading: Their number, if they are known to be the first ones.
        is_aligned: Whether the index is a multiple of the number of lanes.
        decided: Conditions whose truth is the same throughout this part of a loop.
        usual: Conditions of the enclosing scalar loops, with their truth away from the edges.
    """

    function: Function
    symbols: dict[Variable, Register]
    along: Variable | None = None
    lanes: int = 1
    mask: Register | None = None
    leading: int | None = None
    is_aligned: bool = True
    decided: Mapping[Dim, bool] = field(default_factory=dict)
    usual: Mapping[Dim, bool] = field(default_factory=dict)

    def but(self, **changes: Any) -> "Frame":
        return dataclasses.replace(self, **changes)

    def masked(self, mask: Register) -> "Frame":
        return self.but(mask=mask if self.mask is None else self.mask & mask, leading=None)

    def lane_numbers(self, step: int = 1) -> Register:
        return self.function.vector(I64.widened(self.lanes), [i * step for i in range(self.lanes)])

    # Dims

    def step(self, dim: Dim) -> Dim | None:
        """The difference between neighbouring lanes, if there is a constant one."""
        if self.along is None:
            return 0
        if any(self.symbols[variable].type.lanes > 1 for variable in dims.symbols(dim)):
            return None
        return dims.stride(dim, self.along)

    def scalar(self, dim: Dim) -> Register:
        """The value in lane 0 of a dim that has a `step`."""
        return self._compute(dim, self.symbols.__getitem__, 1)

    def vector(self, dim: Dim) -> Register:
        """The value in each lane."""
        step = self.step(dim)
        if isinstance(step, int):
            first = self.scalar(dim).splat(self.lanes)
            return first + self.lane_numbers(step) if step else first

        def lookup(variable: Variable) -> Register:
            value = self.symbols[variable].splat(self.lanes)
            return value + self.lane_numbers() if variable is self.along else value

        return self._compute(dim, lookup, self.lanes)

    def _compute(
        self,
        dim: Dim,
        lookup: Callable[[Variable], Register],
        lanes: int,
        known: dict[dims.Factor, Register] | None = None,
    ) -> Register:
        """Each factor is computed once. An offset in the arena has the same maxima many times."""
        factors = {} if known is None else known

        def factor_value(factor: dims.Factor) -> Register:
            if factor not in factors:
                factors[factor] = new_value(factor)
            return factors[factor]

        def new_value(factor: dims.Factor) -> Register:
            if isinstance(factor, Variable):
                return lookup(factor)
            left, right = (self._compute(side, lookup, lanes, factors) for side in factor[1:])
            if factor.function == "max":
                return left.intrinsic("smax", right)
            if not isinstance(factor.right, int):
                right = right.intrinsic("smax", 1)
            if dims.is_nonnegative(factor.left):
                return left.binary("udiv", right)
            return (left < 0).select(left - right + 1, left).binary("sdiv", right)

        total = None
        for monomial, coefficient in dims.terms(dim).items():
            parts = [factor_value(factor) for factor in monomial]
            if coefficient != 1 or not parts:
                parts.append(self.function.constant(I64.widened(lanes), coefficient))
            term = parts[0]
            for part in parts[1:]:
                term = term * part
            total = term if total is None else total + term
        return self.function.constant(I64.widened(lanes), 0) if total is None else total

    # Memory

    def load(self, buffer: Buffer, address: Dim) -> Register:
        """A scalar if every lane reads the same element, else a vector."""
        type = Type(arithmetic.memory_scalar(buffer.dtype), self.lanes)
        pointer, step = self.locate(buffer, address)
        if step == 0:
            value = pointer.load(type.widened(1))
        elif step == 1 and (self.mask is None or buffer.private):
            value = pointer.load(type)
        elif step == 1 and self._is_masked_natively(buffer, type):
            value = masked_load(pointer, type, self._all_or_mask())
        elif step == 1 and self.leading and self.leading > 1:
            value = _resized(pointer.load(type.widened(self.leading)), self.lanes)
        elif step == -1 and (self.mask is None or not self.leading):
            backwards, start = range(self.lanes)[::-1], pointer.offset(type.scalar, 1 - self.lanes)
            if self.mask is None:
                value = start.load(type)
            else:
                value = masked_load(start, type, self.mask.shuffle(backwards))
            value = value.shuffle(backwards)
        elif step == 2 and self.mask is None:
            # The second vector starts one early, so as to end at the last lane's element.
            low, high = (pointer.offset(type.scalar, at).load(type) for at in (0, self.lanes - 1))
            lanes = range(0, 2 * self.lanes, 2)
            value = low.shuffle([lane + (lane >= self.lanes) for lane in lanes], high)
        elif step is not None and (self.mask is None or self.leading):
            value = self.function.constant(type, 0)
            for lane in range(self.leading or self.lanes):
                element = pointer.offset(type.scalar, self.scalar(step * lane))
                value = value.insert(lane, element.load(type.widened(1)))
        elif self.mask is None:  # a gather instruction takes longer on most CPUs
            offsets, value = self._offsets(buffer, address), self.function.constant(type, 0)
            for lane in range(self.lanes):
                element = buffer.pointer.offset(type.scalar, offsets.lane(lane))
                value = value.insert(lane, element.load(type.widened(1)))
        else:
            pointers = self._pointers(pointer, step, type)
            name = f"llvm.masked.gather.{type.suffix}.{pointers.type.suffix}"
            zero = self.function.constant(type, 0)
            operands = pointers, _alignment(pointer, type), self._all_or_mask(), zero
            value = self.function.call(type, name, *operands)
        return from_memory(buffer, value)

    def store(self, buffer: Buffer, address: Dim, value: Register) -> None:
        value = for_memory(buffer, value).splat(self.lanes)
        type = value.type
        pointer, step = self.locate(buffer, address)
        if self.lanes == 1 or (step == 1 and (self.mask is None or buffer.private)):
            pointer.store(value)
        elif step == -1 and self.mask is None:
            reverse = value.shuffle(range(self.lanes)[::-1])
            pointer.offset(type.scalar, 1 - self.lanes).store(reverse)
        elif step == 1 and self.leading and self.leading > 1:
            pointer.store(_resized(value, self.leading))
        elif step is not None and (self.mask is None or self.leading):
            for lane in range(self.leading or self.lanes):
                pointer.offset(type.scalar, self.scalar(step * lane)).store(value.lane(lane))
        elif step == 1:
            masked_store(pointer, value, self._all_or_mask())
        else:
            pointers = self._pointers(pointer, step, type)
            name = f"llvm.masked.scatter.{type.suffix}.{pointers.type.suffix}"
            operands = value, pointers, _alignment(pointer, type), self._all_or_mask()
            self.function.call(VOID, name, *operands)

    def accumulate(self, buffer: Buffer, address: Dim, combine: str, value: Register) -> None:
        """Inactive lanes of `value` hold the identity, and the first lane is active."""
        frame = self
        if not buffer.private and self.step(address) is None:
            self._accumulate_by_lane(buffer, address, combine, value)
            return
        if not buffer.private and self.step(address) == 0:
            value = arithmetic.reduce_lanes(combine, buffer.dtype, value)
            frame = self.but(along=None, lanes=1, mask=None, leading=None)
        elif not buffer.private and self.step(address) == 1 and self.leading:
            self._accumulate_in_pieces(buffer, address, combine, value)
            return
        old = frame.load(buffer, address)
        frame.store(buffer, address, arithmetic.apply(combine, buffer.dtype, old, value))

    def _accumulate_in_pieces(
        self, buffer: Buffer, address: Dim, combine: str, value: Register
    ) -> None:
        """Each a power of two. LLVM would keep a running vector of 13 lanes as 13 scalars."""
        assert self.leading
        done = 0
        while done < self.leading:
            lanes = 1 << (self.leading - done).bit_length() - 1
            piece = value.shuffle(range(done, done + lanes)) if lanes > 1 else value.lane(done)
            whole = self.but(lanes=lanes, mask=None, leading=None)
            whole.accumulate(buffer, address + done, combine, piece)
            done += lanes

    def _accumulate_by_lane(
        self, buffer: Buffer, address: Dim, combine: str, value: Register
    ) -> None:
        """Computed addresses may be equal, so each lane must see what those before have added."""
        offsets, offset = self.vector(address), dims.symbol("offset")
        if self.mask is not None:
            offsets = self.mask.select(offsets, offsets.lane(0).splat(self.lanes))
        for lane in range(self.leading or self.lanes):
            single = Frame(self.function, {dims.variable(offset): offsets.lane(lane)})
            single.accumulate(buffer, offset, combine, value.lane(lane))

    def locate(self, buffer: Buffer, address: Dim) -> tuple[Register, Dim | None]:
        """Lane 0's pointer and the step to the next; or with no step, each lane's pointer."""
        scalar, step = arithmetic.memory_scalar(buffer.dtype), self.step(address)
        if step is None or (buffer.private and step != 0):
            return buffer.pointer.offset(scalar, self._offsets(buffer, address)), None
        if buffer.private:
            return buffer.pointer.offset(scalar, self.scalar(address * self.lanes)), 1
        return buffer.pointer.offset(scalar, self.scalar(address)), step

    def _offsets(self, buffer: Buffer, address: Dim) -> Register:
        if buffer.private:
            return self.vector(address * self.lanes) + self.lane_numbers()
        return self.vector(address)

    def _pointers(self, pointer: Register, step: Dim | None, type: Type) -> Register:
        if step is None:
            return pointer
        return pointer.offset(type.scalar, self.lane_numbers() * self.vector(step))

    def _is_masked_natively(self, buffer: Buffer, type: Type) -> bool:
        """AVX masks only wide elements, and a masked load must wait for recent stores to finish.

        Without a fixed mask there is no better way in any case.
        """
        return (type.bits >= 32 and not buffer.is_written) or not self.leading

    def _all_or_mask(self) -> Register:
        return self.function.constant(Type("i1", self.lanes), 1) if self.mask is None else self.mask


def for_memory(buffer: Buffer, value: Register) -> Register:
    return value.convert("zext", "i8") if buffer.dtype == BOOL else value


def from_memory(buffer: Buffer, value: Register) -> Register:
    return value.ne(0) if buffer.dtype == BOOL else value


def first_lanes(count: Register, lanes: int) -> Register:
    """The mask of so many leading lanes. The count must fit 32 bits, which compare quicker."""
    numbers = count.function.vector(I32.widened(lanes), range(lanes))
    return numbers < count.convert("trunc", "i32").splat(lanes)


def masked_load(pointer: Register, type: Type, mask: Register) -> Register:
    """Inactive lanes are zero, and their memory is not touched."""
    operands = pointer, _alignment(pointer, type), mask, pointer.function.constant(type, 0)
    return pointer.function.call(type, f"llvm.masked.load.{type.suffix}.p0", *operands)


def masked_store(pointer: Register, value: Register, mask: Register) -> None:
    operands = value, pointer, _alignment(pointer, value.type), mask
    pointer.function.call(VOID, f"llvm.masked.store.{value.type.suffix}.p0", *operands)


def prefetch(place: Register, level: int = 1, writes: bool = False) -> None:
    """Into the cache of that level. No address can make it fault."""
    flags = (place.function.constant(I32, n) for n in (writes, 4 - level, 1))
    place.function.call(VOID, "llvm.prefetch.p0", place, *flags)


def _alignment(pointer: Register, type: Type) -> Register:
    return pointer.function.constant(I32, alignment(type))


def _resized(vector: Register, lanes: int) -> Register:
    """The leading lanes of a vector, or the vector followed by zeros."""
    own = vector.type.lanes
    return vector.shuffle([min(lane, own) for lane in range(lanes)], vector.like(0))
