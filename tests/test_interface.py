"""What is exported stays for good. A line may be added here, or gain an argument with a default."""

import functools
import inspect
import re
from pathlib import Path

import nbtrace as nt

SIGNATURES = """
trace(fn=None, *, backend='auto', opt_level=2, passes=None, dynamic=None, fallback=False,
    check=False, capture_as_const=False, trace_gmcallback=False, memory_budget=None,
    cuda_graph=False)
partial_trace(fn=None, **options)
grad(fn, argnums=0, has_aux=False)
value_and_grad(fn, argnums=0, has_aux=False)
vjp(fn, *args)
jvp(fn, args, tangents)
jacobian(fn, argnums=0, sparse=False)
hessian(fn, argnums=0, sparse=False)
implicit(solve, residual)
hvp(fn)
vmap(fn, in_axes=0, out_axes=0)
stop_gradient(x)
checkpoint(fn)
check_grads(fn, args, order=1)
Function()
register(foreign)
debug_print(fmt, *values)
scan(step, init, xs=None, length=None, reverse=False)
fori_loop(lo, hi, body, init)
while_loop(test, body, init)
cond(pred, if_true, if_false, *operands)
tensor(data, dtype=None, device='cpu')
Tensor.detach(self)
Tensor.item(self, *index)
Tensor.numpy(self)
Tensor.to(self, device)
GradManager(name=None)
GradManager.attach(self, tensors, callbacks=None)
GradManager.backward(self, y, dy=None)
GradManager.backward_closure(self, ys)
GradManager.is_attached_to(self, t)
GradManager.record(self)
GradManager.release(self)
GradManager.resume(self)
GradManager.suppress(self)
no_grad()
parameters(obj)
optim.SGD(params, lr, momentum=0.0, weight_decay=0.0)
optim.SGD.step(self)
optim.SGD.zero_grad(self)
optim.SGD.state_dict(self)
optim.SGD.load_state_dict(self, state_dict)
optim.AdamW(params, lr=0.001, betas=(0.9, 0.999), eps=1e-08, weight_decay=0.01)
inspect(fn, *, wrt=None, **trace_options)
profile()
debug(nans=False, checksums=None)
passes.default_pipeline()
ir.Builder.emit(self, op, /, *operands, **attrs)
ir.literal(value)
ir.match(value, pattern)
ir.rewrite(graph, rule)
to_numba(fn, *example_args)
to_torch(fn)
distributed.allreduce(comm=None, op='mean')
distributed.broadcast(tensors, comm=None)
set_num_threads(n)
get_num_threads()
release_memory()
synchronize()
"""
PINNED = dict(re.findall(r"^([\w.]+)(\(.*\))$", SIGNATURES.replace("\n   ", ""), re.MULTILINE))

# Classes whose instances users get, but do not make.
GIVEN = {"Tensor", "ir.Builder", "ir.Graph", "ir.Node", "ir.Value"}
ERRORS = {"Error", "TraceError", "TraceMismatchError", "DeviceError", "FallbackWarning"}


def exported(module=nt, prefix=""):
    for name in module.__all__:
        thing = getattr(module, name)
        yield from exported(thing, f"{name}.") if inspect.ismodule(thing) else [prefix + name]


def test_signatures():
    def plain(name):
        signature = inspect.signature(functools.reduce(getattr, name.split("."), nt))
        parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
        return str(inspect.Signature(parameters))

    assert {name: plain(name) for name in PINNED} == PINNED


def test_exactly_these_names_are_exported():
    methods = {name for name in PINNED if re.search(r"[A-Z]\w*\.", name)}
    assert {*exported()} == ({*PINNED} - methods) | GIVEN | ERRORS


def test_the_manual_has_each_name_and_no_other():
    manual = (Path(__file__).parents[1] / "docs/api.md").read_text()
    assert {*re.findall(r"`nt\.(\w+)", manual)} == {*nt.__all__}
    last_names = (name.rpartition(".")[2] for name in [*PINNED, *exported()])
    assert [name for name in last_names if not re.search(rf"[`.]{name}\b", manual)] == []
