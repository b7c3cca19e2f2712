"""Calls of SciPy and of NumPy's own Python, each a function of one array of twelve numbers.

`p` lies between 0.2 and 0.9, and the other names below are parts of it or constants.
"""

import linecache

import numpy as np
import scipy
from scipy import integrate, interpolate, linalg, ndimage, signal, special, stats
from scipy.spatial import distance
from scipy.spatial.transform import Rotation

POINT = np.random.default_rng(3).uniform(0.2, 0.9, 12)

NAMES = {
    **{x.__name__.rpartition(".")[2]: x for x in (integrate, interpolate, linalg, ndimage, signal)},
    **{"np": np, "scipy": scipy, "special": special, "stats": stats, "distance": distance},
    "Rotation": Rotation,
    "Grid": interpolate.RegularGridInterpolator,
    "knots": np.cumsum(np.random.default_rng(4).uniform(0.5, 1, 12)),
    "at": np.linspace(0.13, 10.2, 15),
    "wave": np.sin(np.arange(80.0) ** 1.3),
}

PARTS = """
    x, y, z, a = p[:4], p[4:8], p[8:], p[:9].reshape(3, 3)
    b, s, image = p[3:].reshape(3, 3), a @ a.T + np.eye(3), np.outer(p[:7], p[6:]) + p[:6]
    long, axes = wave * np.resize(p, 80), (knots[:7], knots[:6])
"""

SPECIAL = """
special.gamma(9 * p - 4); special.gamma(150 * p); special.rgamma(9 * p - 6); special.gammasgn(p - 1)
special.beta(x, 9 * y); special.polygamma(2, p); special.polygamma([0, 1, 3, 4], x)
special.multigammaln(p + 2, 3); special.factorial(5 * p); special.comb(9 + x, 4 * y)
special.binom(9 * x, y); special.poch(x, y); special.loggamma(p); special.loggamma(x + 1j * y)
special.gamma(x - 1j * y); special.j0(9 * p); special.j1(3 * p); special.y0(p); special.y1(p)
special.i0(p); special.i1(p); special.i0e(p - 0.5); special.i1e(40 * p); special.k0(p)
special.k1(p); special.k0e(p); special.k1e(p); special.jv(1.5, 9 * p); special.jn(2, p)
special.yv(0.3, p); special.yn(2, p); special.iv(0, p); special.ive(2.5, p); special.kv(1.5, p)
special.kve(2, p); special.kn(1, p); special.jv(1, x + 1j * y); special.hankel1(0, p)
special.spherical_jn(2, 9 * p); special.spherical_yn([0, 1, 2, 3], x, True)
special.spherical_in(0, p); special.spherical_kn(1, p); special.airy(p); special.struve(1, p)
special.lambertw(p); special.lambertw(-p / 3, -1).real; special.lambertw(x + 1j * y, 1)
special.wrightomega(p); special.exp1(p); special.expi(p); special.expn(2, p); special.sici(p)
special.fresnel(p); special.dawsn(p); special.erf(x + 1j * y); special.spence(2 * p)
special.ellipk(p); special.ellipe(p); special.ellipk(-9 * p); special.ellipkm1(p)
special.ellipkinc(4 * x, y); special.ellipeinc(4 * x, y / 60); special.ellipj(3 * x, y)
special.elliprd(x, y, z); special.elliprj(x, y, z, p[2:6]); special.elliprg(x, y, z)
special.legendre_p(3, x); special.elliprf(x, y, z); special.eval_legendre(5, p)
special.eval_legendre(np.arange(4), x)
special.eval_chebyt(4, p); special.eval_chebyu(3, p); special.eval_hermite(4, p)
special.eval_hermitenorm(1, p); special.eval_laguerre(3, p); special.eval_genlaguerre(3, 0.5, p)
special.eval_gegenbauer(3, 0.7, p); special.eval_jacobi(4, 0.5, 1.5, p); special.lpmv(1, 3, p)
special.legendre(3)(p); special.zeta(3, p); special.zeta(2 + x, y); special.zeta(9 * p - 5.2)
special.hyp1f1(0.5, 1.5, -p); special.hyp2f1(0.5, 1.2, 2.5, p); special.hyp0f1(2, p)
special.hyperu(0.5, 1.5, p); special.gammaincinv(3 * x, y); special.gammainccinv(2.5, p)
special.betaincinv(3 * x, 2 * y, z); special.betainccinv(2, 3, p); special.stdtrit(9 * x, y)
special.stdtr(9 * x, y); special.chdtri(9 * x, y); special.fdtr(9 * x, 9 * y, z)
special.boxcox(x, y); special.boxcox(x, y - POINT[4:8]); special.inv_boxcox(x, y)
special.exprel(p); special.owens_t(x, y); special.ndtri_exp(-p); special.pseudo_huber(x, y)
special.softplus(p); special.sinc(p); special.sph_harm_y(3, -2, x, y)
special.sph_harm_y([2, 3, 5, 1], [1, 0, -3, 2], 6 * x, y); special.spherical_jn(1, x[0])
"""

