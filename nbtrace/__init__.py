"""Fast gradients of plain NumPy code, compiled into fused, vectorised, threaded kernels."""

from nbtrace import ir, optim, passes
from nbtrace.core.errors import DeviceError, Error, FallbackWarning, TraceError, TraceMismatchError
from nbtrace.frontend.control import scan
from nbtrace.frontend.conversion import tensor
from nbtrace.frontend.custom import Function, checkpoint, debug_print
from nbtrace.frontend.gradient_check import check_grads
from nbtrace.frontend.manager import GradManager, no_grad
from nbtrace.frontend.tensor import Tensor, parameters
from nbtrace.frontend.tracing import partial_trace, trace
from nbtrace.frontend.transforms import grad, stop_gradient, value_and_grad, vjp
from nbtrace.runtime.threads import get_num_threads, set_num_threads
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
    "debug_print",
    "get_num_threads",
    "grad",
    "inspect",
    "ir",
    "no_grad",
    "optim",
    "parameters",
    "partial_trace",
    "passes",
    "scan",
    "set_num_threads",
    "stop_gradient",
    "tensor",
    "trace",
    "value_and_grad",
    "vjp",
]
