"""Translate a kernel's PTX, as the driver gets it, to C for the host.

That is after NVIDIA's optimiser, and with libdevice's maths. Barriers, shuffles and accesses become
calls into `threads.c`. An approximate instruction, such as `ex2.approx`, is computed exactly. One
that is not known here raises.
"""

import itertools
import platform
import re
from typing import NamedTuple

_TOKEN = re.compile(
    r"""\s*(?:
        (?P<kind>(?:\.\w+\ )*\.(?:entry|func))\s+(?P<result>\([^)]*\))?\s*(?P<name>[\w$]+)
            \s*\((?P<parameters>[^)]*)\)\s*(?P<end>[;{])
      | (?P<brace>[{}]) | (?P<label>[\w$]+): | (?P<statement>[^;]+);
    )""",
    re.VERBOSE,
)
_IGNORED = r"//.*|^\s*\.(version|target|address_size|maxntid|minnctapersm|pragma|common)\b.*"
_DECLARATION = re.compile(
    r"(?:\.visible )?\.(?P<space>shared|global|const|local|param)(?: \.align \d+)?"
    r" \.[a-z](?P<bits>\d+) (?P<name>[\w$]+)(?:\[(?P<count>\d+)\])?(?: = (?P<value>.+))?"
)

# `fesetround`'s numbers for rounding down, up and towards zero.
_MODES = (0x400, 0x800, 0xC00) if platform.machine() == "x86_64" else (2 << 22, 1 << 22, 3 << 22)
_ROUNDING = dict(zip(("rm", "rp", "rz"), _MODES, strict=True))
_TO_WHOLE = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}

_RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_RELATIONS |= {"lo": "<", "ls": "<=", "hi": ">", "hs": ">="}

