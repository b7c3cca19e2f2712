"""What the way in which a staged float was made says of its sign, unless it is NaN."""

from nbtrace.ir import Value, literal

# So far back is looked.
DEPTH = 8

_NEVER_NEGATIVE = ("absolute", "cosh", "exp", "exp2", "hypot", "sqrt", "square")
_KEEP_SIGNS = ("broadcast", "reshape", "slice", "transpose")


def is_positive(x: Value, depth: int = DEPTH) -> bool:
    """A product or an exponential is never known to be: it may underflow."""
    if (number := literal(x)) is not None:
        return bool(number > 0)
    if x.node is None or not depth:
        return False
    name, operands = x.node.op.name, x.node.operands
    if name == "add":
        is_one = any(is_positive(operand, depth - 1) for operand in operands)
        return is_one and is_nonnegative(x, depth)
    return name in (*_KEEP_SIGNS, "sqrt") and is_positive(operands[0], depth - 1)


def is_nonnegative(x: Value, depth: int = DEPTH) -> bool:
    if (number := literal(x)) is not None:
        return bool(number >= 0)
    if x.node is None or not depth:
        return False
    name, operands = x.node.op.name, x.node.operands
    if name in _NEVER_NEGATIVE or (name == "multiply" and operands[0] is operands[1]):
        return True
    keeps = name in (*_KEEP_SIGNS, "add", "sum", "multiply", "divide")
    return keeps and all(is_nonnegative(operand, depth - 1) for operand in operands)
