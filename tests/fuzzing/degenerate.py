"""The statements of degenerate programs: what models do with gaps, zeros, repeated rows and ties.

The marks are those of `statements`, and `T(f)`: a function that selects, so that a convention
holds where its choice changes. A formula that is smooth as a whole has no `T` on its kinks.
"""

import re

import numpy as np

from fuzzing import statements
from fuzzing.statements import block, is_float

# Over 16 steps, a loop is not unrolled.
STEPS = [4, 17, 18, 21]

_MAY_SELECT = re.compile(
    r"[<>%]|[=!]=|linalg|polyfit|abs|sign|m(ax|in)|clip|ptp|sort|partition|median|[nc]\w*tile|nan"
    r"|where|select|piecewise|interp|hypot|std|mod|remainder|heaviside|softplus|huber|angle|unwrap"
)


def _array(draw, *ranks):
    return draw.variable(lambda x: is_float(x) and x.size > 1 and x.ndim in (ranks or (1, 2, 3)))


def _data(draw, shape, values):
    return draw.new_input(shape[draw.chance(0.2) * (len(shape) > 1) :], "f8", values)


def _singular(draw):
    """An expression that has entries, or slopes, that are not finite."""
    a = _array(draw)
    if not np.isfinite(draw[a]).all() and draw.chance(0.7):
        return a
    gaps, times, logits = (_data(draw, draw[a].shape, x) for x in ("gaps", "times", "logits"))
    positive = draw.choice([f"(1 + {a} * {a})", f"J(np.exp({a} / 4))"])
    forms = [
        *[f"({a} - {gaps}) ** 2", f"{a} * {gaps}", f"J(np.tanh({a} + {gaps}))"] * 2,
        *[f"np.sqrt({positive} * {times})", f"J(np.log({positive} * {times}))", f"{a} / {times}"],
        *[f"J(({times} / {positive}) ** 0.7)", f"J({times} ** {positive})", f"1 / {a}"],
        *[f"{logits} / {positive}", f"{a} + {logits}", f"J(np.log({a}))", f"np.sqrt({a})"],
        f"np.sqrt(T(np.maximum)({a}, 0))",
    ]
    return f"({draw.choice(forms)})"


def _moved(draw, x):
    """The same entries after an op through which a mask must pass."""
    shape = draw.evaluate(x).shape
    axis = draw.below(len(shape))
    forms = [
        lambda: f"J(J({x}).sum({axis}, keepdims={len(shape) == 1}))",
        lambda: f"J(J({x}).cumsum({axis}))",
        lambda: f"J(J({x}) @ {draw.shaped((shape[-1], draw.size()), 'f8')})",
        lambda: f"np.concatenate([{x}, {draw.shaped(shape, 'f8')}], {axis})",
        lambda: f"({x} * {draw.shaped(shape, 'f8')})",
        lambda: draw.choice([f"{x}.T", f"{x}.reshape(-1)", f"{x}[::-1]", f"np.roll({x}, 1)"]),
        lambda: draw.choice([f"np.diff({x}, axis={axis})", f"np.stack([{x}, -{x}])"]),
    ]
    return draw.choice(forms)()


def singular(draw):
    return f"NEW = 1 * {_singular(draw)}"


def dropped(draw):
    """Bad entries are computed, and then left out."""
    x = _singular(draw)
    for _ in range(draw.choice([0, 0, 1, 1, 2])):
        x = _moved(draw, x)
    is_good = np.isfinite(draw.evaluate(x))
    axis = draw.choice([None, draw.below(is_good.ndim)])
    good, bad = (np.flatnonzero(mask).tolist() for mask in (is_good, ~is_good))
    if not good:
        raise ValueError("nothing is left")
    name = draw.choice("sum sum mean mean var std max min median prod cumsum".split())  # noqa: SIM905
    forms = [
        *[f"NEW = J(T(np.nan{name})(J({x}), axis={axis}))"] * 5,
        f"NEW = J(T(np.nanquantile)({x}, 0.3, axis={axis}))",
        f"out = {x}\nNEW = np.where(T(np.isfinite)(out), out, 0)",
        f"NEW = 1 * {x}\nNEW[~T(np.isfinite)(NEW)] = 0",
        f"NEW = {x}.flatten()\nNEW[{bad or 0}] = 0.5",
        f"NEW = {x}.reshape(-1)[{draw.choice([good, f'{max(bad, default=0) + 1}:'])}]",
        f"NEW = T(np.{draw.choice(['maximum', 'minimum', 'fmax', 'fmin'])})({x}, 0.25)",
        f"NEW = T(np.clip)({x}, -1.5, 1.5)",
        f"NEW = T(np.nan_to_num)({x}, posinf=2, neginf=-2)",
        f"NEW = J(scipy.special.{draw.choice(['softmax', 'logsumexp'])}(J({x}), axis={axis}))",
        f"NEW = J({draw.choice(['np.exp', 'scipy.special.expit', 'np.tanh'])}({x}))",
    ]
    return draw.choice(forms)


