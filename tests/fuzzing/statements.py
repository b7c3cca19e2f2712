"""The statements of generated programs. Each takes a `Draw`, and gives text that may set `NEW`.

`J(...)` marks where NumPy leaves rounding, the order of a sum or the sign of a zero open. `K(...)`
marks a result whose error is relative to its largest element, `F(...)` an operand that is converted
to floats, and `S(...)` one whose `sum` or `mean` is taken.
"""

import re

import numpy as np
from function_samples import FIXED, SAMPLES, VARIED

from fuzzing.inputs import OTHER_DTYPES

TRACED_SAMPLES = {}
for _sample in SAMPLES:
    TRACED_SAMPLES.setdefault(_sample.name, []).append(_sample)

_INEXACT = re.compile(
    r"special|linalg|exp\b|exp[2m]|log(?!ical)|sin(?!g)|cos|tan|cbrt|pow|hypot|deg|rad|angle|sum|prod"
    r"|mean|var|std|max\b|min\b|maximum|minimum|clip|sort\b|partition|median|tile\(.*\d\.|quantile"
    r"|percentile|average|cov|corr|trace|reduce|accumulate|\.at\b|mat(mul|vec)|vec|dot|inner|cross"
    r"|conv|poly|interp|gradient|trapez|space|unwrap|vander|bincount|histo|pad|ptp|round|fft"
)
_MULTIPLIES = re.compile("multiply|divide|reciprocal|square|sqrt|abs|sign|outer|kron|einsum")
_CONTENTS = {"p": "unit", "s": "definite", "sbig": "definite", "knots": "increasing"}


def from_the_table(draw):
    """A sample of any traced function, at other sizes and on this program's variables."""
    sample = draw.choice(TRACED_SAMPLES[draw.choice(list(TRACED_SAMPLES))])
    sizes, names = {}, {}
    for name, example in sample.operands.items():
        is_free = name in VARIED and name not in _CONTENTS
        if is_free and not sizes and (given := draw.variable(_of_rank(example.ndim), False)):
            sizes = dict(zip(example.shape, draw[given].shape, strict=True))
        shape = tuple(sizes.setdefault(n, draw.choice([n, draw.size()])) for n in example.shape)
        if is_free:
            names[name] = draw.shaped(shape)
        else:
            dtype = FIXED[name].dtype.str if name in FIXED else draw.float_dtype()
            names[name] = draw.new_input(shape, dtype, _CONTENTS.get(name, name))
    text = repr(sample)
    factorised = re.findall(r"(?:svd|pinv|lstsq|polyfit)\((\w+)", text)
    if any(np.isinf(draw[names[name]]).any() for name in factorised if name in names):
        raise ValueError("NumPy may never return")
    is_complex = any(draw[name].dtype.kind == "c" for name in names.values())
    if "logn" in text and any(draw[name].itemsize < 8 for name in names.values()):
        raise ValueError("it may round to single precision inside, where no noise can be put")
    mark = "J({})" if _INEXACT.search(text) or (is_complex and _MULTIPLIES.search(text)) else "{}"
    operands = r"""(?<![\w."'])(\w+)(?![\w"=])"""
    own = "F({})" if re.search("linalg|polyfit|fft", text) else mark
    text = re.sub(operands, lambda m: own.format(names[m[1]]) if m[1] in names else m[1], text)
    has_integers = any(not is_float(draw[name]) for name in names.values())
    if mark != "{}" and (has_integers or own != mark):
        mark = "K({})"
    return f"NEW = {mark.format(text)}"


def _of_rank(*ranks):
    return lambda x: x.ndim in ranks


def _has_axes(x):
    return x.ndim > 0


def is_float(x):
    return x.dtype.kind in "fc"


def _broadcasting(draw, shape):
    """A variable or a number that broadcasts to this shape."""
    if draw.chance(0.2):
        return draw.choice(["2", "0", "1", "-1", "3", "0.5", "1.0", "0.0", "-2.5", "True"])
    if draw.chance(0.5):
        shape = [1 if draw.chance(0.35) else n for n in shape[draw.below(len(shape) + 1) :]]
    return draw.shaped(tuple(shape))


