"""nbtrace and its peers, each in its best form.

JAX gets `lax.scan` and its own convolution, and PyTorch its fused operators. Each gets its own
array type, with no conversion in the timed part. A system is imported only when it is used.
"""

import numpy as np


class Namespace:
    """An array module with some names replaced or added."""

    native = conv2d = None

    def __init__(self, module, **extra):
        self.module = module
        vars(self).update(extra)

    def __getattr__(self, name):
        return getattr(self.module, name)

    @staticmethod
    def to_index(x):
        return x.astype(int)


def python_scan(stack):
    def scan(step, carry, xs):
        ys = []
        for i in range(xs.shape[0]):
            carry, y = step(carry, xs[i])
            ys.append(y)
        return carry, stack(ys)

    return scan


def plain_numpy(scan=None):
    from scipy.special import erf

    scan = scan or python_scan(np.stack)
    return Namespace(np, erf=erf, scan=scan, windows=np.lib.stride_tricks.sliding_window_view)


# A system turns a workload into `at`, and `at(params)` is the call to time.


def on_nbtrace(build):
    import nbtrace as nt

    loss, _, data = build(plain_numpy(nt.scan))
    step = nt.trace(nt.value_and_grad(loss))
    return lambda params: lambda: step(params, *data)


def jax_step(build):
    """A workload's compiled value and gradient, and its data on JAX's device."""
    import jax
    import jax.scipy.special

    jax.config.update("jax_enable_x64", True)

    def conv2d(x, w):
        layout = ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(x, w, (1, 1), "VALID", dimension_numbers=layout)

    xp = Namespace(jax.numpy, erf=jax.scipy.special.erf, scan=jax.lax.scan, conv2d=conv2d)
    loss, _, data = build(xp)
    return jax.jit(jax.value_and_grad(loss)), jax.device_put(data)


def on_jax(build):
    import jax

    step, data = jax_step(build)

    def at(params):
        params = jax.device_put(params)

        def call():
            result = step(params, *data)
            result[0].block_until_ready()
            return result

        return call

    return at


def to_torch(array, double=False):
    import torch

    return torch.from_numpy(array.astype("f8") if double and array.dtype == "f4" else array)


def torch_problem(build, native, double=False):
    """A workload's loss, parameters and data in PyTorch, with its fused operators if `native`."""
    import torch
    import torch.nn.functional as functional

    def conv2d(x, w):
        return functional.conv2d(x.permute(0, 3, 1, 2), w.permute(3, 2, 0, 1)).permute(0, 2, 3, 1)

    xp = Namespace(torch, scan=python_scan(torch.stack), maximum=torch.clamp_min, conv2d=conv2d)
    xp.native, xp.to_index = functional if native else None, torch.Tensor.long
    loss, params, data = build(xp)
    return loss, *([to_torch(array, double) for array in arrays] for arrays in (params, data))


def on_torch(build, compiled=False, native=True, double=False):
    import torch

    loss, _, data = torch_problem(build, native, double)
    loss = torch.compile(loss, fullgraph=True, dynamic=False) if compiled else loss

    def at(params):
        params = [to_torch(p, double).requires_grad_() for p in params]

        def call():
            value = loss(params, *data)
            return value.detach(), torch.autograd.grad(value, params)

        return call

    return at


SYSTEMS = {
    "nbtrace": on_nbtrace,
    "jax": on_jax,
    "torch.compile": lambda build: on_torch(build, compiled=True),
    "torch.compile-plain": lambda build: on_torch(build, compiled=True, native=False),
    "torch": on_torch,
}