def observed(draw):
    """The mask comes from the data, and so is a plain array to an eager gradient."""
    a = _array(draw)
    y = draw.new_input(draw[a].shape, "f8", "gaps")
    error, is_gap = draw.choice([f"({a} - {y}) ** 2", f"{a} * {y}"]), f"np.isnan({y})"
    forms = [
        f"NEW = {error}\nNEW[{is_gap}] = {draw.choice(['0', f'{a}.flatten()[0]'])}",
        f"NEW = 1 * {a}\nnp.copyto(NEW, {error}, where=~{is_gap})",
        f"NEW = J(np.sum(J({error}), axis=0, where=~{is_gap}))",
        f"NEW = np.where({is_gap}.any(0), 0, J(J({error}).sum(0)))",
    ]
    return draw.choice(forms)


def skipping_loop(draw):
    w = _array(draw, 1, 2)
    values = draw.choice(["gaps", "gaps", "times", "logits"])
    y = draw.new_input((draw.choice(STEPS), *draw[w].shape[-1:] * draw.chance(0.3)), "f8", values)
    is_bad = {"gaps": "np.isnan({})", "times": "({} == 0)", "logits": "np.isinf({})"}[values]
    is_bad = is_bad.format(f"{y}[i]") + ".any()" * (draw[y].ndim > 1)
    terms = [f"({y}[i] - carry) ** 2 / 9", f"{w} * {y}[i]", f"J(np.sin(carry * {y}[i]))"]
    if values == "times":
        terms = [f"J(np.log({y}[i] * (1 + carry**2)))", f"np.sqrt({y}[i] * (1 + {w} ** 2))"]
    updates = ["total = total + row", "carry = 0.8 * carry + 0.2 * J(np.tanh(row))", "out[i] = row"]
    update = "\n".join(updates[i] for i in draw.permutation(3)[: 1 + draw.below(2)])
    steps = [
        block(f"if not {is_bad}:", update),
        block(f"if not {is_bad}:", update) + "\n" + block("else:", "carry = carry * 0.9"),
        block(f"if {is_bad}:", draw.choice(["continue", "break"])) + f"\n{update}",
        f"row = np.where({is_bad}, carry, row)\n{update}",
    ]
    loop = block(f"for i in range(len({y})):", f"row = {draw.choice(terms)}", draw.choice(steps))
    start = f"carry, total, out = {w} * 1, {w} * 0, np.repeat({w}[None] * 0, len({y}), 0)"
    return f"{start}\n{loop}\nNEW = carry + total + J(J(out).sum(0))"


def branch(draw):
    """What only the side that is not taken uses is bad."""
    x, a = _singular(draw), _array(draw)
    sides = block("if T(np.isfinite)(out).all():", f"NEW = {a} * J(J(out).sum())")
    return f"out = {x}\n{sides}\n" + block("else:", f"NEW = {a} * {a}")


def distances(draw):
    x = _array(draw, 1, 2)
    x = x if draw[x].ndim == 2 else f"{x}[:, None]"
    gap, eye = f"({x}[:, None] - {x})", f"np.eye(len({x}))"
    root = f"np.sqrt(J(({gap} ** 2).sum(-1)))"
    norm, operands = draw.choice(
        [("np.linalg.norm", f"{gap}, axis=-1"), ("scipy.spatial.distance.cdist", f"{x}, {x}")]
    )
    smooth = draw.choice([root, f"{norm}({operands})"])
    r = draw.choice([root, f"J(T({norm})({operands}))"])
    forms = [
        *[f"NEW = {r}", f"NEW = np.triu({r}, 1)", f"NEW = {r}[np.triu_indices(len({x}), 1)]"],
        *[f"NEW = J(np.exp(-{smooth} ** 2))", f"NEW = J(np.cos({smooth}))"],
        f"out = {r}\nnp.fill_diagonal(out, np.inf)\nNEW = 1 / out",
        f"NEW = np.where({eye} > 0, 0, 1 / {r})",
        f"out = {r}\nNEW = (1 + out) * J(np.exp(-out))",
        f"NEW = J(T(np.min)({r} + 50 * {eye}, axis=1))",
    ]
    return draw.choice(forms)