def arithmetic(draw):
    a = draw.variable()
    b, c = (_broadcasting(draw, draw[a].shape) for _ in range(2))
    a, b = draw.choice([(a, b), (b, a)])
    forms = [
        *[f"{a} {operator} {b}" for operator in "+ - * / + - * // % < >= == & ^".split()],  # noqa: SIM905
        *[f"{a} * {b} + {c}", f"np.where({a} > {c}, {a}, {b})", f"J(np.maximum({a}, {b}))"],
        *[f"J(np.{name}({a}))" for name in ("tanh", "exp", "sin")],
        *[f"np.sqrt(abs({a}) + 1)", f"J({a} ** {draw.choice([2, 3, 5, 0.5, -1.0])})", f"-{a}"],
    ]
    return f"NEW = {draw.choice(forms)}"


def outer(draw):
    a, b = draw.variable(), draw.variable(_of_rank(1))
    return f"NEW = {a}[..., None] {draw.choice('+-*')} {b}"


def cast(draw):
    """C leaves a float that is out of an integer's range open."""
    a, dtype = draw.variable(), draw.choice([draw.float_dtype()] * 5 + OTHER_DTYPES)
    if is_float(draw[a]) and dtype in OTHER_DTYPES:
        a = f"np.where(abs({a}) < 100, abs({a}), 0)"
    return f"NEW = {a}.astype({dtype!r})"