STATS = """
stats.norm.ppf(x, y, z); stats.norm(y, z).isf(x); stats.t.ppf(x, 9 * y); stats.gamma.ppf(x, 3 * y)
stats.beta.isf(x, 3 * y, 2); stats.chi2.ppf(x, 4, scale=y); stats.lognorm.ppf(x, y)
stats.expon.isf(x, scale=y); stats.weibull_min.ppf(x, y); stats.cauchy.ppf(x); stats.laplace.ppf(x)
stats.logistic.isf(x); stats.gumbel_r.ppf(x, y); stats.uniform.ppf(x, y, z); stats.pareto.ppf(x, y)
stats.invgamma.ppf(x, 3 * y); stats.halfnorm.ppf(x); stats.poisson.ppf(0.5, 9 * p) * p
stats.norm.interval(0.9, x, y); stats.gamma(3 * x, scale=y).median(); stats.gamma.mean(x, scale=y)
stats.gamma.stats(x, y, z, "mvsk"); stats.beta(x, y).var(); stats.lognorm(x).std()
stats.t.stats(4 + x, moments="vk"); stats.weibull_min(1 + x).stats("mvs"); stats.poisson(x).var()
stats.binom.mean(7, x); stats.norm.moment(3, x, y); stats.gamma(x).moment(5)
stats.norm.entropy(x, y); stats.gamma(x, scale=y).entropy(); stats.beta.entropy(x, y)
stats.t.entropy(9 * x); stats.bernoulli.entropy(x); stats.entropy(x); stats.entropy(x, y, 2)
stats.truncnorm.logpdf(x, -y, 1 + z); stats.truncnorm.cdf(x, -1, np.inf, y, z)
stats.truncnorm.logpdf(9 + x, 9, 10 + y); stats.truncnorm.ppf(x, y, 1 + z)
stats.truncnorm(-x[0], y[0]).stats("mvsk"); stats.truncnorm.logsf(x, 0, 2, scale=y)
stats.skewnorm.logpdf(x, 3 * y, z); stats.skewnorm.pdf(x, y - POINT[4:8]); stats.skewnorm.cdf(x, y)
stats.skewnorm.logcdf(-3 - x, 2 + y); stats.skewnorm.ppf(x, y); stats.skewnorm(x).stats("mvs")
stats.vonmises.logpdf(x, 9 * y, z); stats.vonmises(y).pdf(x); stats.vonmises.cdf(x, 9 * y)
stats.vonmises.entropy(x); stats.genextreme.logpdf(x, y - 0.5, z); stats.genextreme.cdf(x, -y)
stats.genextreme.logpdf(x, y - POINT[4:8]); stats.genextreme.isf(x, y - POINT[4:8])
stats.genextreme.stats(-x / 4); stats.genpareto.logpdf(x, y); stats.rayleigh.logpdf(x, scale=y)
stats.f.logpdf(x, 9 * y, 9 * z); stats.fisk.cdf(x, y); stats.exponnorm.logpdf(x, y, z)
stats.betabinom.logpmf([0, 1, 2, 3], 5, x, y); stats.triang.pdf(x, y); stats.rice.logpdf(x, y)
stats.dirichlet.logpdf(x / x.sum(), 3 * y); stats.dirichlet(3 * y).entropy()
stats.dirichlet.mean(x); stats.multinomial.logpmf([1, 0, 3, 2], 6, x / x.sum())
stats.multinomial(6, x / x.sum()).pmf([[1, 0, 3, 2], [6, 0, 0, 0]])
stats.multivariate_t.logpdf(b, x[:3], s, 9 * z[0]); stats.multivariate_t(x[:3], s, df=4).entropy()
stats.multivariate_normal.logpdf(b, x[:3], s, allow_singular=False)
stats.multivariate_normal(x[:3], s, True).pdf(b); stats.multivariate_normal(cov=s).entropy()
stats.multivariate_normal.entropy(x[:3], s); stats.multivariate_normal.logpdf(x, z, y)
stats.multivariate_normal.logpdf(a[:, 0], cov=a[:, :2] @ a[:, :2].T, allow_singular=True)
stats.norm.rvs(x, y, random_state=1); stats.gamma(2.0, x[0], y[0]).rvs(5, 7)
stats.t.rvs(3, loc=x, scale=2, size=(2, 4), random_state=np.random.default_rng(1))
stats.multivariate_normal.rvs(x, size=3, random_state=2); stats.wishart.logpdf(s, 4, s + b @ b.T)
stats.poisson_binom.mean(x); stats.ttest_ind(x, y).pvalue; stats.linregress(x, y).slope
stats.zscore(p); stats.skew(p); stats.kurtosis(p); stats.gmean(p); stats.pearsonr(x, y)[0]
stats.gaussian_kde(p)(x); stats.gaussian_kde(p.reshape(2, 6)).logpdf(a[:2]); stats.sem(p)
"""

