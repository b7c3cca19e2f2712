"""The table of samples for every traced function.

An entry names some functions, and then gives calls in which `f` stands for each of them. The calls
read the operands below. Those in `VARIED` are also tried as integers, complex,
empty, 0-d and with a NaN.
"""

import linecache
import re
from typing import NamedTuple

import numpy as np
import scipy.fft
import scipy.special
from support import normal


def _positive_definite(*shape):
    x = normal(*shape)
    return x @ x.mT + shape[-1] * np.eye(shape[-1])


VARIED = {
    "x": normal(3, 4),
    "y": normal(3, 4, seed=1),
    "t": normal(2, 3, 4),
    "v": normal(5),
    "w": normal(5, seed=1),
    "long": normal(2, 40),
    "p": np.random.default_rng(0).uniform(0.1, 0.9, (3, 4)),
    # Square: tiny, a stack of tiny ones, and a stack that is large enough for LAPACK.
    "m": normal(3, 3),
    "ms": normal(2, 5, 5),
    "big": normal(2, 7, 7),
    # Symmetric and positive definite.
    "s": _positive_definite(2, 4, 4),
    "sbig": _positive_definite(7, 7),
}
FIXED = {
    "i": np.array([[2, 0, 1, 1], [7, -3, 12, 0], [-6, 9, 4, 5]]),
    "j": np.array([[3, 5, 1, 2], [4, 6, 9, 7], [2, 2, 8, 1]], np.int16),
    "k": np.array([2, 0, -1, 2]),
    "n": np.array([3, 0, 3, 1, 4]),
    "b": normal(3, 4, seed=2) > 0,
    "knots": np.array([-2.0, -0.7, 0.1, 0.6, 1.9]),
    "u": np.array([0.6, 1.4, 0.9, 2.0]),
}