def smooth_with_kinks(draw):
    a = _array(draw)
    b, axis = draw.shaped(draw[a].shape, "f8"), draw.choice([None, -1, 0])
    tail = f"np.exp(-np.abs({a}))"
    forms = [
        *[f"np.abs({a}) ** 2", f"np.square(abs({a} - {b}))", f"np.hypot({a}, {b}) ** 2"],
        *[f"np.linalg.norm({a}, axis={axis}) ** 2", f"np.sqrt({a} * {a} + {b} * {b}) ** 2"],
        *[f"np.sign({a}) * np.{name}(np.abs({a}))" for name in ("log1p", "tanh")],
        f"np.where({a} >= 0, 1 / (1 + {tail}), {tail} / (1 + {tail}))",
        f"np.maximum({a}, 0) + np.log1p({tail})",
        *[f"1 / (1 + np.exp(-800 * {a}))", f"np.cbrt({a}) ** 3", f"np.cbrt({a} ** 3)"],
    ]
    return f"NEW = J({draw.choice(forms)})"


def kinks(draw):
    a = _array(draw)
    b, axis = draw.shaped(draw[a].shape, "f8"), draw.below(draw[a].ndim)
    forms = [
        *[f"T(np.{name})({a}, axis={axis})" for name in ("max", "min", "sort", "median")],
        *[f"J(T(np.{name})(J({a}), axis={axis}))" for name in ("std", "linalg.norm")],
        *[f"T(np.abs)({a})", f"T(np.maximum)({a}, {b})", f"J(T(np.hypot)({a}, {b}))"],
        *[f"np.where(T(np.greater)({a}, 0), {a}, {b})", f"T(np.clip)({a}, 0, 1)"],
    ]
    return f"NEW = {draw.choice(forms)}"


def smooth(draw):
    a = _array(draw)
    b, axis = draw.shaped(draw[a].shape, "f8"), draw.below(draw[a].ndim)
    forms = [
        *[f"{a} {operator} {b}" for operator in "+-*/"],
        *[f"J(J({a}).{name}({axis}))" for name in ("prod", "cumprod", "var")],
        *[f"{a} - J(J({a}).mean({axis}, keepdims=True))", f"J(np.logaddexp({a}, {b}))"],
        *[f"1 * {_moved(draw, a)}"] * 4,
    ]
    return f"NEW = {draw.choice(forms)}"


def matrix_function(draw):
    def fits(x):
        return is_float(x) and x.ndim == 2 and 1 < len(x) == len(x.T) < 7 and np.isfinite(x).all()

    a = draw.variable(fits, or_new=False)
    if not a or draw.chance(0.4):
        values = draw.choice(["identity", "identity", "repeated", "zeros"])
        a = draw.new_input((draw.choice([2, 3, 4, 6]),) * 2, "f8", values)
    eye = f"np.eye(len({a}))"
    matrix = f"F({draw.choice([f'({a} + {a}.T) / 2', f'{a} @ {a}.T + {eye}'])})"
    eigh, f = f"row, out = np.linalg.eigh({matrix})", draw.choice(["sqrt", "log", "exp", "tanh"])
    forms = [
        *[f"{eigh}\nNEW = K((out * np.{f}(row)) @ out.T)"] * 2,
        f"{eigh}\nNEW = K(out @ np.diag(np.{f}(row)) @ out.T)",
        f"{eigh}\nNEW = K(np.outer(out[:, -1], out[:, -1]))",
        f"NEW = K(np.{f}(np.linalg.eigvalsh({matrix})).sum())",
        f"NEW = K((np.linalg.svd(F({a}), compute_uv=False) ** 4).sum())",
        *[f"out, row, other = np.linalg.svd(F({a}))\nNEW = K(out @ other)"] * 2,
        *[f"NEW = K(np.linalg.det(F({x})))" for x in (a, f"{a} - {eye}")],
    ]
    return draw.choice(forms)


def from_the_table(draw):
    """Any function that does not select, at these points."""
    if _MAY_SELECT.search(text := statements.from_the_table(draw)):
        raise ValueError("its choices are not marked")
    return text


DEGENERATE = [
    *[dropped] * 6,
    *[skipping_loop, distances, smooth_with_kinks, matrix_function, smooth, from_the_table] * 2,
    *[singular, observed, branch, kinks],
]
