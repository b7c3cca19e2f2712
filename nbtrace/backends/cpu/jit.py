"""Turn LLVM IR into machine code that numba runs. Every private numba interface used is here.

Modules are optimised by a short pipeline, since their vectors are already explicit, and loaded
into numba's execution engine for the CPU that numba targets (so `NUMBA_CPU_NAME` applies). One
`nogil` numba function enters them all.
"""

import functools
import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import llvmlite.binding as llvm
import numba
from llvmlite import ir
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from nbtrace.backends.cpu.assembler import Module

if hasattr(os, "register_at_fork"):
    # A child forked in the middle of another thread's compile would inherit a held lock.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


@dataclass(frozen=True)
class Machine:
    """A CPU to generate code for, in LLVM's terms."""

    triple: str
    name: str
    features: str

    def _has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def vector_bytes(self) -> int:
        return 64 if self._has("avx512f") else 32 if self._has("avx") else 16

    @property
    def vector_registers(self) -> int:
        return 32 if self._has("avx512f") or self.is_arm else 16

    @property
    def has_fma(self) -> bool:
        return self._has("fma") or self.is_arm


@functools.cache
def host() -> Machine:
    with global_compiler_lock:
        return Machine(*cpu_target.target_context.codegen().magic_tuple())


@functools.cache
def _target_machine(machine: Machine) -> Any:
    # numba's own machine uses the large code model, which spends an instruction and a register
    # on the address of each polynomial coefficient.
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(machine.triple).create_target_machine(
        machine.name, machine.features, opt=2, reloc="pic", codemodel="small", jit=True
    )


def _optimise(text: str, machine: Machine) -> Any:
    target = _target_machine(machine)
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(target.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    builder = llvm.create_pass_builder(target, options)
    builder.getModulePassManager().run(module, builder)
    return module


def listings(module: Module, machine: Machine) -> tuple[str, str]:
    """The optimised LLVM IR and the assembly of a module."""
    with global_compiler_lock:
        optimised = _optimise(str(module), machine)
        return str(optimised), _target_machine(machine).emit_assembly(optimised)


_loaded: set[str] = set()


def load(module: Module, *exports: str) -> list[int]:
    """Compile a module for this CPU, and return the addresses of its exported functions.

    Loaded code is never freed, so equal modules share theirs.
    """
    text = str(module)
    prefix = f"nbtrace_{hashlib.sha256(text.encode()).hexdigest()[:32]}_"
    with global_compiler_lock:
        engine = cpu_target.target_context.codegen()._engine._ee
        if prefix not in _loaded:
            for name in exports:
                text = text.replace(f"@{name}(", f"@{prefix}{name}(")
            code = _target_machine(host()).emit_object(_optimise(text, host()))
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
            _loaded.add(prefix)
        return [engine.get_function_address(prefix + name) for name in exports]


@intrinsic
def _call_address(typing_context: Any, address: Any, first: Any, second: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = ir.IntType(64)
        callee = builder.inttoptr(arguments[0], ir.FunctionType(word, [word, word]).as_pointer())
        return builder.call(callee, arguments[1:])

    return numba.int64(numba.int64, numba.int64, numba.int64), generate


@functools.cache
def entry() -> Callable[[int, int, int], int]:
    """`entry()(address, a, b)` calls the `i64 (ptr, ptr)` function there, without the GIL."""

    @numba.njit("int64(int64, int64, int64)", nogil=True, no_cfunc_wrapper=True)
    def enter(address: int, first: int, second: int) -> int:
        return _call_address(address, first, second)

    return enter.overloads[enter.signatures[0]].entry_point
