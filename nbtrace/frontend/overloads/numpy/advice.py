"""What to write in place of a function that has no traced version."""

import difflib
from collections.abc import Iterable

_KNOWN = {
    "np.apply_along_axis": "Use nt.vmap.",
    "np.apply_over_axes": "Give the function a tuple of axes.",
    "np.piecewise": "Use np.select or np.where.",
    "np.geomspace": "Use np.logspace.",
    "scipy.special.gamma": "Use scipy.special.gammaln.",
    "scipy.special.loggamma": "Use scipy.special.gammaln.",
}


def advice_for(name: str, supported: Iterable[str]) -> str:
    if name in _KNOWN:
        return _KNOWN[name]
    general = "Give it an overload with nt.register, compute it outside, or wrap it in nt.Function."
    names = {known.rpartition(".")[2]: known for known in supported}
    nearest = difflib.get_close_matches(name.rpartition(".")[2], names, 1, 0.75)
    return f"The nearest that is traced is {names[nearest[0]]}. {general}" if nearest else general