LINALG = """
linalg.eigh(s)[1] ** 2; linalg.eigh(s, b @ b.T + np.eye(3)); linalg.eigh(a, s, lower=False, type=2)
linalg.eigh(a, s, type=3, subset_by_index=[1, 2]); linalg.eigvalsh(a, s)
linalg.eigh(a + 1j * b, s); linalg.eigh_tridiagonal(x, y[:3]); linalg.eigvalsh_tridiagonal(x, y[:3])
linalg.eigvals(a); linalg.lu(a); linalg.lu(p.reshape(4, 3), True); linalg.lu(p.reshape(3, 4))
linalg.lu(a + 1j * b, p_indices=True); linalg.lu_factor(a); linalg.lu_solve(linalg.lu_factor(a), b)
linalg.lu_solve(linalg.lu_factor(a + 1j * b), x[:3], 2); linalg.lu_solve(linalg.lu_factor(a), b, 1)
linalg.solve_banded((1, 1), p.reshape(3, 4) + [[0], [2], [0]], x)
linalg.solve_banded((2, 1), image[:4] + [[0], [3], [0], [0]], image[1:, :2] * 1j)
linalg.solveh_banded(np.stack([x, 3 + y]), z); linalg.solveh_banded([3 + x, y], z, lower=True)
linalg.cho_solve_banded(([x, 1 + y], False), z); linalg.norm(p); linalg.norm(a, 2)
linalg.norm(a, 1, axis=0); linalg.norm(1e200 * p) / 1e200; linalg.svd(a); linalg.svdvals(image[:2])
linalg.qr(a); linalg.qr(p.reshape(4, 3), mode="economic", pivoting=True)
linalg.qr(p.reshape(4, 3), mode="r"); linalg.lstsq(p.reshape(4, 3), x); linalg.lstsq(a, b)
linalg.pinv(p.reshape(4, 3)); linalg.pinvh(s); linalg.sqrtm(s + a); linalg.sqrtm(a - 2 * s)
linalg.logm(s + a); linalg.fractional_matrix_power(s, 0.3); linalg.cosm(a); linalg.polar(a)
linalg.block_diag(a, x, 2.0); linalg.toeplitz(x); linalg.toeplitz(x, p[5:]); linalg.circulant(x)
linalg.hankel(x, y); linalg.companion(x); linalg.khatri_rao(a, b)
linalg.solve_toeplitz(x + [2, 0, 0, 0], y)
linalg.solve_sylvester(a, s, b); linalg.solve_sylvester(a * 1j, s, b)
linalg.solve_continuous_lyapunov(a - 3 * s, b); linalg.solve_discrete_lyapunov(a / 3, s)
linalg.solve_continuous_are(a, b[:, :2], s, s[:2, :2])
linalg.solve_discrete_are(a, b[:, :1], s, [[z[0]]])
linalg.solve_discrete_are(a, b, s, s, s=b / 9); linalg.solve_continuous_are(a, b, s, s, s=b / 9)
linalg.solve(s, b, assume_a="pos"); linalg.inv(s, assume_a="pos")
"""

