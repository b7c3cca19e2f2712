"""The distributions of one variable in `scipy.stats`, called directly or frozen.

SciPy's public methods select the valid entries, and pass those to a private method for the standard
form. These select with `where` instead, which fuses. The standard form is that of `families.py` or
`standard_forms.py`, or else SciPy's own method, converted.
"""

import functools
import inspect
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from nbtrace.core.errors import located
from nbtrace.frontend.calls import hooks
from nbtrace.frontend.calls.effects import at_run_time
from nbtrace.frontend.calls.results import Handle
from nbtrace.frontend.calls.sites import Manner
from nbtrace.frontend.overloads.numpy.composite import forbid
from nbtrace.frontend.overloads.scipy.families import FAMILIES, logarithms
from nbtrace.frontend.overloads.scipy.routines import routine, scipy
from nbtrace.frontend.overloads.scipy.standard_forms import STANDARD_FORMS, from_raw_moments
from nbtrace.frontend.tracers.deferred import deferred
from nbtrace.frontend.tracers.registry import Overload, finder, register_name
from nbtrace.frontend.tracers.values import as_array


def doubles(x: Any) -> Any:
    return as_array(as_array(x).astype(float))


def _quietly(method: Callable[..., Any]) -> Callable[..., Any]:
    """Entries that do not count are computed too, and are nothing to warn about."""
    return np.errstate(all="ignore")(method)