# {0}, {1} and {2} are the operands; {f} is the suffix of C's function for the type.
_ON_FLOATS = {
    **{"add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "div": "{0} / {1}"},
    **{"neg": "-{0}", "rcp": "1 / {0}", "rsqrt": "1 / __builtin_sqrt({0})"},
    **{own: f"__builtin_{name}{{f}}({{0}})" for own, name in [("ex2", "exp2"), ("lg2", "log2")]},
    "abs": "__builtin_fabs{f}({0})",
    "sqrt": "__builtin_sqrt{f}({0})",
    "min": "__builtin_fmin{f}({0}, {1})",
    "max": "__builtin_fmax{f}({0}, {1})",
    "fma": "__builtin_fma{f}({0}, {1}, {2})",
    "copysign": "__builtin_copysign{f}({1}, {0})",
}

# {wide} is the type of 128 bits that has the same sign, and {bits} the width.
_ON_INTEGERS = {
    **{"and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}", "not": "~{0}", "neg": "-{0}"},
    "abs": "{0} < 0 ? -{0} : {0}",
    "min": "{0} < {1} ? {0} : {1}",
    "max": "{0} > {1} ? {0} : {1}",
    "div": "{1} ? ({wide}){0} / {1} : -1",
    "rem": "{1} ? ({wide}){0} % {1} : -1",
    "shl": "(u32){1} < {bits} ? (u64){0} << (u32){1} : 0",
    "shr": "({wide}){0} >> ((u32){1} < {bits} ? (u32){1} : {bits})",
    "clz": "{0} ? __builtin_clzl({0}) - (64 - {bits}) : {bits}",
    "bfe": "({wide})((u128)(({wide}){0} >> (u8){1}) << (128 - (u8){2})) >> (128 - (u8){2})",
    "bfi": "{1} & ~(ones((u8){3}) << (u8){2}) | ({0} & ones((u8){3})) << (u8){2}",
    "prmt": "permuted((u64){1} << 32 | {0}, {2})",
}

_ATOMICS = {
    "add": "{old} + {0}",
    "min": "{old} < {0} ? {old} : {0}",
    "max": "{old} > {0} ? {old} : {0}",
    "cas": "{old} == {0} ? {1} : {old}",
}


class Translation(NamedTuple):
    """Its function `entry` takes the address of the kernel's arguments, which are so many words."""

    text: str
    words: int
    shared_bytes: int


class _Instruction(NamedTuple):
    name: str
    modifiers: list[str]
    operands: list[str]

    @property
    def type(self):
        return self.modifiers[-1]

    def has(self, modifier):
        return modifier in self.modifiers


def _listed(text):
    """The parts between commas, of which one in brackets is whole."""
    return [x.strip() for x in re.findall(r"\{[^}]*\}|\([^)]*\)|\[[^\]]*\]|[^,\s][^,]*", text)]


def _parts(operand):
    return _listed(operand[1:-1]) if operand[0] in "{(" else [operand]


def _in_c(type):
    return type.replace("b", "u")


def translate(ptx):
    translator = _Translator()
    text = re.sub(_IGNORED, "", ptx, flags=re.MULTILINE)
    lines = [translator.token(found) for found in _TOKEN.finditer(text)]
    return Translation("\n".join(['#include "ptx.h"', *lines]), translator.words, translator.top)


class _Translator:
    """A method that is named as an instruction gives its C."""

    def __init__(self):
        self.words, self.top, self._addresses = 0, 0, {}
        self._places = itertools.count(1)

    def token(self, found):
        if found["kind"]:
            return self._function(found)
        if not found["statement"]:
            return found["brace"] or f"{found['label']}:;"
        text = " ".join(found["statement"].split())
        if text.startswith(".reg"):
            return self._registers(text)
        if text.startswith("."):
            return self._declaration(_DECLARATION.fullmatch(text))
        guard, opcode, operands = re.fullmatch(r"(?:@(\S+) )?(\S+) ?(.*)", text).groups()
        name, *modifiers = opcode.split(".")
        code = getattr(self, name, self._arithmetic)(
            _Instruction(name, modifiers, _listed(operands))
        )
        if mode := next(filter(None, map(_ROUNDING.get, modifiers)), 0):
            code = f"fesetround({mode}); {code} fesetround(0);"
        return f"if ({self._read(guard, 'pred') if guard else 1}) {{ {code} }}"

    # Declarations

    def _function(self, found):
        declared = f"{(found['result'] or '()')[1:-1]},{found['parameters']}".split(",")
        names = [re.search(r"([\w$]+)(\[\d+\])?\s*$", x)[1] for x in declared if x.strip()]
        self._addresses |= {name: f"(u64){name}" for name in names}
        if "entry" in found["kind"]:
            self.words = len(names)
            parameters = "".join(f"u64 *{name} = words + {i};" for i, name in enumerate(names))
            return f"void entry(u64 *words) {{ int carry; {parameters}"
        head = f"static void {found['name']}({', '.join(f'void *{x}' for x in names)})"
        return head + (";" if found["end"] == ";" else "{ int carry;")

    def _registers(self, text):
        names = []
        for name in _listed(re.sub(r"^\.reg ?\.\w+ ?", "", text)):
            stem, _, count = name.rstrip(">").partition("<")
            names += [f"{stem}{i}" for i in range(int(count))] if count else [name]
        return f"reg {', '.join(map(self._register, names))};"

    def _declaration(self, found):
        name, count, bits = found["name"], int(found["count"] or 1), int(found["bits"])
        if found["space"] == "shared":
            self._addresses[name] = str(self.top)
            self.top += -(-count * bits // 128) * 16
            return ""
        self._addresses[name] = f"(u64){name}"
        kept, value = ("static", found["value"]) if found["value"] else ("", None)
        array = f"{kept} u{bits} {name}[{count}] __attribute__((aligned(16)))"
        return f"{array} = {value};" if value else f"{array};"

    # Operands

    def _register(self, operand):
        special = {"%tid.x": "emulated_thread()", "%ctaid.x": "emulated_block()"} | self._addresses
        if re.fullmatch(r"%(tid|ctaid)\.[yz]", operand):
            return "(reg){0}"
        if re.match("0[fd]", operand):
            return f"(reg){{0x{operand[2:]}UL}}"
        if operand in special or re.match(r"-?\d", operand):
            return f"(reg){{{special.get(operand) or operand.rstrip('U') + 'UL'}}}"
        return operand.replace("%", "R_")

    def _read(self, operand, type, flushes=False):
        if type == "pred":
            return f"{'!' if operand[0] == '!' else '!!'}{self._register(operand.lstrip('!'))}.pred"
        value = f"{self._register(operand)}.{_in_c(type)}"
        return f"flushed({value})" if flushes and type == "f32" else value

    def _write(self, operand, type, value, flushes=False):
        """An integer fills its whole register, as a narrow load does."""
        register = self._register(operand)
        if type[0] == "f":
            return f"{register}.{type} = {'flushed' * (flushes and type == 'f32')}({value});"
        return f"{register}.u64 = {'!!' if type == 'pred' else f'({_in_c(type)})'}({value});"

    def _sources(self, own):
        return [self._read(x, own.type, own.has("ftz")) for x in own.operands[1:]]

    def _result(self, own, value, type=None):
        value = f"saturated({value})" if own.has("sat") else value
        return self._write(own.operands[0], type or own.type, value, own.has("ftz"))

    # Control

    def ret(self, own):
        return "return;"

    def trap(self, own):
        return 'emulated_fault("the kernel has trapped");'

    def bra(self, own):
        return f"goto {own.operands[0]};"

    def call(self, own):
        name = next(x for x in own.operands if x[0] != "(")
        arguments = [part for x in own.operands if x != name for part in _parts(x)]
        return f"{name}({', '.join(arguments)});"

    def bar(self, own):
        return f"emulated_barrier({next(self._places)});"

    barrier = bar

    def shfl(self, own):
        result, _, is_valid = own.operands[0].partition("|")
        value, lanes, clamp, members = (self._read(x, "u32") for x in own.operands[1:])
        assert own.has("bfly")
        return (
            f'if ({clamp} != 31 || ~{members}) emulated_fault("a shuffle leaves out lanes");'
            + self._write(result, "u32", f"emulated_shuffle({next(self._places)},{value},{lanes})")
            + (self._write(is_valid, "pred", 1) if is_valid else "")
        )

    # Memory

    def _pointer(self, own, operand, access, count=1):
        """Declares `at`. A generic address may be of any memory, and is watched too."""
        base, _, offset = operand[1:-1].partition("+")
        address = f"{self._read(base.strip(), 'u64')} + {offset or 0}"
        if own.has("shared"):
            address = f"(u64)shared_memory + (u32)({address})"
        if {"param", "local", "const"} & {*own.modifiers}:
            access = "PRIVATE"
        return f"{_in_c(own.type)} *at = accessed({address}, sizeof *at, {count}, {access});"

    def ld(self, own):
        results = _parts(own.operands[0])
        loads = (self._write(x, own.type, f"at[{i}]") for i, x in enumerate(results))
        return self._pointer(own, own.operands[1], "READ", len(results)) + "".join(loads)

    def st(self, own):
        values = _parts(own.operands[1])
        stores = (f"at[{i}] = {self._read(x, own.type)};" for i, x in enumerate(values))
        return self._pointer(own, own.operands[0], "WRITE", len(values)) + "".join(stores)

    def atom(self, own):
        """In float32 it drops subnormal numbers."""
        result, place, *values = own.operands
        (template,) = filter(None, map(_ATOMICS.get, own.modifiers))
        flush = "flushed" * (own.type == "f32")
        new = template.format(*(self._read(x, own.type, True) for x in values), old=f"{flush}(old)")
        code = self._pointer(own, place, "ATOMIC") + f"typeof(*at) old = *at; *at = {flush}({new});"
        return code + (self._write(result, own.type, "old") if result != "_" else "")

    def red(self, own):
        return self.atom(own._replace(operands=["_", *own.operands]))

    def cvta(self, own):
        shift = f"{'-' if own.has('to') else '+'} (u64)shared_memory" * own.has("shared")
        return self._result(own, f"{self._sources(own)[0]} {shift}")

    # Moves and conversions

    def mov(self, own):
        """A list in braces stands for the parts of one register."""
        results, sources = map(_parts, own.operands)
        if len(results) == len(sources):
            return f"{self._register(results[0])} = {self._register(sources[0])};"
        bits = int(own.type[1:]) // max(len(results), len(sources))
        if len(sources) > 1:
            parts = (
                f"(u64){self._read(x, f'u{bits}')} << {bits * i}" for i, x in enumerate(sources)
            )
            return self._result(own, " | ".join(parts))
        pairs = ((x, f"whole >> {bits * i}") for i, x in enumerate(results) if x != "_")
        writes = "".join(self._write(x, f"u{bits}", value) for x, value in pairs)
        return f"u64 whole = {self._read(sources[0], own.type)}; {writes}"

    def selp(self, own):
        result, first, second, test = map(self._register, own.operands)
        return f"{result} = {test}.pred ? {first} : {second};"

    def cvt(self, own):
        """To an integer it saturates."""
        target, (value,) = own.modifiers[-2], self._sources(own)
        for function in filter(None, map(_TO_WHOLE.get, own.modifiers)):
            value = f"__builtin_{function}({value})"
        if own.type[0] != "f" or target[0] == "f":
            return self._result(own, value, target)
        bits = int(target[1:])
        least = -(1 << bits - 1) if target[0] == "s" else 0
        most = least + (1 << bits) - 1
        for_nan = 1 << bits - 1 if "64" in own.type + target else 0
        clamped = f"x <= {least}.0 ? {least % 2**64}UL : x >= {most}.0 ? {most}UL : ({target})x"
        return f"f64 x = {value};" + self._result(own, f"x != x ? {for_nan}UL : {clamped}", target)

    # Arithmetic

    def setp(self, own):
        """A relation that ends in `u` also holds for NaN."""
        relation, (a, b) = own.modifiers[0], self._sources(own)
        has_nan = f"({a} != {a} || {b} != {b})" if own.type[0] == "f" else "0"
        if relation in ("nan", "num"):
            return self._result(own, f"{'!' * (relation == 'num')}{has_nan}", "pred")
        holds = f"{a} {_RELATIONS[relation[:2]]} {b}"
        return self._result(own, f"{has_nan} ? {int(len(relation) == 3)} : {holds}", "pred")

    def testp(self, own):
        test = {"finite": "isfinite", "infinite": "isinf", "notanumber": "isnan"}[own.modifiers[0]]
        return self._result(own, f"__builtin_{test}({self._sources(own)[0]})", "pred")

    def shf(self, own):
        low, high, count = self._sources(own)
        count = f"({count} & 31)" if own.has("wrap") else f"({count} < 32 ? {count} : 32)"
        shift = f"<< {count} >> 32" if own.has("l") else f">> {count}"
        return self._result(own, f"((u64){high} << 32 | {low}) {shift}")

    def _arithmetic(self, own):
        sources = self._sources(own)
        if own.type == "pred":
            template = "!{0}" if own.name == "not" else _ON_INTEGERS[own.name]
            return self._result(own, template.format(*sources))
        if own.type[0] == "f":
            value = _ON_FLOATS[own.name].format(*sources, f="f" * (own.type == "f32"))
            if own.type == "f64" and own.has("approx") and own.has("ftz"):  # it has 20 bits
                return self._result(own, value) + f"{self._register(own.operands[0])}.u32 = 0;"
            return self._result(own, value)
        bits, wide = int(own.type[1:]), _in_c(own.type)[0] + "128"
        if own.name in _ON_INTEGERS:
            return self._result(own, _ON_INTEGERS[own.name].format(*sources, bits=bits, wide=wide))
        return self._sum(own, sources, bits, wide)

    def _sum(self, own, terms, bits, wide):
        """`add`, `sub`, `mul` and `mad`. With `c` they take the carry, and with `cc` give it."""
        name, type = own.name.removesuffix("c"), own.type
        if name in ("mul", "mad"):
            product = f"(({wide}){terms[0]} * {terms[1]}{f' >> {bits}' * own.has('hi')})"
            if own.has("wide"):
                type, bits = f"{type[0]}{2 * bits}", 2 * bits
            terms = [product, *(self._read(x, type) for x in own.operands[3:])]
        terms = [f"(u128)(u{bits}){x}" for x in terms + ["carry"] * (name != own.name)]
        total = {"add": " + ", "sub": " - ", "mul": "", "mad": " + "}[name].join(terms)
        carrying = f"carry = total >> {bits} & 1;" * own.has("cc")
        return f"u128 total = {total}; {carrying}" + self._result(own, "total", type)
