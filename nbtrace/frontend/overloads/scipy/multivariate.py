"""The multivariate normal and t distributions. SciPy's others convert as they are."""

import functools
import inspect
import math
import sys
from typing import Any

import numpy as np

from nbtrace.core.errors import located, unsupported
from nbtrace.frontend.calls import hooks
from nbtrace.frontend.calls.effects import at_run_time
from nbtrace.frontend.calls.resolver import package_name
from nbtrace.frontend.calls.results import Handle
from nbtrace.frontend.calls.sites import Manner
from nbtrace.frontend.overloads.numpy.composite import array_of, forbid
from nbtrace.frontend.overloads.numpy.special import gammaln
from nbtrace.frontend.overloads.scipy.distributions import doubles
from nbtrace.frontend.overloads.scipy.families import LOG_ROOT_TAU
from nbtrace.frontend.overloads.scipy.linalg import cholesky, solve_triangular
from nbtrace.frontend.overloads.scipy.routines import scipy
from nbtrace.frontend.overloads.scipy.special import logsumexp
from nbtrace.frontend.tracers.deferred import deferred
from nbtrace.frontend.tracers.registry import Overload, finder
from nbtrace.frontend.tracers.values import as_array, lift
from nbtrace.frontend.transforms.derivatives import stop_gradient

# Beside the largest eigenvalue, SciPy takes one of this share or less for zero.
NEGLIGIBLE = 1e6 * np.finfo(float).eps


class _Elliptical:
    """A centre and a matrix, of which SciPy reads the lower triangle."""

    def __init__(self, centre: Any, matrix: Any, allow_singular: bool) -> None:
        if type(matrix).__module__.startswith("scipy.stats."):
            raise unsupported("a Covariance object cannot be traced.", "Pass its `.covariance`.")
        matrix = doubles(1 if matrix is None else matrix)
        centre = np.zeros(matrix.shape[:1] if matrix.ndim == 2 else 1) if centre is None else centre
        self._centre, self._may_be_singular = (
            as_array(np.atleast_1d(doubles(centre))),
            allow_singular,
        )
        self.dim = self._centre.shape[0]
        self._matrix = matrix if matrix.ndim == 2 else np.diag(np.broadcast_to(matrix, (self.dim,)))
        if self._centre.ndim != 1 or self._matrix.shape != (self.dim, self.dim):
            raise ValueError(located("the shapes of the centre and the matrix do not fit"))

    @functools.cached_property
    def _factors(self) -> tuple[Any, Any, Any]:
        """The rank, half the log-determinant, and the Cholesky factor or the pseudo-inverse."""
        if not self._may_be_singular:
            root = cholesky(self._matrix, lower=True)
            return self.dim, np.log(np.diag(root)).sum(), root
        values = np.linalg.eigvalsh(self._matrix)
        least = NEGLIGIBLE * abs(stop_gradient(values)).max()
        forbid(values < -least, ValueError, "The matrix must be symmetric positive semidefinite.")
        whole = np.tril(self._matrix) + np.tril(self._matrix, -1).T
        half_log = np.log(np.where(values > least, values, 1)).sum() / 2
        return (values > least).sum(), half_log, np.linalg.pinv(whole, NEGLIGIBLE)

    def _squared_distances(self, x: Any) -> Any:
        """From the centre, in the matrix's metric. Off the support of a singular one, infinite."""
        x, factor = doubles(x), self._factors[2]
        offsets = (x[..., None] if x.ndim < 2 and self.dim == 1 else x) - self._centre
        columns = offsets.reshape(-1, self.dim).T
        if not self._may_be_singular:
            whitened = solve_triangular(factor, columns, lower=True, check_finite=False)
            return np.square(whitened).sum(0).reshape(offsets.shape[:-1])
        return (columns * (factor @ columns)).sum(0).reshape(offsets.shape[:-1])

    def logpdf(self, x: Any) -> Any:
        raise NotImplementedError

    def pdf(self, x: Any) -> Any:
        return np.exp(self.logpdf(x))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        cause = f"`{name}` of this multivariate distribution cannot be traced."
        raise unsupported(cause, "Use pdf, logpdf, entropy or rvs; or give it with nt.register.")


