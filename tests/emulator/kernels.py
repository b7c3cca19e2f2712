"""Compile the NVVM IR that numba-cuda gives to NVIDIA's compiler, for the host instead.

Special registers, barriers and shuffles become calls into `threads.c`, every access is reported to
it, and the C library's maths stands in for libdevice.
"""

import ctypes
import functools
import itertools
import re
import subprocess
import tempfile
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np

READ, WRITE, ATOMIC = range(3)

_SUPPORT = """
declare i32 @emulated_thread()
declare i32 @emulated_block()
declare void @emulated_barrier(i32)
declare i32 @emulated_shuffle(i32, i32, i32)
declare void @emulated_access(ptr, i32)
define {i32, i1} @shuffle(i32 %place, i32 %value, i32 %lanes) {
  %other = call i32 @emulated_shuffle(i32 %place, i32 %value, i32 %lanes)
  %pair = insertvalue {i32, i1} {i32 0, i1 true}, i32 %other, 0
  ret {i32, i1} %pair
}
"""

_NAME = r'%"[^"]+"'
_SCALAR = r"(?:float|double|i\d+)"
_ACCESSES = {
    READ: rf"= load {_SCALAR}, {_SCALAR}\* ({_NAME})",
    WRITE: rf"^ *store {_SCALAR} [^,]+, {_SCALAR}\* ({_NAME})",
    ATOMIC: rf"= (?:cmpxchg|atomicrmw \w+) {_SCALAR}\* ({_NAME})",
}

# By the name of a kernel's entry.
nvvm_ir = {}


def shared_library(source, soname):
    """Build one of this folder's C files and load it, so that it is found under that name."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, soname)
        options = ["-O2", "-shared", "-fPIC", f"-Wl,-soname,{soname}", "-o", path]
        subprocess.run(["cc", *options, Path(__file__).with_name(source)], check=True)
        return ctypes.CDLL(str(path))


@functools.cache
def record_nvvm_ir():
    from numba.cuda.cudadrv import nvvm

    compile_ir = nvvm.compile_ir

    def recording(modules, **options):
        (text,) = [modules] if isinstance(modules, str) else modules
        nvvm_ir[re.search(r'define void @"([^"]+)"', text)[1]] = text
        return compile_ir(modules, **options)

    nvvm.compile_ir = recording


@functools.cache
def _threads():
    library = shared_library("threads.c", "libemulated.so")
    pointer, integer = ctypes.c_void_p, ctypes.c_int
    library.emulated_launch.argtypes = [pointer, pointer, *[integer] * 3, pointer, integer]
    library.emulated_launch.restype = ctypes.c_char_p
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return library


def _for_host(text):
    places = itertools.count(1)
    call, arguments = r'call [^@]*@"llvm\.nvvm\.', r"\((\S+ [^,]+), (\S+ [^,)]+)\)"
    for pattern, replacement in [
        (
            r'^(target |@"llvm\.used|!nvvm|![0-9]+ = !\{ void|'
            r'declare .*"(llvm\.nvvm|__nv_(.mul|\w+_as_))).*',
            "",
        ),
        (r" ?addrspace\(\d\)", ""),
        ("addrspacecast", "bitcast"),
        (rf'{call}read\.ptx\.sreg\.tid\.x"\(\)', "call i32 @emulated_thread()"),
        (rf'{call}read\.ptx\.sreg\.ctaid\.x"\(\)', "call i32 @emulated_block()"),
        (rf'{call}read\.ptx\.sreg\.\w+\.[yz]"\(\)', "add i32 0, 0"),
        (rf'{call}barrier0"\(\)', lambda _: f"call void @emulated_barrier(i32 {next(places)})"),
        (
            rf'{call}shfl\.sync\.i32"\([^,]+, i32 3, ([^,]+, [^,]+), i32 31\)',
            lambda found: f"call {{i32, i1}} @shuffle(i32 {next(places)}, {found[1]})",
        ),
        (rf'{call}atomic\.load\.add\.[\w.]+"{arguments}', r"atomicrmw fadd \1, \2 monotonic"),
        (r'call \w+ @"__nv_.mul_rn"\((\w+ [^,]+), \w+ ([^)]+)\)', r"fmul \1, \2"),
        (r'call (\w+) @"__nv_\w+_as_\w+"\(([^)]+)\)', r"bitcast \2 to \1"),
        ('"__nv_', '"'),
    ]:
        text = re.sub(pattern, replacement, text, flags=re.MULTILINE)
    variables, lines = set(re.findall(rf"({_NAME}) = alloca", text)), []
    for line in text.splitlines():
        for access, pattern in _ACCESSES.items():
            if (found := re.search(pattern, line)) and found[1] not in variables:
                lines.append(f"call void @emulated_access(ptr {found[1]}, i32 {access})")
        lines.append(line)
    return "\n".join(lines) + _SUPPORT


class HostKernel:
    def __init__(self, name):
        library, libm, text = _threads(), ctypes.CDLL("libm.so.6"), _for_host(nvvm_ir[name])
        parameters = re.search(r'define void @"[^"]+"\((.*)\)', text)[1].split(", ")
        types = ["ptr" if "*" in parameter else "i64" for parameter in parameters if parameter]
        self.words = len(types)
        text += "define void @entry(ptr %words) {\n"
        for i, type in enumerate(types):
            text += f"%at{i} = getelementptr i64, ptr %words, i64 {i}\n"
            text += f"%word{i} = load {type}, ptr %at{i}\n"
        listed = ", ".join(f"{type} %word{i}" for i, type in enumerate(types))
        module = llvm.parse_assembly(f'{text}call void @"{name}"({listed})\nret void\n}}')
        module.verify()
        for function in module.functions:
            if function.is_declaration and not function.name.startswith("llvm."):
                source = library if function.name.startswith("emulated") else libm
                address = ctypes.cast(source[function.name], ctypes.c_void_p).value
                function.name = f"emulator_{function.name}"  # the process has one table of names
                llvm.add_symbol(function.name, address)
        machine = llvm.Target.from_default_triple().create_target_machine(opt=0, jit=True)
        self._engine = engine = llvm.create_mcjit_compiler(module, machine)
        self._entry = engine.get_function_address("entry")
        arrays = re.findall(
            r'@"(_cudapy_smem\w*)" = global \[(\d+) x \w+\] undef, align (\d+)', text
        )
        self._shared = np.array(
            [(engine.get_global_value_address(x), int(n) * int(size)) for x, n, size in arrays],
            np.int64,
        )

    def run(self, words, blocks, threads, first_block=0):
        shared = self._shared.ctypes.data, len(self._shared)
        launch = _threads().emulated_launch
        fault = launch(self._entry, words.ctypes.data, first_block, blocks, threads, *shared)
        assert not fault, fault.decode()
