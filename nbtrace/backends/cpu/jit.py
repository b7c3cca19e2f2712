"""Turn LLVM IR into machine code that numba runs. Every private numba interface used is here.

A module is compiled by numba's LLVM, for the CPU that numba targets (so `NUMBA_CPU_NAME` applies),
and one `nogil` numba function enters them all. It does not go through numba's own optimiser: with
the vectors already explicit, that takes several times as long and gives code that is no faster.
"""

import contextlib
import functools
import hashlib
import importlib
import itertools
import mmap
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import llvmlite
import llvmlite.binding as llvm
from llvmlite import ir

from nbtrace.backends import disk_cache
from nbtrace.backends.cpu.assembler import Module
from nbtrace.core import forking
from nbtrace.core.thread_count import get_num_threads
from nbtrace.core.threaded import for_each


@functools.cache
def _numba() -> Any:
    """It is imported when it is first needed: that takes a while, and imports SciPy."""
    numba = importlib.import_module("numba")
    forking.hold_across_forks(numba.core.compiler_lock.global_compiler_lock)
    return numba


# More than LLVM takes for one part of a module, or numba for its start.
HEADROOM_BYTES = 128 << 20


def _require_headroom() -> None:
    """LLVM aborts the process if an allocation fails."""
    try:
        mmap.mmap(-1, HEADROOM_BYTES).close()
    except OSError:
        raise MemoryError(f"compiling needs {HEADROOM_BYTES >> 20} MB of free memory") from None


@contextlib.contextmanager
def _compiler_lock() -> Iterator[None]:
    _require_headroom()
    with forking.compiling, _numba().core.compiler_lock.global_compiler_lock:
        _require_headroom()
        yield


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
    def has_avx512(self) -> bool:
        return self._has("avx512f")

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has_avx512 else 32 if self._has("avx") else 16

    @property
    def vector_registers(self) -> int:
        return 32 if self.has_avx512 or self.is_arm else 16

    @property
    def has_fma(self) -> bool:
        return self._has("fma") or self.is_arm

    def new_module(self) -> Module:
        return Module(self.has_fma, self.has_avx512)


@functools.cache
def host() -> Machine:
    with _compiler_lock():
        return Machine(*_numba().core.registry.cpu_target.target_context.codegen().magic_tuple())


# numba's own machine uses the large code model, which spends an instruction and a register on the
# address of each polynomial coefficient. The small one needs a linker that keeps a module's code
# and constants together, as JITLink does; llvmlite has that everywhere but on Windows.
_LINKS_COMPACTLY = sys.platform != "win32"

_OPTIONS = {"passes": 1, "code generation": 2, "compact": _LINKS_COMPACTLY}


def _target_machine(machine: Machine) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    model = {"reloc": "pic", "codemodel": "small"} if _LINKS_COMPACTLY else {}
    target = llvm.Target.from_triple(machine.triple)
    level = _OPTIONS["code generation"]
    return target.create_target_machine(machine.name, machine.features, level, jit=True, **model)


@functools.cache
def _engine() -> Any:
    return llvm.create_lljit_compiler(_target_machine(host()), use_jit_link=_LINKS_COMPACTLY)


def _optimise(text: str, target: Any) -> Any:
    # The global context never frees its constants, and cannot be shared between threads.
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple, module.data_layout = target.triple, str(target.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=_OPTIONS["passes"])
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    builder = llvm.create_pass_builder(target, options)
    passes = builder.getModulePassManager()
    passes.run(module, builder)
    # llvmlite's own `close` misses this method, by the order of its base classes, and so leaks.
    llvm.newpassmanagers.NewPassManager._dispose(passes)
    passes.detach()
    return module


def listings(module: Module, machine: Machine) -> tuple[str, str]:
    """The optimised LLVM IR and the assembly of a module."""
    with _compiler_lock():
        optimised = _optimise(str(module), target := _target_machine(machine))
        return str(optimised), target.emit_assembly(optimised)


@dataclass(frozen=True, eq=False)
class Loaded:
    """Machine code, which stays in this process for as long as this object is referred to.

    `library[name]` is the address of an exported function.
    """

    library: Any
    is_from_disk: bool