class MultivariateNormal(_Elliptical):
    def __init__(
        self, mean: Any = None, cov: Any = 1, allow_singular: bool = False, seed: Any = None
    ) -> None:
        super().__init__(mean, cov, allow_singular)
        self.mean, self.cov, self._seed = self._centre, self._matrix, seed

    def logpdf(self, x: Any) -> Any:
        rank, half_log, inverse = self._factors
        result = -self._squared_distances(x) / 2 - half_log - rank * LOG_ROOT_TAU
        if self._may_be_singular:
            offsets = (doubles(x).reshape(-1, self.dim) - self.mean).T
            beside = np.linalg.norm(stop_gradient(offsets - self.cov @ (inverse @ offsets)), axis=0)
            room = 1e3 * NEGLIGIBLE * np.linalg.norm(stop_gradient(self.cov), 2)
            is_off = (rank < self.dim) & (beside >= room).reshape(result.shape)
            result = np.where(is_off, -np.inf, result)
        return np.squeeze(result)[()]

    def entropy(self) -> Any:
        rank, half_log, _ = self._factors
        return rank * (LOG_ROOT_TAU + 0.5) + half_log

    def rvs(self, size: Any = 1, random_state: Any = None) -> Any:
        """A gradient reaches the mean. SciPy's draws are no smooth function of the covariance."""
        state = self._seed if random_state is None else random_state
        args, draw = (
            (np.zeros(self.dim), self.cov, size, state),
            scipy("stats.multivariate_normal").rvs,
        )
        centred = at_run_time(hooks, draw, args, {}, Manner(only_looks=True))
        return np.squeeze(centred + self.mean)[()]


class MultivariateT(_Elliptical):
    def __init__(
        self,
        loc: Any = None,
        shape: Any = 1,
        df: Any = 1,
        allow_singular: bool = False,
        seed: Any = None,
    ) -> None:
        super().__init__(loc, shape, allow_singular)
        self.loc, self.shape, self.df = self._centre, self._matrix, doubles(1 if df is None else df)
        forbid(~(self.df > 0), ValueError, "'df' must be greater than zero.")

    def _log_scale(self) -> Any:
        ratio = gammaln((self.df + self.dim) / 2) - gammaln(self.df / 2)
        finite = ratio - self.dim / 2 * np.log(self.df * math.pi)
        return np.where(self.df == np.inf, -self.dim * LOG_ROOT_TAU, finite) - self._factors[1]

    @np.errstate(all="ignore")
    def logpdf(self, x: Any) -> Any:
        squares = self._squared_distances(x)
        decay = (self.df + self.dim) * np.log1p(squares / self.df)
        return np.squeeze(self._log_scale() - np.where(self.df == np.inf, squares, decay) / 2)[()]

    @np.errstate(all="ignore")
    def entropy(self) -> Any:
        psi, half = scipy("special.psi"), (self.df + self.dim) / 2
        spread = np.where(self.df == np.inf, self.dim / 2, half * (psi(half) - psi(self.df / 2)))
        return array_of(lift(spread - self._log_scale()))


_KINDS: dict[str, tuple[type, tuple[str, ...]]] = {
    "multivariate_normal": (MultivariateNormal, ("mean", "cov", "allow_singular")),
    "multivariate_t": (MultivariateT, ("loc", "shape", "df", "allow_singular")),
}


@finder
def _find(function: Any) -> Overload | None:
    owner: Any = function.__self__ if inspect.ismethod(function) else function
    part = functools.partial(hooks.attribute, owner)
    owner = handle.example if isinstance(handle := deferred(owner), Handle) else owner
    name, _, form = type(owner).__name__.rpartition("_")
    if name not in _KINDS or getattr(sys.modules.get("scipy.stats"), name, None) is None:
        return None
    kind, parameters = _KINDS[name]
    if owner is function:
        return Overload(kind)
    if not hasattr(kind, method := function.__name__) or method.startswith("_"):
        return None
    if form == "gen":
        return Overload(functools.partial(_unfrozen, kind, function))

    def frozen(*args: Any, **kwargs: Any) -> Any:
        own = {x: part(x) for x in parameters if hasattr(owner, x)}
        return getattr(kind(**own), method)(*args, **kwargs)

    return Overload(frozen)


def _unfrozen(kind: type, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(method).bind(*args, **kwargs).arguments
    own = {key: given.pop(key) for key in ("x", "size", "random_state") if key in given}
    return getattr(kind(**given), method.__name__)(**own)


@finder
def _find_kernel_estimate(function: Any) -> Overload | None:
    """Beneath `gaussian_kde`. Cython has one such function for each dtype."""
    name = str(getattr(function, "__name__", "")).removeprefix("__pyx_fuse_").lstrip("0123456789")
    if not name.startswith("gaussian_kernel_estimate") or package_name(function) != "scipy":
        return None

    def estimate(points: Any, weights: Any, at: Any, root: Any, dtype: Any) -> Any:
        root, weights = as_array(root), as_array(weights)
        points, at = (solve_triangular(root, as_array(x).T, lower=True).T for x in (points, at))
        log_scale = len(root) * LOG_ROOT_TAU + np.log(np.diag(root)).sum()
        exponents = -np.square(at[:, None] - points).sum(-1) / 2 - log_scale
        if name.endswith("_log"):
            return logsumexp(exponents[..., None], 1, weights).astype(dtype)
        return (np.exp(exponents) @ weights).astype(dtype)

    return Overload(estimate)