INTERPOLATE = """
interpolate.interp1d(knots, p)(at[2:-4]); interpolate.interp1d(knots, wave[:12])(2 + 5 * p)
interpolate.interp1d(knots + p / 3, p, fill_value="extrapolate")(at)
interpolate.interp1d(knots, p, "cubic", bounds_error=False, fill_value=0)(at)
interpolate.interp1d(knots[:3], a, "quadratic", axis=0)(1 + x)
interpolate.interp1d(knots, p, "nearest")(2 + x)
interpolate.CubicSpline(knots, p)(at); interpolate.CubicSpline(knots, wave[:12])(9 * p, 1)
interpolate.CubicSpline(knots + p / 3, p, bc_type="natural")(at, 2)
interpolate.CubicSpline(knots[:3], a, axis=1, bc_type=((1, x[:3]), "clamped"))(at)
interpolate.CubicSpline(knots[:5], np.r_[x, x[0]], bc_type="periodic")(at)
interpolate.CubicSpline(knots, p).derivative()(at)
interpolate.CubicSpline(knots, p).antiderivative(2)(at)
interpolate.CubicSpline(knots, p).integrate(x[0], 9 * y[0])
interpolate.PchipInterpolator(knots, p)(at)
interpolate.pchip_interpolate(knots, np.cumsum(p), 9 * x)
interpolate.Akima1DInterpolator(knots, p)(2 + 5 * x)
interpolate.CubicHermiteSpline(knots[:4], x, y)(at); interpolate.PPoly(a, knots[3::-1])(at)
interpolate.BPoly(a, knots[:4])(3 * x, 1); interpolate.BSpline(knots, p[:8], 3)(at)
interpolate.BSpline(knots + p / 3, wave[:9], 2)(9 * x, 1)
interpolate.BSpline(knots, p[:8], 3).derivative()(at)
interpolate.make_interp_spline(knots, p)(at)
interpolate.make_interp_spline(knots + p / 3, p, 5)(at)
interpolate.make_interp_spline(knots + p / 3, p, bc_type="natural")(at)
interpolate.splev(at, interpolate.splrep(knots, p))
interpolate.splev(9 * p, interpolate.splrep(knots, wave[:12], s=1), 1)
interpolate.InterpolatedUnivariateSpline(knots, p, k=2, ext=3)(at)
interpolate.UnivariateSpline(knots, wave[:12])(9 * x)
Grid(axes, image)(1 + 3 * p.reshape(6, 2))
Grid((knots[:2],) * 3, p[:8].reshape(2, 2, 2), bounds_error=False, fill_value=None)(3 * a)
Grid(axes, wave[:42].reshape(7, 6), "cubic")((1 + x, 2 + y))
interpolate.interpn(axes, image, (9 * x, 1 + y), bounds_error=False, fill_value=0.0)
interpolate.RectBivariateSpline(knots[:7], knots[:6], image)(at[:5], at[2:])
interpolate.RectBivariateSpline(*axes, wave[:42].reshape(7, 6)).ev(1 + x, 3 + y, dx=1)
interpolate.barycentric_interpolate(knots[:4], x, y, rng=0)
interpolate.krogh_interpolate(knots[:4], x, y)
integrate.trapezoid(p, knots); integrate.simpson(p, x=knots + p / 3); integrate.simpson(a, dx=z[0])
integrate.cumulative_trapezoid(p, knots, initial=0); integrate.cumulative_simpson(p, x=knots)
integrate.romb(p[:9], z[0])
"""