TABLE = """
np.negative np.positive np.conjugate np.absolute np.fabs np.sign np.square np.reciprocal np.cbrt
np.floor np.ceil np.trunc np.rint np.exp np.exp2 np.expm1 np.sin np.cos np.tan np.arctan np.sinh
np.cosh np.tanh np.arcsinh np.deg2rad np.radians np.rad2deg np.degrees np.isnan np.isinf np.isfinite
np.signbit np.logical_not np.frexp np.modf np.spacing:
    f(x)
np.sqrt np.log np.log2 np.log10 np.log1p np.arcsin np.arccos np.arctanh:
    f(p)
np.arccosh:
    f(1 + p)
np.add np.subtract np.multiply np.divide np.floor_divide np.remainder np.fmod np.divmod np.copysign
np.maximum np.minimum np.fmax np.fmin np.hypot np.arctan2 np.logaddexp np.logaddexp2 np.heaviside
np.nextafter np.equal np.not_equal np.less np.less_equal np.greater np.greater_equal np.logical_and
np.logical_or np.logical_xor:
    f(x, y); f(0.7, x)
np.power np.float_power:
    f(p, y); f(x, 3)
np.ldexp:
    f(x, i); f(x, i * 150)[0]
np.bitwise_and np.bitwise_or np.bitwise_xor np.left_shift np.right_shift np.gcd np.lcm:
    f(i, j); f(x, 3)
np.invert np.bitwise_count:
    f(i); f(b); f(x)
np.add np.multiply np.copysign:
    f(x, y, out=x.astype(float)); f(x, 2, out=y.astype(float), where=b); f(x, y, dtype="f8")
    f(x, y, y.astype(float))
np.modf:
    f(x, out=(y.astype(float), None))
np.matmul np.linalg.matmul np.dot:
    f(x, y.T); f(v, w); f(t, x.T); f(ms, v)
np.ufunc.reduce:
    np.add.reduce(x); np.multiply.reduce(t, (0, 2), keepdims=True); np.maximum.reduce(x, None)
    np.logaddexp.reduce(x, 1); np.subtract.reduce(x); np.hypot.reduce(x, where=b, initial=0.5)
    np.bitwise_or.reduce(i, None); np.logical_and.reduce(x > 0); np.gcd.reduce(j, 1)
    np.add.reduce(x, 1, "f8", initial=2); np.fmax.reduce(t, 1, keepdims=True)
np.ufunc.accumulate:
    np.add.accumulate(x); np.multiply.accumulate(x, 1); np.maximum.accumulate(v)
    np.logaddexp.accumulate(t, -1); np.bitwise_xor.accumulate(i); np.logical_or.accumulate(b, 1)
np.ufunc.outer:
    np.subtract.outer(v, x); np.less.outer(v, w); np.add.outer(v, w, dtype="f8")
np.ufunc.at:
    written(np.add.at, x, k, y[0]); written(np.subtract.at, x, (k, k), 2)
    written(np.maximum.at, v, k, u - 1); written(np.multiply.at, x, (slice(None), k), y)
    written(np.negative.at, v, k); written(np.add.at, x, 1, y[0])

scipy.special.erf scipy.special.erfc scipy.special.erfcx scipy.special.ndtr scipy.special.log_ndtr
scipy.special.gamma
scipy.special.gammaln scipy.special.psi scipy.special.expit scipy.special.log_expit
scipy.special.expm1 scipy.special.cbrt scipy.special.exp2:
    f(x); f(5 * x)
scipy.special.erfinv scipy.special.erfcinv scipy.special.ndtri scipy.special.logit
scipy.special.entr scipy.special.log1p:
    f(p)
scipy.special.betaln scipy.special.xlogy scipy.special.xlog1py scipy.special.rel_entr
scipy.special.kl_div:
    f(abs(x), p); f(p * 40, abs(y))
scipy.special.gammainc scipy.special.gammaincc:
    f(abs(y) + 1, 9 * p); f(j, 3 * abs(x))
scipy.special.betainc:
    f(abs(x) + 1, j, p)
scipy.special.betaln:
    f(np.where(b, np.inf, -3), i * 1.0)[0]
scipy.special.huber:
    f(p, x)

np.real np.imag np.isreal np.iscomplex np.isrealobj np.iscomplexobj np.isposinf np.isneginf np.angle
np.fix np.sinc np.round np.around np.nan_to_num np.copy np.shape np.ndim np.size:
    f(x)
np.round:
    f(x, 1); f(i * 7, -1); x.round(2)
np.sinc:
    f(x / 50)
np.nan_to_num:
    f(np.where(b, x, np.inf), nan=2, posinf=3)
np.where:
    f(x > 0, x, y); f(x, 1, y)
np.clip:
    f(x, -0.5, 0.5); f(x, None, y); x.clip(min=0.1); f(x, -1.1, y + 9, out=y.astype(float))
np.astype:
    f(x, "f8"); x.astype(bool)
np.result_type:
    f(x, 1.0).name
np.isclose np.allclose:
    f(x, y, atol=1); f(x, x + 1e-9, equal_nan=True); f(x, 0.5, 0.8)
np.array_equal:
    f(x, y); f(x, x, equal_nan=True); f(x, v)
np.isin:
    f(i, j); f(x, x.T[::2], invert=True)
np.select:
    f([x > 1, x > 0], [y, x * y], -1); f([b], [x])
np.choose:
    f(abs(i) % 3, [x, y, 2]); f(i, [x, y], mode="wrap"); f(i, [x, y], mode="clip")
np.unwrap:
    f(5 * x); f(9 * x, axis=0, period=4); f(j, period=4); f((i * 10).astype("i1"))

np.sum np.prod np.mean np.var np.std np.nansum np.nanprod np.nanmean np.nanvar np.nanstd:
    f(x); f(t, (0, 2), keepdims=True); f(x, 0, "f8"); f(x, 1, where=b | (i > 1))
np.sum np.prod np.max np.min np.amax np.amin np.nanmax np.nanmin:
    f(x, 1, initial=0.5, where=b); f(x, 0, out=u * 1.0)
np.var np.std np.nanvar np.nanstd:
    f(x, 1, ddof=1); f(x, correction=2)
np.max np.min np.amax np.amin np.nanmax np.nanmin np.ptp np.median np.nanmedian np.any np.all
np.count_nonzero:
    f(x); f(x, 0); f(t, (0, 2), keepdims=True)
np.median:
    f(long, 1); f(v)
np.any np.all:
    f(x > 0, 1, where=b)
np.argmax np.argmin np.nanargmax np.nanargmin:
    f(x); f(t, 1, keepdims=True)
np.cumsum np.cumprod np.nancumsum np.nancumprod:
    f(x); f(t, 1); f(x, -1, "f8")
np.cumulative_sum np.cumulative_prod:
    f(v); f(x, axis=1, include_initial=True)
np.average:
    f(x); f(x, 1, u); f(x, weights=p + 1, returned=True, keepdims=True); f(t, (2, 1), 1 + p.T)
np.quantile np.nanquantile:
    f(x, 0.3); f(x, [0, 0.45, 1], 1); f(t, u / 2.3, (0, 2), keepdims=True); f(long, 0.9, -1)
    f(v, 0.3, method="lower"); f(v, 0.3, method="higher"); f(v, 0.3, method="nearest")
    f(v, 0.3, method="midpoint"); f(v, 0.35, method="hazen"); f(v, 0.3, method="weibull")
    f(v, 0.3, method="median_unbiased"); f(v, 0.3, method="normal_unbiased")
    f(v, 0.3, method="interpolated_inverted_cdf"); f(v, [0.1, 0.65], method="inverted_cdf")
    f(v, [0.4, 0.65], method="averaged_inverted_cdf")
    f(v, [0.3, 0.5, 0.65], method="closest_observation")
np.percentile np.nanpercentile:
    f(x, 35); f(x, [10, 90], 0)
np.cov:
    f(x); f(v); f(v, w, bias=True); f(x, rowvar=False, ddof=0); f(x, fweights=j[0], aweights=u)
np.corrcoef:
    f(x); f(v, w); f(x, y, rowvar=False)

np.sort np.argsort:
    f(x); f(x, 0, kind="stable"); f(long, stable=True); f(t, None, stable=True)
np.sort:
    f(long); written(lambda a: a.sort(0), x)
np.partition:
    f(v, 2)[2]; np.sort(f(x, 1)[:, :2])
np.argpartition:
    f(u, 2)[2]
np.searchsorted:
    f(knots, x); f(np.sort(v), w, "right"); f(v, v, sorter=np.argsort(v)); f(knots, 0.1)
np.digitize:
    f(x, knots); f(x, knots[::-1], right=True)
np.bincount:
    f(n, minlength=6); f(n, v, 5)
np.take_along_axis:
    f(x, j % 4, 1); f(x, k[None], 0); f(x, k, None)
np.take:
    f(x, k); f(t, k, 2); f(x, i, 0, mode="wrap"); f(v, i, mode="clip"); f(x, 1, -1)
np.unravel_index:
    f(j, (2, 5))

np.real np.imag np.conjugate np.angle:
    f(x + 1j * y)
np.sort_complex:
    f(v)
scipy.special.wofz:
    f(x); f(x + 1j * y); f(40 * x + 20j)
scipy.special.voigt_profile:
    f(3 * x, p, abs(y)); f(x, 0, p); f(x, p, 0)
np.emath.sqrt np.emath.log np.emath.log2 np.emath.log10 np.emath.arcsin np.emath.arccos
np.emath.arctanh:
    f(x + 1j * y)

np.fft.fft np.fft.ifft np.fft.rfft np.fft.irfft np.fft.hfft np.fft.ihfft scipy.fft.fft
scipy.fft.ifft scipy.fft.rfft scipy.fft.irfft scipy.fft.hfft scipy.fft.ihfft:
    f(long); f(t, 5, 1, "ortho"); f(x, 3, norm="forward")
np.fft.fft2 np.fft.ifft2 np.fft.rfft2 np.fft.irfft2 np.fft.fftn np.fft.ifftn np.fft.rfftn
np.fft.irfftn scipy.fft.fft2 scipy.fft.ifft2 scipy.fft.rfft2 scipy.fft.irfft2 scipy.fft.hfft2
scipy.fft.ihfft2 scipy.fft.fftn scipy.fft.ifftn scipy.fft.rfftn scipy.fft.irfftn scipy.fft.hfftn
scipy.fft.ihfftn:
    f(t); f(t, (3, 5), (0, 1), "ortho")
np.fft.fftn:
    f(x, axes=(1, 1)); f(x, axes=())
scipy.fft.fftn:
    f(x, 2, workers=1); f(x, axes=())
scipy.fft.dct scipy.fft.idct scipy.fft.dst scipy.fft.idst:
    f(v); f(x, 1, norm="ortho"); f(x, 3, 6, 0, "ortho"); f(v, 4, norm="forward")
    f(x, 2, orthogonalize=True); f(v, 1, 4)
scipy.fft.dctn scipy.fft.idctn scipy.fft.dstn scipy.fft.idstn:
    f(t); f(t, 3, (2, 5), (2, 1), "ortho"); f(t, axes=())
scipy.fft.fht scipy.fft.ifht:
    f(v, 0.3, 0.5); f(x, 0.4, 1, 0.2, -0.3)
np.fft.fftshift np.fft.ifftshift scipy.fft.fftshift scipy.fft.ifftshift:
    f(t); f(x, 0)

np.reshape:
    f(x, (2, -1)); f(t, (4, 6), "F"); x.reshape(-1)
np.ravel np.transpose np.squeeze np.flip np.flipud np.fliplr np.matrix_transpose np.rot90
np.linalg.matrix_transpose np.atleast_1d np.atleast_2d np.atleast_3d np.unstack np.zeros_like
np.ones_like np.tril np.triu np.diag np.diagflat np.diagonal np.linalg.diagonal np.trace
np.linalg.trace:
    f(x)
np.ravel np.transpose np.flipud np.atleast_2d np.atleast_3d np.unstack np.tril np.triu np.diag:
    f(v)
np.ravel:
    f(t, "F"); t.flatten("F")
np.transpose:
    f(t, (1, 2, 0))
np.squeeze:
    f(x[None, :1], 1)
np.flip np.expand_dims:
    f(t, (0, -1))
np.rot90:
    f(t, -1, (2, 1)); f(x, 2)
np.swapaxes np.moveaxis np.rollaxis:
    f(t, 2, 0); f(t, 0, -1)
np.roll:
    f(x, 5); f(t, (1, -2), (0, 2))
np.broadcast_to:
    f(x, (2, 3, 4))
np.broadcast_arrays:
    f(x, u, 2.0)
np.lib.stride_tricks.sliding_window_view:
    f(x, (2, 3)); f(v, 2)
np.empty_like:
    written(np.copyto, f(x), y)
np.full_like:
    f(x, u); f(v, 2, "f4", shape=(2, 1))
np.tril np.triu np.diag np.diagflat:
    f(x, 1); f(v, -2)
np.tril np.triu:
    f(t, -1)
np.diagonal np.trace:
    f(t, 1, 2, 1); f(x, -5)
np.linalg.diagonal np.linalg.trace:
    f(t, offset=1)
np.split np.array_split:
    f(x, 2, 1); f(v, [1, 3, 9]); f(x, 3)
np.array_split:
    f(v, 3)
np.hsplit np.vsplit np.dsplit:
    f(t, [1]); f(t, 1)
np.concatenate np.stack np.hstack np.vstack np.dstack np.column_stack:
    f([x, y]); f((v, w, n))
np.concatenate np.stack:
    f([x, y], -1, dtype="f8")
np.append:
    f(x, v); f(x, y, 1)
np.block:
    f([[x, m], [u, v[:3]]]); f([v, 1, w])
np.meshgrid:
    f(v, u); f(v, w, u, indexing="ij", sparse=True)
np.tile:
    f(x, 2); f(v, (2, 3)); f(t, (2, 1))
np.repeat:
    f(x, 2); f(x, 3, 0); f(x, [1, 0, 2], 0)
np.resize:
    f(x, (5, 3))
np.delete:
    f(x, 1); f(x, [0, 2], 1); f(v, slice(None, None, 2))
np.insert:
    f(v, 1, 7); f(x, 1, u, 0); f(v, [0, 2], w[:2])
np.pad:
    f(x, 2); f(x, ((1, 0), (2, 3)), constant_values=((1, 2), (3, 4))); f(v, 1, constant_values=u[0])
    f(x, (1, 2), "edge"); f(x, (2, 9), "reflect"); f(x, (5, 1), "symmetric"); f(x, (7, 2), "wrap")
    f(x, 2, "linear_ramp", end_values=(1, -2)); f(x, 1, "maximum"); f(x, 1, "minimum")
    f(x, (1, 2), "mean", stat_length=2); f(x, 1, "median"); f(x, 1, "empty")[1:-1, 1:-1]
    f(b, 1, "mean"); f(b, 1, "reflect", reflect_type="odd")
    f(x, (2, 9), "reflect", reflect_type="odd"); f(v, (7, 2), "symmetric", reflect_type="odd")

np.copyto:
    written(f, x, y[0]); written(f, x, 2, where=b)
np.put:
    written(f, x, k, v); written(f, v, j, w, mode="wrap")
np.putmask:
    written(f, x, x > 0, v)
np.put_along_axis:
    written(f, x, j % 4, y, 1); written(f, x, k[None], 2, 0)
np.fill_diagonal:
    written(f, x, 2); written(f, x.T, v, wrap=True)

np.diff:
    f(x); f(t, 2, 1); f(v, prepend=0, append=w); f(b)
np.ediff1d:
    f(x); f(v, w, w)
np.gradient:
    f(x); f(v, 0.5, edge_order=2); f(x, u.cumsum(), axis=1, edge_order=2); f(v, knots)
    f(v, np.arange(5.0))
np.trapezoid:
    f(x); f(x, u); f(x, y, axis=0); f(v, dx=u[0])
np.interp:
    f(x, knots, v); f(2 * x, knots, v, -5, u[0]); f(3 * x, knots, v, period=4.5); f(0.3, knots, v)
np.convolve np.correlate:
    f(v, u); f(u, v, "full"); f(v, u, "same"); f(u, v, "same"); f(v, w[:2], "valid")
np.linspace:
    f(u[0], u[1]); f(v, w, 4, False, True, axis=1); f(0, x, 1)
np.logspace:
    f(v, 2, 3); f(0, u[0], 4, base=u[1])
np.polyval:
    f(v, x); f([1, 2, 3], x); f(v, 0.5)
np.polyfit:
    f(knots, v, 2); f(u, x.T, 1, w=u)
np.vander:
    f(v); f(v, 3, True)
np.polyder:
    f(v); f(v, 2)
np.polyadd np.polysub:
    f(v, u)

np.outer np.linalg.outer np.inner np.vdot np.kron np.vecdot np.linalg.vecdot:
    f(v, w)
np.outer np.inner np.vdot np.kron np.vecdot:
    f(x, y)
np.kron:
    f(v, t)
np.vecdot np.linalg.vecdot:
    f(t, x, axis=-2)
np.matvec:
    f(t, u); f(ms, v)
np.vecmat:
    f(v, ms)
np.tensordot np.linalg.tensordot:
    f(t, x); f(t, x, axes=([2, 1], [1, 0])); f(v, w, axes=0)
np.cross:
    f(m, x.T[:3]); f(x, y, axis=0); f(t, x.T, 1, axisc=0)
np.linalg.cross:
    f(x, y, axis=0)
np.einsum:
    f("ij,kj,kl->il", x, y, m, optimize="greedy"); f("...ii->...i", ms); f("i,i", v, w)
    f(t, [0, 1, 2], x, [1, 2], [0]); f("ij->", x, dtype="f8"); f("...,...", x, y)
    f("ij,ij->j", x, y, out=u * 1.0)
np.linalg.multi_dot:
    f([m, x, y.T, m]); f([v, ms[0], w]); f([m, x])

np.linalg.solve:
    f(m, x); f(ms, v); f(big, sbig); f(sbig, big); f(big[0], big[1, 0])
np.linalg.inv np.linalg.det np.linalg.slogdet np.linalg.cond np.linalg.matrix_rank:
    f(m); f(ms); f(big)
np.linalg.cond:
    f(m, "fro"); f(ms, 1); f(x, -2)
np.linalg.cholesky:
    f(s); f(sbig); f(s, upper=True)
np.linalg.eigh np.linalg.eigvalsh:
    f(s); f(sbig, "U"); f(m)
np.linalg.eig np.linalg.eigvals:
    f(ms + 0.5j)
np.linalg.qr:
    f(x); f(t.mT); f(x.T, "complete"); f(big, "r")
np.linalg.svd:
    f(x); f(long, False); f(t.mT, full_matrices=False); f(big, compute_uv=False)
np.linalg.svdvals np.linalg.pinv:
    f(t); f(x.T); f(big)
np.linalg.pinv:
    f(x, 1e-5); f(x, rtol=None); f(x.T, 0.6)
np.linalg.lstsq:
    f(x.T, u); f(x, m); f(x, m, 0.6)[0]; f(long.T, long.T[::-1], 1e-6)[0]
np.linalg.matrix_power:
    f(m, 0); f(ms, 5); f(m, -2)
np.linalg.tensorinv:
    f(s[0].reshape(2, 2, 4))
np.linalg.tensorsolve:
    f(s[0].reshape(4, 2, 2), u)
np.linalg.norm:
    f(x); f(t); f(v, 1); f(v, np.inf); f(v, -np.inf); f(v, 0); f(x, 3, 1, True); f(x, "nuc")
    f(x, 2); f(x, -2); f(x, 1); f(t, -np.inf, (2, 0), True); f(t, "fro", (1, 2))
    f(v, np.float64(3))
np.linalg.vector_norm:
    f(t); f(t, axis=(0, 2), keepdims=True, ord=1.5)
np.linalg.matrix_norm:
    f(t); f(t, ord=np.inf, keepdims=True)
"""