class Frozen:
    """A distribution with its parameters, some of which may be traced.

    As in SciPy, parameters that are out of range give NaN.
    """

    def __init__(self, dist: Any, /, *args: Any, **kwds: Any) -> None:
        self.dist, self.args, self.kwds = dist, args, kwds
        self._is_discrete = isinstance(dist, scipy("stats.rv_discrete"))
        own: Any = getattr(sys.modules["scipy.stats"], dist.name or "", None)
        is_scipys = type(dist) is type(own) and (dist.a, dist.b) == (own.a, own.b)
        self._family = FAMILIES.get(dist.name) if is_scipys else None
        self._forms = STANDARD_FORMS.get(dist.name, {}) if is_scipys else {}
        names = (dist.shapes or "").replace(",", " ").split()
        kind, defaults = inspect.Parameter.POSITIONAL_OR_KEYWORD, {"loc": 0, "scale": 1}
        options = [*defaults.items()][: 2 - self._is_discrete]
        parameters = [inspect.Parameter(name, kind) for name in names]
        parameters += [inspect.Parameter(name, kind, default=x) for name, x in options]
        self._given = defaults | inspect.Signature(parameters).bind(*args, **kwds).arguments
        self._loc, self._scale, *self._shapes = (
            doubles(self._given[x]) for x in (*defaults, *names)
        )
        self._names = names

    def __getattr__(self, name: str) -> Any:
        """What has no method here is SciPy's own."""
        if name.startswith("_"):
            raise AttributeError(name)
        frozen = hooks.without_overload(self.dist)(*self.args, **self.kwds)
        return hooks.attribute(frozen, name)

    # The standard form

    def _standard(self, name: str, *first: Any, **options: Any) -> Any:
        arrays = [as_array(x.copy()) for x in np.broadcast_arrays(*first, *self._shapes)]
        if name in self._forms:
            return self._forms[name](*arrays)
        return hooks.callee(getattr(self.dist, name))(*arrays, **options)

    def _has_its_own(self, name: str) -> bool:
        general = scipy("stats.rv_discrete" if self._is_discrete else "stats.rv_continuous")
        return name in self._forms or getattr(type(self.dist), name) is not getattr(general, name)

    def _ends(self) -> tuple[Any, Any]:
        return (
            self._family.support(*self._shapes) if self._family else self._standard("_get_support")
        )

    def _is_valid(self) -> Any:
        accepts = (
            self._family.accepts(*self._shapes) if self._family else self._standard("_argcheck")
        )
        return np.logical_and(accepts, self._scale > 0) & ~np.isnan(self._loc)

    def _finished(self, result: Any, x: Any = 0.0) -> Any:
        """A product, so that the gradient is NaN too."""
        return (result * np.where(self._is_valid() & ~np.isnan(x), 1, np.nan))[()]

    # Densities and tails

    @_quietly
    def _density(self, x: Any, is_log: bool, name: str) -> Any:
        if (name == "pmf") != self._is_discrete:
            raise AttributeError(located(f"{self.dist.name} has no {name}"))
        x, (low, high) = (doubles(x) - self._loc) / self._scale, self._ends()
        is_zero = (x < low) | (x > high) | (self._is_discrete & (x != np.floor(x)))
        if family := self._family:
            inside, is_zero = self._of_family(family, x, is_zero, is_log)
        else:
            is_zero |= ~np.asarray(self._is_discrete) & ~self._standard("_support_mask", x)
            inside = self._standard(f"_{'log' * is_log}{name}", x)
            inside = inside - np.log(self._scale) if is_log else inside / self._scale
        return self._finished(np.where(is_zero, -np.inf if is_log else 0, inside), x)

    def _of_family(self, family: Any, x: Any, is_zero: Any, is_log: bool) -> tuple[Any, Any]:
        (low, high), powers = self._ends(), family.powers(x, *self._shapes)
        rest = family.log_density(x, *self._shapes) - np.log(self._scale)
        inside = sum((power.logarithm for power in powers), rest)
        # A density that is 0 at an end of the support stays so as its parameters move. At a finite
        # end that is left to the powers, unless it is a logarithm, which has no slope there.
        is_end = np.isinf(x) if family.is_discrete or not is_log else (x == low) | (x == high)
        is_zero = is_zero | (is_end & (inside == -np.inf))
        if is_log:
            return inside, is_zero
        # A power has a slope where its base is 0, as Poisson's `mu ** 1` does. A logarithm has not.
        inside = np.exp(sum((np.where(p.base == 0, 0, p.logarithm) for p in powers), rest))
        for base, exponent, _ in powers:
            inside = np.where(base == 0, inside * base**exponent, inside)
        return inside, is_zero

    @_quietly
    def _tail(self, x: Any, is_upper: bool, is_log: bool) -> Any:
        x, (low, high) = (doubles(x) - self._loc) / self._scale, self._ends()
        x = as_array(np.floor(x) if self._is_discrete else x)
        is_below = x < low if self._is_discrete else x <= low
        ends = (-np.inf, 0.0) if is_log else (0.0, 1.0)
        inside = np.where(x >= high, ends[not is_upper], self._standard_tail(x, is_upper, is_log))
        return self._finished(np.where(is_below, ends[is_upper], inside), x)

    def _standard_tail(self, x: Any, is_upper: bool, is_log: bool) -> Any:
        family, name = self._family, f"_{'log' * is_log}{'sf' if is_upper else 'cdf'}"
        if family and is_log and family.log_tails:
            return family.log_tails(x, *self._shapes)[is_upper]
        if family:
            tails = family.tails(x, *self._shapes)
            return (logarithms(*tails) if is_log else tails)[is_upper]
        if is_log and not self._has_its_own(name):
            return logarithms(*(self._standard_tail(x, side, False) for side in (False, True)))[
                is_upper
            ]
        if is_upper and not self._has_its_own(name):
            return 1 - self._standard("_cdf", x)
        return self._standard(name, x)

    pdf = functools.partialmethod(_density, is_log=False, name="pdf")
    logpdf = functools.partialmethod(_density, is_log=True, name="pdf")
    pmf = functools.partialmethod(_density, is_log=False, name="pmf")
    logpmf = functools.partialmethod(_density, is_log=True, name="pmf")
    cdf = functools.partialmethod(_tail, is_upper=False, is_log=False)
    logcdf = functools.partialmethod(_tail, is_upper=False, is_log=True)
    sf = functools.partialmethod(_tail, is_upper=True, is_log=False)
    logsf = functools.partialmethod(_tail, is_upper=True, is_log=True)

    # Quantiles

    @_quietly
    def _quantile(self, q: Any, name: str) -> Any:
        q = doubles(q)
        if self._is_discrete:  # a step function, which is flat wherever it has a slope
            arrays = [*map(as_array, np.broadcast_arrays(q, *self._shapes))]
            own = getattr(self.dist, name)
            return (routine(name, own, arrays, arrays[:1], is_elementwise=True)[0] + self._loc)[()]
        is_inside, ends = (q > 0) & (q < 1), self._ends()[:: 1 if name == "ppf" else -1]
        edge = np.where(q == 0, ends[0], np.where(q == 1, ends[1], np.nan))
        inside = self._standard(f"_{name}", np.where(is_inside, q, 0.5))
        return self._finished(np.where(is_inside, inside, edge) * self._scale + self._loc)

    ppf = functools.partialmethod(_quantile, name="ppf")
    isf = functools.partialmethod(_quantile, name="isf")

    def median(self) -> Any:
        return self.ppf(0.5)

    def interval(self, confidence: Any) -> tuple[Any, Any]:
        confidence = doubles(confidence)
        message = "alpha must be between 0 and 1 inclusive"
        forbid((confidence > 1) | (confidence < 0), ValueError, message)
        return self.ppf((1 - confidence) / 2), self.ppf((1 + confidence) / 2)

    # Moments

    def _moments(self, wanted: str) -> dict[str, Any]:
        """The mean, the variance, the skewness and the excess kurtosis, by their first letters."""
        options = {"moments": wanted} if self.dist._stats_has_moments else {}
        found = dict(zip("mvsk", self._standard("_stats", **options), strict=True))
        if missing := [i for i, key in enumerate(found) if key in wanted and found[key] is None]:
            raw = [self._raw_moment(k) if k <= missing[-1] + 1 else np.nan for k in range(1, 5)]
            found |= {"mvsk"[i]: from_raw_moments(*raw)[i] for i in missing}
        return found

    def _raw_moment(self, order: int) -> Any:
        return hooks.callee(self.dist._munp)(order, *self._shapes)

    @_quietly
    def stats(self, moments: str = "mv") -> Any:
        found, zero = self._moments(moments), 0 * self._loc * self._scale
        moved = {
            "m": lambda x: x * self._scale + self._loc,
            "v": lambda x: x * self._scale**2 + zero,
        }
        own = (moved.get(key, lambda x: x + zero)(found[key]) for key in "mvsk" if key in moments)
        results = tuple(map(self._finished, own))
        return results[0] if len(results) == 1 else results

    def mean(self) -> Any:
        return self.stats("m")

    def var(self) -> Any:
        return self.stats("v")

    def std(self) -> Any:
        return np.sqrt(self.var())

    @_quietly
    def moment(self, order: Any) -> Any:
        if order != int(order) or order < 0:
            raise ValueError(located("Moment must be an integer that is not negative."))
        m, v, s, k = self._moments("mvsk"[: max(int(order), 1)]).values()
        low = [
            lambda: 1.0,
            lambda: m,
            lambda: v + m * m,
            lambda: s * v**1.5 + m * (3 * v + m * m),
            lambda: (k + 3) * v * v + m * (4 * s * v**1.5 + m * (6 * v + m * m)),
        ]
        raw = (low[j]() if j < len(low) else self._raw_moment(j) for j in range(int(order) + 1))
        terms = (
            math.comb(int(order), j) * x * self._scale**j * self._loc ** (int(order) - j)
            for j, x in enumerate(raw)
        )
        return self._finished(sum(terms))

    @_quietly
    def entropy(self) -> Any:
        return self._finished(self._standard("_entropy") + np.log(self._scale) + 0 * self._loc)

    # Draws

    def rvs(self, size: Any = None, random_state: Any = None) -> Any:
        """A draw of the standard form, moved and stretched. So gradients reach those two."""
        forbid(~(self._scale >= 0), ValueError, "Domain error in arguments.")
        if size is None:
            size = np.broadcast_arrays(self._loc, self._scale, *self._shapes)[0].shape
        shapes = [self._given[name] for name in self._names]
        options = {"size": size, "random_state": random_state}
        draw = at_run_time(hooks, self.dist.rvs, shapes, options, Manner(only_looks=True))
        if self._is_discrete:
            return draw + self._given["loc"]
        return (draw * self._scale + self._loc)[()]