FILTERS = """
signal.lfilter(x, [1, -y[0], y[1] / 3], long); signal.lfilter(x, 1, long)
signal.lfilter(x[:2], 1 + y, image, 0)
signal.lfilter(x[:3], [2, y[0]], long, zi=z[:2]); signal.lfilter(x, [1, 0.5j], p, zi=y[:3])
signal.lfilter(x, 2.0, image, zi=a[:1]); signal.lfilter_zi(x, 1 + y)
signal.sosfilt(signal.butter(4, 0.2, output="sos"), long)
signal.filtfilt(*signal.butter(3, 0.3), long)
signal.sosfilt([[*x[:3], 1, y[0], y[1] / 3]], long, zi=z[None, :2])
signal.filtfilt(x, [1, y[0]], long)
signal.sosfiltfilt(signal.butter(3, 0.2, output="sos"), long)
signal.lfilter(*signal.butter(2, x[0]), wave)
signal.convolve(long, x, "same"); signal.correlate(p, x, "valid"); signal.convolve(image, a[:2])
signal.convolve(image, a[:2], "same", "direct"); signal.correlate(a, image[:4], "full", "direct")
signal.correlate(image, a[:2], "valid", "direct"); signal.fftconvolve(image, a, "same")
signal.oaconvolve(long, x); signal.convolve2d(image, a[:2])
signal.convolve2d(image, a[:2], "same", "symm")
signal.correlate2d(image, a[:2], "same", "wrap"); signal.correlate2d(image, a, "valid")
signal.convolve2d(image, a, fillvalue=z[0]); signal.savgol_filter(long, 7, 2); signal.hilbert(long)
signal.detrend(long); signal.welch(long, nperseg=16)[1]; signal.freqz(x, [1, y[0]], 8)[1]
signal.dlsim((a / 3, b, s, a, 1), b)[1]; signal.step((x[:2], y), T=at - at[0])[1]
signal.resample(long, 30); signal.decimate(long, 2); signal.resample_poly(long, 3, 2)
ndimage.gaussian_filter(image, 1.2); ndimage.gaussian_filter1d(long, 1 + x[0], order=1, radius=6)
ndimage.gaussian_filter1d(wave, 1 + x[0])
ndimage.uniform_filter(image, (3, 2), mode="constant", cval=z[0])
ndimage.convolve(image, a[:2], mode="wrap")
ndimage.correlate(image, a, mode="nearest", origin=(1, -1))
ndimage.convolve1d(image, x, 0, mode="mirror"); ndimage.sobel(image); ndimage.laplace(image)
ndimage.gaussian_gradient_magnitude(image, 1); ndimage.maximum_filter(long, 3)
ndimage.center_of_mass(image)
ndimage.map_coordinates(image, [5 * x, 4 * y])
ndimage.map_coordinates(long, [70 * p], order=2, mode="nearest")
ndimage.map_coordinates(wave[:42].reshape(7, 6), [9 * x - 2, 9 * y], order=1)
ndimage.shift(image, x[:2]); ndimage.shift(long, 9 * x[0], mode="reflect"); ndimage.zoom(image, 1.5)
ndimage.zoom(image, (2, 0.7), order=1, mode="nearest", grid_mode=True)
ndimage.spline_filter(long, 5)
ndimage.affine_transform(image, a[:2, :2], x[:2], mode="grid-wrap")
ndimage.rotate(image, 90 * x[0], reshape=False)
"""