def _key(draw, shape, arrays=0.0):
    parts = []
    for n in shape[: 1 + draw.below(len(shape))]:
        if draw.chance(arrays):
            index = draw.new_input(draw.choice([(draw.size(),), (n,), ()]), "i8", n)
            parts.append(draw.choice([index, index, index, f"np.arange({n})", "[0, -1, 0]"]))
        elif draw.chance(0.2):
            parts.append(str(draw.below(2 * n) - n))
        else:
            ends = ["", "", "", "1", "-1", "2", "-2", str(n // 2)]
            step = draw.choice(["", "", "", "", ":2", ":-1", ":-2", ":3"])
            parts.append(f"{draw.choice(ends)}:{draw.choice(ends)}{step}")
        parts += ["None"] * draw.chance(0.07)
    return ", ".join(parts)


def view(draw):
    a = draw.variable(_has_axes)
    shape, axis = draw[a].shape, draw.below(draw[a].ndim)
    order = draw.permutation(len(shape))
    window = min(shape[axis], draw.choice([2, 3, 5]))
    forms = [
        *[f"{a}[{_key(draw, shape)}]"] * 3,
        *[f"{a}.T", f"{a}.transpose({order})", f"{a}.reshape(-1)", f"{a}.reshape(-1, {shape[0]})"],
        f"np.lib.stride_tricks.sliding_window_view({a}, {window}, {axis})",
        f"np.roll({a}, {draw.choice([1, -1, 2])}, {axis}) - {a}",
        f"{a}[1:] * {a}[:-1]",
        f"{a}[..., 2:] - 2 * {a}[..., 1:-1] + {a}[..., :-2]",
        f"np.concatenate([{a}, {draw.shaped(shape)}], {axis})",
        f"np.pad({a}, {draw.choice([1, 2])})",
    ]
    return f"NEW = {draw.choice(forms)}"


def wave(draw):
    """What programs in complex numbers are made of."""
    a = draw.variable(lambda x: is_float(x) and x.ndim, dtype="float")
    b, axis = draw.shaped(draw[a].shape), draw.below(draw[a].ndim)
    transform = draw.choice(["fft", "ifft", "irfft", "hfft"])
    forms = [
        *[f"NEW = K(np.fft.{transform}(F({a}), {draw.choice([None, draw.size()])}, {axis}))"] * 2,
        f"NEW = K(np.fft.irfft(K(np.fft.rfft(F({a}.real), axis={axis})) * 0.5j, axis={axis}))",
        f"NEW = {b} * J(np.exp(1j * {a}.real))",
        f"NEW = J(abs({a}) ** 2)",
        f"NEW = {a}.{draw.choice(['real', 'imag', 'conj()'])}",
        f"{a}.{draw.choice(['real', 'imag'])} {draw.choice(['=', '*='])} {b}.real",
    ]
    return draw.choice(forms)


def gather(draw):
    a = draw.variable(_has_axes)
    return f"NEW = {a}[{_key(draw, draw[a].shape, arrays=0.6)}]"


def reduction(draw):
    a = draw.variable(_has_axes)
    axes = tuple(draw.permutation(draw[a].ndim)[: 1 + draw.below(draw[a].ndim)])
    name = draw.choice("sum sum sum mean max min var any cumsum argmax".split())  # noqa: SIM905
    if name in ("cumsum", "argmax"):
        return f"NEW = J(J({a}).{name}({axes[0]}))"
    terms = f"F({a})" if name in ("mean", "var") else f"J({a})"
    terms = f"S({terms})" if name in ("sum", "mean") else terms
    if draw.chance(0.4):
        return f"NEW = {a} {draw.choice('-*')} J({terms}.{name}({axes}, keepdims=True))"
    return f"NEW = J({terms}.{name}({axes}))"


def product(draw):
    a = draw.variable(_of_rank(1, 2, 3))
    *batch, depth = draw[a].shape
    width = draw.size()
    b = draw.choice(
        [
            lambda: draw.shaped((depth, width)),
            lambda: draw.shaped((width, depth)) + ".T",
            lambda: draw.shaped((*batch[:-1], depth, width)),
            lambda: draw.shaped((depth,)),
            lambda: a + ".mT",
        ]
    )()
    dtypes = draw[a].dtype, draw.evaluate(b).dtype
    mark = "F" if np.result_type(*dtypes) not in dtypes and np.result_type(*dtypes) == "f8" else "J"
    return f"NEW = J({mark}({a}) @ {mark}({b}))"


def write(draw):
    a = draw.variable(_has_axes)
    if draw.chance(0.15):
        return f"{a}[{a} > {draw.choice([0, 1])}] {draw.choice(['=', '+=', '*='])} 2"
    key = _key(draw, draw[a].shape, arrays=draw.choice([0, 0, 0.5]))
    place = draw.evaluate(f"{a}[{key}]")
    value = _broadcasting(draw, place.shape)
    if draw.chance(0.25):
        value = f"{a}[{key}][::-1]"
    if not is_float(place) and np.result_type(draw.evaluate(value)).kind in "fc":
        value = f"({value} > 0)"
    if draw.chance(0.2):
        return f"np.add.at({a}, np.s_[{key}], J({value}))\n{a}[...] = J({a})"
    return f"{a}[{key}] {draw.choice(['=', '=', '+=', '-=', '*='])} {value}"


def _expression(draw, terms, depth=2):
    """It grows no faster than its terms, so that a loop over it stays finite."""
    if not depth or draw.chance(0.2):
        return draw.choice(terms)
    a, b = (_expression(draw, terms, depth - 1) for _ in range(2))
    forms = [
        *[f"({a} + {b}) / 2", f"({a} - {b}) * 0.4", f"J(np.sin({a})) * {b}", f"J(np.tanh({a}))"],
        *[f"np.where({a} > 0.1, {a}, {b})", f"J(np.maximum({a}, {b}))", f"{a} / (1 + abs({b}))"],
    ]
    return draw.choice(forms)


def block(header, *lines):
    return "\n    ".join([header, *"\n".join(filter(None, lines)).splitlines()])


def _scalar(name):
    return f"J(np.sum(J({name})))"


def _rows(draw):
    """A float array with no more rows than a Python loop gets through quickly."""
    return draw.variable(lambda x: is_float(x) and x.ndim and 2 < len(x) < 260, dtype="float")


def for_loop(draw):
    x = _rows(draw)
    y = draw.shaped(draw[x].shape, draw[x].dtype)
    loop = draw.choice(["1, n", "1, n", "2, n - 1", "n - 1, 0, -1", "1, n, 2"])
    reads = [f"{x}[i]", f"{y}[i - 1]", f"{x}[0]", "out[i - 1]", "out[i]", "carry", "other"]
    reads += [f"J(J({y}[:i]).mean(0))", "out[i // 2]", f"{x}[n - 1 - i]", "total / n"]
    terms = [draw.choice(reads) for _ in range(3)] + [f"{x}[i]"]

    def step(nests=True):
        value = _expression(draw, terms)
        simple = [
            *[f"out[i] = {value}", f"carry = {value}", f"total = J(total + {value})"] * 2,
            *[f"out[i - 1] += {value}", f"out[:i] += ({value}) / n", f"out[0] = {value}"],
            f"carry, other = {value}, carry",
        ]
        if not nests or draw.chance(0.65):
            return draw.choice(simple)
        test = f"if {_scalar(draw.choice(terms))} > {draw.choice([0.05, 0.3, 1.7])}:"
        inner = draw.choice(["min(i, 9)", "i % 11", "8"] + ["i"] * (len(draw[x]) < 40))
        term = _expression(draw, [*terms, f"{y}[j % n]", "out[j % n]"], 1)
        return draw.choice(
            [
                block(test, step(False)),
                block(test, step(False)) + "\n" + block("else:", step(False)),
                block(test, draw.choice(["break", "continue"])),
                block(f"for j in range({inner}):", f"carry = J(carry * 0.5 + {term})"),
            ]
        )

    steps = [step() for _ in range(1 + draw.below(3))]
    start = f"n, out = len({x}), {draw.choice([f'np.zeros_like({x})', f'{y}.copy()'])}"
    carries = f"carry, other, total = {x}[0] * 1, {y}[1] * 1, {x}[1] * 0"
    result = "NEW = " + draw.choice(["out + carry * total - other", "out", "carry + total"])
    return "\n".join([start, carries, block(f"for i in range({loop}):", *steps), result])


def nest(draw):
    """Loops over the elements of a matrix, of which the outer one may have independent steps."""
    x = draw.variable(
        lambda x: x.dtype.kind == "f" and x.ndim == 2 and min(x.shape) > 6 and x.size < 999, False
    )
    x = x or draw.new_input((draw.choice([8, 19]), draw.choice([7, 18])), draw.float_dtype())
    y = draw.shaped(draw[x].shape, draw[x].dtype)
    reads = [f"{x}[i, j]", f"{y}[i, j - 1]", f"{y}[0, j]", f"{x}.T[j, i]", f"{y}[i, 0]"]
    reads += [draw.choice([*reads, "carry", "out[i, j - 1]", "out[i - 1, j]", "out[i, 0]"])] * 2

    def step():
        value, other = (_expression(draw, reads, 1) for _ in range(2))
        test, extreme = draw.choice(["<", "<=", ">", ">="]), draw.choice(["max", "min"])
        return draw.choice(
            [
                *[f"out[i, j] = {value}", f"carry = {value}", f"total = J(total + {value})"],
                f"out[i, 0] = J(out[i, 0] {draw.choice('+-')} J({value}) * J({other}))",
                f"out.T[j, i] += {value}",
                *[f"row = {extreme}(row, {value})", f"row = J(np.{extreme}imum({value}, row))"],
                block(f"if {value} {test} row:", f"row = {value}", f"other = {other} * j"),
                block(f"if {other} {test} 0.2:", f"total = J(total - {value})"),
                block(f"if i {test} j:", f"out[i, j] = {value}"),
            ]
        )

    inner = block(f"for j in range(1, {x}.shape[1]):", *(step() for _ in range(1 + draw.below(2))))
    start = f"carry = row = other = {x}[i, 0]"
    outer = block(f"for i in range(1, len({x})):", start, inner, "states[i] = carry + row - other")
    before = f"out, total, states = {y}.copy(), {x}[0, 0], np.zeros_like({x}[:, 0])"
    return f"{before}\n{outer}\nNEW = out + total * states[:, None]"


def stencil(draw):
    """Writes to parts of arrays that they also read. The arrays may swap their names."""
    x = _rows(draw)
    parts, target = (
        ["[1:-1]", "[2:]", "[:-2]", "[1:-1]", "[-2:0:-1]", "[0]"],
        draw.choice(["out", "other"]),
    )
    reads = [draw.choice(["out", "other", x]) + draw.choice(parts) for _ in range(3)]
    steps = [
        f"{part} = J({draw.choice(['', part])} - {_expression(draw, reads)} / 3)"
        for part in (target + draw.choice(parts[:5]) for _ in range(1 + draw.below(2)))
    ]
    steps += ["out, other = other, out"] * draw.chance(0.6)
    loop = block(f"for i in range({draw.choice([1, 18, 37])}):", *steps)
    return f"out, other = {draw.choice([x, f'{x}.copy()'])}, {x} * 0.5\n{loop}\nNEW = out - other"


def recurrence(draw):
    """A network's loop, which gathers its states in a list."""
    x = _rows(draw)
    width = draw[x].shape[-1]
    w = draw.shaped((width, width), draw[x].dtype)
    step = f"carry = J(np.tanh(J(J(carry) @ J({w})) / {width} + row))"
    loop = block(f"for row in {x}:", step, "states.append(carry * row)")
    return f"carry, states = {x}[0] * 0, []\n{loop}\nNEW = np.array(states)"


def while_loop(draw):
    x = draw.variable(is_float, dtype="float")
    value = _expression(draw, ["carry", "carry", x, draw.shaped(draw[x].shape, draw[x].dtype)])
    test = f"while {_scalar('abs(carry)')} > 0.3 and n < {draw.choice([3, 12])}:"
    loop = block(test, f"carry = ({value}) * 0.7", "n += 1")
    return f"carry, n = {x} * 1, 0\n{loop}\nNEW = carry * n"


def branch(draw):
    x = draw.variable(is_float, dtype="float")
    terms = [x, draw.shaped(draw[x].shape, draw[x].dtype)]
    sides = [f"NEW = 2 * ({_expression(draw, terms)})" for _ in range(2)]
    test = f"if {_scalar(draw.variable())} > 0.1:"
    change = write(draw) if draw.chance(0.4) else ""
    draw.rehearse(change)  # both sides are traced, so a fault in the one not taken would raise
    return block(test, change, sides[0]) + "\n" + block("else:", sides[1])


def scan(draw):
    x = _rows(draw)
    carry, y = (_expression(draw, ["carry", "row", f"{x}[0]"]) for _ in range(2))
    step = f"lambda carry, row: (1 * ({carry}), {y})"
    return f"NEW = nt.scan({step}, {x}[1] * 1, {x}, reverse={draw.chance(0.3)})"


def _mask(draw, x, rank):
    """Over the first axes of a variable."""
    other = draw.shaped(draw[x].shape[:rank])
    return f"{other} {draw.choice(['>', '<', '!='])} {draw.choice([0, 0.35, -0.55, 9e9])}"


def selection(draw):
    """Masks, some of which cancel. A size that one finds may go on to later statements."""
    x = draw.variable(lambda x: is_float(x) and x.ndim, dtype="float")
    y, mask = (
        draw.shaped(draw[x].shape, draw[x].dtype),
        _mask(draw, x, 1 + draw.below(draw[x].ndim)),
    )
    value = _expression(draw, [f"{x}[other]", f"{y}[other]", f"{x}[{mask}]"])
    forms = [
        *[f"NEW = {value}"] * 2,
        f"NEW = {x}.copy()\nNEW[other] {draw.choice(['=', '+=', '*='])} {value}",
        f"NEW = J(J({value}).sum(0))",
        f"NEW = J(J({value}).max(initial=-9))",
        f"NEW = {x}[np.nonzero(other)]",
        f"NEW = {x}[..., {draw.shaped(draw[x].shape[-1:])} > 0]",
        f"NEW = J(np.cumsum(J({value}), 0))[::-1]",
    ]
    return f"other = {mask}\n{draw.choice(forms)}"


def traced_bounds(draw):
    x = draw.variable(_has_axes)
    a, b = (draw.new_input((), "i8", len(draw[x])) for _ in range(2))
    step = draw.choice(["", "", ":2", ":-1"])
    forms = [
        f"NEW = {x}[{a}:{b}{step}] * 2",
        f"NEW = {x}.copy()\nNEW[{a}:{b}{step}] += {x}[{a}:{b}{step}]",
        f"NEW = np.ones(abs({a})) * {x}.flat[0]",
        f"NEW = {x}[np.arange(abs({a}) // 2)]",
    ]
    return draw.choice(forms)


def growth(draw):
    """A loop in which values decide how many items a list gets, or how many rows a carry keeps."""
    x = _rows(draw)
    value, limit = _expression(draw, ["carry", "row"]), draw.choice([0.05, 0.3, 1.7])
    if draw.chance(0.5):
        append = block(f"if {_scalar('row')} > {limit}:", "states.append(carry * 1)")
        leave = block(f"if {_scalar('carry')} > 1.7:", "break") if draw.chance(0.4) else ""
        loop = block(f"for row in {x}:", f"carry = {value}", append, leave)
        return f"carry = {x}[0] * 1\nstates = [carry * 2]\n{loop}\nNEW = np.array(states)"
    first = f"carry.reshape(-1, {draw[x][0].size})[:, 0]"
    change = draw.choice(
        [
            f"carry = carry[{first} < {limit} * 3]",
            "carry = np.concatenate([carry[1:], row[None], row[None]])",
        ]
    )
    loop = block(
        f"for row in {x}:", f"carry = J(carry + {_expression(draw, ['carry', 'row'])} / 9)", change
    )
    return f"carry = {x} * 1\n{loop}\nNEW = carry"


STATEMENTS = [
    *[selection] * 3,
    *[traced_bounds, growth],
    *[from_the_table] * 8,
    *[arithmetic] * 6,
    *[view, reduction] * 4,
    *[wave] * 3,
    *[write, nest, stencil] * 3,
    *[product, for_loop] * 2,
    *[outer, cast, gather, recurrence, while_loop, branch, scan],
]
