"""Fast gradients of plain NumPy code, compiled into fused, vectorised, threaded kernels."""

from nbtrace import distributed, ir, optim, passes
from nbtrace.core.errors import DeviceError, Error, FallbackWarning, TraceError, TraceMismatchError
from nbtrace.core.thread_count import get_num_threads
from nbtrace.frontend.calls.hooks import register
from nbtrace.frontend.jit.checkpoints import checkpoint
from nbtrace.frontend.jit.traced import partial_trace, trace
from nbtrace.frontend.tracers.tensor import Tensor, parameters
from nbtrace.frontend.tracers.values import tensor
from nbtrace.frontend.transforms.branches import cond
from nbtrace.frontend.transforms.custom import Function, debug_print
from nbtrace.frontend.transforms.derivatives import grad, jvp, stop_gradient, value_and_grad, vjp
from nbtrace.frontend.transforms.gradient_check import check_grads
from nbtrace.frontend.transforms.implicit import implicit
from nbtrace.frontend.transforms.jacobians import hessian, hvp, jacobian
from nbtrace.frontend.transforms.loops import fori_loop, scan, while_loop
from nbtrace.frontend.transforms.manager import GradManager, no_grad
from nbtrace.frontend.transforms.mapping import vmap
from nbtrace.runtime.devices import synchronize
from nbtrace.runtime.memory import release_memory
from nbtrace.runtime.threads import set_num_threads
from nbtrace.tools.bridges.numba import to_numba
from nbtrace.tools.bridges.torch import to_torch
from nbtrace.tools.debugger import debug
from nbtrace.tools.profiler import profile
from nbtrace.tools.report import inspect

__all__ = [
    "DeviceError",
    "Error",
    "FallbackWarning",
    "Function",
    "GradManager",
    "Tensor",
    "TraceError",
    "TraceMismatchError",
    "check_grads",
    "checkpoint",
    "cond",
    "debug",
    "debug_print",
    "distributed",
    "fori_loop",
    "get_num_threads",
    "grad",
    "hessian",
    "hvp",
    "implicit",
    "inspect",
    "ir",
    "jacobian",
    "jvp",
    "no_grad",
    "optim",
    "parameters",
    "partial_trace",
    "passes",
    "profile",
    "register",
    "release_memory",
    "scan",
    "set_num_threads",
    "stop_gradient",
    "synchronize",
    "tensor",
    "to_numba",
    "to_torch",
    "trace",
    "value_and_grad",
    "vjp",
    "vmap",
    "while_loop",
]