OTHERS = """
distance.squareform(p[:6]); distance.squareform(distance.pdist(a)); distance.euclidean(x, y)
distance.squareform(s - np.diag(np.diag(s))); distance.cosine(x, y)
distance.mahalanobis(a[0], a[1], s)
distance.cdist(a, b, "mahalanobis", VI=s); distance.jensenshannon(x, y)
scipy.spatial.distance_matrix(a, b + 1)
Rotation.from_rotvec(x[:3]).apply(a); Rotation.from_quat(x).as_matrix()
Rotation.from_euler("xyz", a).as_quat()
(Rotation.from_rotvec(a) * Rotation.from_euler("z", x[0]).inv()).as_rotvec()
Rotation.from_quat(x).as_euler("ZYX", degrees=True)
Rotation.from_rotvec([0.1, 0.2, 0.3]).apply(x[:3])
Rotation.from_matrix(Rotation.from_mrp(x[:3]).as_matrix()).magnitude()
Rotation.from_rotvec(x[:3] - POINT[:3]).apply(y[:3])
np.polynomial.polynomial.polyval(x, p); np.polynomial.Polynomial(x)(y)
np.polynomial.chebyshev.chebval(x, y)
(np.polynomial.Polynomial(x) * np.polynomial.Polynomial([1, 2]) + 1).deriv()(z)
np.polynomial.Chebyshev([1.0, 2, 3], domain=[0, 2])(p); np.polynomial.Legendre(x).integ().coef
np.polynomial.legendre.legvander(x, 3); np.polynomial.polynomial.polyfit(knots, p, 2)
np.polynomial.Chebyshev.fit(knots, p, 3)(at); np.polynomial.hermite.hermval2d(x, y, a)
np.poly1d(x)(y)
(np.polynomial.Polynomial(x - POINT[:4]) * np.polynomial.Polynomial([1, 2]))(z)
np.poly1d(x - POINT[:4])(y); np.polyval(np.polymul(x - POINT[:4], y), z)
np.exp(x[:3] * np.matrix(b)).A1
stats.yeojohnson(x - 0.5, y[0] - POINT[4]); special.hyp1f1(-1, -1, p)
interpolate.make_lsq_spline(knots, p, np.r_[[0] * 3, 4, [11] * 3], 2)(at)
np.poly(x); np.polymul(x, y); np.polyint(x); np.polydiv(p, x + 1)[0]
np.polyfit(knots, p, 2, cov=True)
np.piecewise(p, [p < 0.5, p > 0.7], [np.sin, lambda t: t * t, 1.0]); np.geomspace(x[0], 9 * y[0], 5)
np.piecewise(at, [at < 4], [lambda t: t * x[0], lambda t: y[0]]); np.i0(p)
np.apply_along_axis(lambda row: row / row.sum(), 1, a)
np.apply_along_axis(np.convolve, 0, image, x)
np.apply_along_axis(lambda row: row @ x, 0, np.eye(4)); np.apply_over_axes(np.sum, image, [0, 1])
np.linalg.pinv(s, hermitian=True); scipy.optimize.rosen(p); scipy.optimize.rosen_der(p)
"""


def _function(text):
    """With a source, which a trace needs."""
    source, file = f"def sample(p):{PARTS}    return {text}\n", f"<sample {text}>"
    linecache.cache[file] = len(source), None, source.splitlines(True), file
    exec(
        compile(source, file, "exec"), namespace := {**NAMES, "POINT": POINT, "__name__": __name__}
    )
    return namespace["sample"]


_TEXTS = SPECIAL + STATS + LINALG + INTERPOLATE + FILTERS + OTHERS
SAMPLES = {
    text: _function(text) for line in _TEXTS.split("\n") for text in line.split("; ") if text
}
