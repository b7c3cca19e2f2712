"""Every way to take a derivative, beside central differences of the plain function."""

import numpy as np

import nbtrace as nt


def differences(f, x, order=1):
    """Extrapolated from two steps, so that a term like `abs(x) ** 3` leaves no error."""

    def central(x, order, h):
        if order == 0:
            return np.asarray(f(x.copy()), float)
        steps = np.eye(x.size).reshape(-1, *x.shape) * h
        slopes = [central(x + s, order - 1, h) - central(x - s, order - 1, h) for s in steps]
        return np.stack(slopes, -1).reshape(slopes[0].shape + x.shape) / (2 * h)

    h = 1e-6 if order == 1 else 2e-4
    return 2 * central(x, order, h) - central(x, order, 2 * h)


def by_tangents(f):
    def jacobian(x):
        columns = nt.vmap(lambda v: nt.jvp(f, (x,), (v,))[1])(np.eye(x.size).reshape(-1, *x.shape))
        return np.moveaxis(columns, 0, -1).reshape(columns.shape[1:] + x.shape)

    return jacobian


def by_transposing(f):
    """With more results than arguments, `jacobian` transposes the pullback."""
    return lambda x: nt.jacobian(lambda x: f(x) * np.ones(x.size + 1))(x)[0]


def interpreted(f):
    return nt.trace(f, backend="numpy")


FIRST = {
    "reverse": nt.grad,
    "reverse, compiled": lambda f: nt.trace(nt.grad(f)),
    "a traced call on a tape": lambda f: nt.grad(interpreted(f)),
    "forward": by_tangents,
    "forward, traced": lambda f: interpreted(by_tangents(f)),
    "transposed": by_transposing,
}
SECOND = {
    "hessian": nt.hessian,
    "hessian, traced": lambda f: interpreted(nt.hessian(f)),
    "reverse twice": lambda f: nt.jacobian(nt.grad(f)),
}


def derivatives(f, x, order=1):
    with np.errstate(all="ignore"):
        return {
            name: way(f)(np.array(x, float)) for name, way in (FIRST, SECOND)[order - 1].items()
        }


def assert_right(f, x, order=1, truth=None, or_nan=False):
    """`f` is a scalar function of one array."""
    with np.errstate(all="ignore"):
        truth = differences(f, np.array(x, float), order) if truth is None else np.array(truth)
    assert np.isfinite(truth).all()
    room = (1e-6, 1e-4)[order - 1] * (1 + abs(truth).max())
    wrong = {
        name: got
        for name, got in derivatives(f, x, order).items()
        if not np.all((abs(got - truth) < room) | (np.isnan(got) & or_nan))
    }
    assert not wrong, f"not {truth.tolist()}: {[(k, v.tolist()) for k, v in wrong.items()]}"