# Their shapes or dtypes depend on values, so they cannot be mapped.
RAGGED_TABLE = """
np.nonzero np.flatnonzero np.argwhere np.where:
    f(x > 0); f(x * b)
np.emath.sqrt np.emath.log np.emath.log2 np.emath.log10 np.emath.arcsin np.emath.arccos:
    f(x); f(p)
np.emath.logn:
    f(x, y); f(p, x)
np.emath.power:
    f(x, y); f(p, 2 * j - 5)
np.linalg.eig np.linalg.eigvals:
    f(ms); f(s)
np.roots:
    f(v); f(np.concatenate([[0], v, [0]]))
np.real_if_close:
    f(x + 0j)
np.compress:
    f(v[:3] > 0, x, 0); x.compress([True, False, True])
np.extract:
    f(x > 0, y)
np.unique:
    f(x); f(np.rint(x), True, True, True); f(i % 2, axis=1, return_counts=True)
np.bincount:
    f(n); f(n, v, 2)
np.repeat:
    f(v, n); f(x, n[:3], 0); f(v, n[0])
np.unique_counts np.unique_inverse np.unique_all:
    f(i); f(np.rint(x))
np.union1d np.intersect1d np.setdiff1d np.setxor1d:
    f(i, j); f(np.rint(x), np.rint(v))
np.intersect1d:
    f(i, j, return_indices=True)
np.isin:
    f(np.rint(9 * x), np.rint(9 * long))
np.trim_zeros:
    f(v * (v > 0)); f(v * (v > 0), "b")
np.delete:
    f(v, k); f(x, k[0], 1); f(v, w > 0)
np.insert:
    f(v, k, u); f(x, k[0], v[:3], 1); f(v, k, 1.5)
np.place:
    written(f, x, y > 0, v)
np.split:
    f(v, np.sort(n[:2]))
np.linspace:
    f(v[0], 2, n[0])
np.ix_:
    f(v > 0, k)
np.lexsort:
    f((x, b)); f((v, n))
np.histogram:
    f(x, knots); f(x, 4); f(x, 3, (-1, 1.5), weights=y); f(v, knots, density=True)
np.histogram_bin_edges:
    f(x, 3); f(x, knots)
np.histogram2d:
    f(v, w, 3); f(v, w, [knots, knots], weights=v)
"""


