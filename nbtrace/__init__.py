"""Fast gradients of plain NumPy code, compiled into fused, vectorised, threaded kernels."""

from nbtrace import ir, passes
from nbtrace.core.errors import Error, TraceError
from nbtrace.frontend.control import scan
from nbtrace.frontend.gradient_check import check_grads
from nbtrace.frontend.tracing import trace
from nbtrace.frontend.transforms import grad, stop_gradient, value_and_grad, vjp
from nbtrace.runtime.threads import get_num_threads, set_num_threads
from nbtrace.tools.report import inspect

__all__ = [
    "Error",
    "TraceError",
    "check_grads",
    "get_num_threads",
    "grad",
    "inspect",
    "ir",
    "passes",
    "scan",
    "set_num_threads",
    "stop_gradient",
    "trace",
    "value_and_grad",
    "vjp",
]
