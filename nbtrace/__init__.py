"""Fast gradients of plain NumPy code, compiled into fused, vectorised, threaded kernels."""

from nbtrace import distributed, ir, optim, passes
from nbtrace.core.errors import DeviceError, Error, FallbackWarning, TraceError, TraceMismatchError
from nbtrace.frontend.branches import cond
from nbtrace.frontend.control import fori_loop, scan, while_loop
from nbtrace.frontend.conversion import tensor
from nbtrace.frontend.custom import Function, checkpoint, debug_print
from nbtrace.frontend.gradient_check import check_grads
from nbtrace.frontend.jacobians import hessian, hvp, jacobian
from nbtrace.frontend.manager import GradManager, no_grad
from nbtrace.frontend.mapping import vmap
from nbtrace.frontend.registry import register
from nbtrace.frontend.tensor import Tensor, parameters
from nbtrace.frontend.tracing import partial_trace, trace
from nbtrace.frontend.transforms import grad, jvp, stop_gradient, value_and_grad, vjp
from nbtrace.runtime.threads import get_num_threads, set_num_threads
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
    "scan",
    "set_num_threads",
    "stop_gradient",
    "tensor",
    "to_numba",
    "to_torch",
    "trace",
    "value_and_grad",
    "vjp",
    "vmap",
    "while_loop",
]