_loaded: weakref.WeakValueDictionary[str, Loaded] = weakref.WeakValueDictionary()
_recent: deque[Loaded] = deque(maxlen=16)  # a function may be dropped, and soon be made again
_for_good: list[Loaded] = []
_serials = itertools.count()  # an interrupted link may have taken its name

# Nothing can interrupt LLVM, so it gets no more at a time than takes it about a tenth of a second.
MOST_INSTRUCTIONS_AT_ONCE = 2_000

# Each needs memory of its own, and the Python between LLVM's steps takes turns.
MOST_COMPILING_THREADS = 4


def _key(text: str) -> str:
    """All that decides the code: the IR, which names no source line, the CPU, and LLVM."""
    decisive = host(), llvmlite.__version__, llvm.llvm_version_info, _OPTIONS, text
    return hashlib.sha256(repr(decisive).encode()).hexdigest()


def load_for_good(module: Module) -> Any:
    """The library of a module whose addresses anything may keep."""
    _for_good.append(loaded := load(module))
    return loaded.library


def load(module: Module) -> Loaded:
    """Compile a module for this CPU, unless that was done before, here or in another process."""
    parts = {_key(text): text for text in module.parts(MOST_INSTRUCTIONS_AT_ONCE)}
    key = hashlib.sha256("".join(parts).encode()).hexdigest()
    with _compiler_lock():
        if (loaded := _loaded.get(key)) is None:
            objects = {part: disk_cache.read(part) for part in parts}
            missing = {part: text for part, text in parts.items() if objects[part] is None}
            library = llvm.JITLibraryBuilder().add_current_process()
            for code in (objects | _compiled(missing)).values():
                library.add_object_img(code)
            for name, address in module.imports.items():
                library.import_symbol(name, address)
            for function in module.functions.values():
                if function.exported:
                    library.export_symbol(function.name)
            linked = library.link(_engine(), f"library{next(_serials)}")
            _loaded[key] = loaded = Loaded(linked, is_from_disk=not missing)
            _recent.append(loaded)
        return loaded


def _compiled(texts: dict[str, str]) -> dict[str, bytes]:
    """The object code of some parts, by their keys in the disk cache."""
    objects, machine = {}, host()

    def compile_part(key: str) -> None:
        _require_headroom()
        target = _target_machine(machine)
        objects[key] = target.emit_object(_optimise(texts[key], target))

    with _without_llvmlites_lock():
        longest_first = sorted(texts, key=lambda key: -len(texts[key]))
        for_each(compile_part, longest_first, min(get_num_threads(), MOST_COMPILING_THREADS))
    for key, code in objects.items():
        disk_cache.write(key, code)
    return objects


@contextlib.contextmanager
def _without_llvmlites_lock() -> Iterator[None]:
    """llvmlite makes one call at a time. LLVM needs that only within one context and target."""
    library = llvm.ffi.lib
    long_calls = library.LLVMPY_RunNewModulePassManager, library.LLVMPY_TargetMachineEmitToMemory
    try:
        for call in long_calls:
            call._lock = contextlib.nullcontext()
        yield
    finally:
        for call in long_calls:
            call._lock = library._lock


def _call_address(typing_context: Any, address: Any, first: Any, second: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = ir.IntType(64)
        callee = builder.inttoptr(arguments[0], ir.FunctionType(word, [word, word]).as_pointer())
        return builder.call(callee, arguments[1:])

    word = _numba().int64
    return word(word, word, word), generate


@functools.cache
def entry() -> Callable[[int, int, int], int]:
    """`entry()(address, a, b)` calls the `i64 (ptr, ptr)` function there, without the GIL."""

    def enter(address: int, first: int, second: int) -> int:
        return call_address(address, first, second)

    with _compiler_lock():
        call_address = _numba().extending.intrinsic(_call_address)
        # `njit` would give back the plain function under NUMBA_DISABLE_JIT.
        options = {"nopython": True, "nogil": True, "no_cfunc_wrapper": True}
        dispatcher = _numba().core.registry.CPUDispatcher(enter, targetoptions=options)
        return dispatcher.compile("int64(int64, int64, int64)")