def written(function, array, *args, **kwargs):
    """A copy of the array, after a function has written into it."""
    array = array.copy()
    function(array, *args, **kwargs)
    return array


class Sample(NamedTuple):
    name: str
    call: str
    is_ragged: bool

    def __repr__(self):
        return re.sub(r"\bf\b(?=[(,])", self.name, self.call)

    @property
    def operands(self):
        names = compile(self.call, "", "eval").co_names
        return {name: x for name, x in (VARIED | FIXED).items() if name in names}

    @property
    def function(self):
        """It has a source, so that calls of SciPy's own Python can be followed eagerly too."""
        source = f"function = lambda {', '.join(self.operands)}: {self!r}\n"
        file = f"<sample {source[11:-1]}>"
        linecache.cache[file] = len(source), None, [source], file
        names = {"np": np, "scipy": scipy, "written": written, "__name__": "samples"}
        exec(compile(source, file, "exec"), names)
        return names["function"]


def _parsed(table, is_ragged):
    for names, calls in re.findall(r"^(\S[^:]+):\n((?:    .+\n)+)", table, re.MULTILINE):
        for name in names.split():
            for call in re.split(r"[;\n]", calls.strip()):
                yield Sample(name, call.strip(), is_ragged)


SAMPLES = [*_parsed(TABLE, is_ragged=False), *_parsed(RAGGED_TABLE, is_ragged=True)]


def _with_nan(x):
    x = x.copy()
    x.flat[x.size // 3] = np.nan
    return x


def _turned(x):
    """A symmetric matrix becomes Hermitian."""
    y = np.sin(37 * x)
    is_symmetric = x.ndim > 1 and np.array_equal(x, x.mT)
    return x + 0.5j * (np.triu(y, 1) - np.tril(y, -1) if is_symmetric else y)


# What becomes of a varied operand.
VARIANTS = {
    "float64": lambda x: x,
    "float32": lambda x: x.astype("f4"),
    "integer": lambda x: np.rint(3 * x).astype("i8"),
    "empty": lambda x: x[:0],
    "0-d": lambda x: np.array(x.flat[0]),
    "NaN": _with_nan,
    "complex128": _turned,
    "complex64": lambda x: _turned(x).astype("c8"),
}