# The methods above, with the name of the argument that comes before the parameters.
_FIRST: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("pdf", "logpdf", "pmf", "logpmf", "cdf", "logcdf", "sf", "logsf"), ("x", "k")),
    **dict.fromkeys(("median", "stats", "mean", "var", "std", "entropy", "rvs"), ()),
    **{"ppf": ("q",), "isf": ("q",), "interval": ("confidence",), "moment": ("order",)},
}
_OPTIONS = ("moments", "size", "random_state")


def _is_general(dist: Any, name: str) -> bool:
    """Whether it is a distribution that leaves this public method to its base class."""
    stats = sys.modules.get("scipy.stats")
    if not (stats and isinstance(dist, stats.rv_continuous | stats.rv_discrete)):
        return False
    module = getattr(getattr(type(dist), name, None), "__module__", None)
    # SciPy generates the parser of the parameters, unless they have a meaning of their own.
    parser = getattr(getattr(dist, "_parse_args", None), "__code__", None)
    is_usual = parser and parser.co_filename == "<string>" and type(dist).__name__ != "rv_sample"
    return bool(is_usual) and module == stats.rv_continuous.__module__


@finder
def _find(function: Any) -> Overload | None:
    if _is_general(function, "__call__"):
        return Overload(functools.partial(Frozen, function))
    if not inspect.ismethod(function) or (name := function.__name__) not in _FIRST:
        return None
    owner: Any = function.__self__
    part = functools.partial(hooks.attribute, owner)
    owner = handle.example if isinstance(handle := deferred(owner), Handle) else owner
    if _is_general(owner, name):
        return Overload(functools.partial(_unfrozen, owner, name))
    is_frozen = type(owner).__module__.startswith("scipy.stats.") and hasattr(owner, "dist")
    if not (is_frozen and _is_general(owner.dist, name)) or name == "rvs":
        return None

    def frozen(*args: Any, **kwargs: Any) -> Any:
        part("dist")  # which guards its class
        return getattr(Frozen(owner.dist, *part("args"), **part("kwds")), name)(*args, **kwargs)

    return Overload(frozen)


def _unfrozen(dist: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    first = [kwargs.pop(key) for key in _FIRST[name] if key in kwargs]
    if _FIRST[name] and not first:
        first, args = [*args[:1]], args[1:]
    options = {key: kwargs.pop(key) for key in _OPTIONS if key in kwargs}
    count = dist.numargs + (1 if isinstance(dist, scipy("stats.rv_discrete")) else 2)
    return getattr(Frozen(dist, *args[:count], **kwargs), name)(*first, *args[count:], **options)


@register_name("scipy.stats._morestats._yeojohnson_transform")
def _yeojohnson(x: Any, lmbda: Any, xp: Any = None) -> Any:
    """SciPy has formulas of their own for the exponents 0 and 2, which have no slope by it."""
    box_cox = scipy("special.boxcox1p")
    return np.where(x >= 0, box_cox(x, lmbda), -box_cox(-x, 2 - lmbda))
