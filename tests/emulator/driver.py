"""The functions of the driver, cuBLAS and cuFFT, as strict as their manuals.

Work is only queued, and done when the host waits for it. Fresh memory holds NaNs, and ends at a
page that cannot be touched.
"""

import ctypes
import functools
import inspect
import itertools
import mmap
import re
import threading
from collections import Counter

import numpy as np

from emulator.kernels import HostKernel, shared_library

INVALID_VALUE, OUT_OF_MEMORY, NO_DEVICE, INVALID_CONTEXT, UNKNOWN = 1, 2, 100, 201, 999

_Function = ctypes.CFUNCTYPE(ctypes.c_long, *[ctypes.c_long] * 18)
_Dispatch = ctypes.CFUNCTYPE(ctypes.c_long, ctypes.c_char_p, ctypes.POINTER(ctypes.c_long))

_NEED_NO_CONTEXT = re.compile("cu(Init|GetProc|Driver|Device|Ctx)")


def at(address, dtype, count=1):
    memory = (ctypes.c_char * (count * np.dtype(dtype).itemsize)).from_address(address)
    return np.frombuffer(memory, dtype)


def _int(word):
    """The upper half of a register that holds an int is undefined."""
    return word & 0xFFFFFFFF


class Driver:
    """
    Attributes:
        counts: Of the calls by name, and of the bytes `uploaded` and `downloaded`.
        orders: The pairs of streams of which the second was made to wait for the first.
        room: The bytes that are left on the device.
        last_blocks: If it is set, only so many blocks of each launch run.
        faults: What went wrong inside a call, which sees only an error code.
    """

    def __init__(self, has_gpu=True):
        self.counts, self.orders, self.faults = Counter(), [], []
        self.room, self.last_blocks, self._has_gpu = 1 << 36, None, has_gpu
        self._queue, self._captured, self._objects, self._blocks = [], {}, {}, {}
        self._handles, self._contexts = itertools.count(16), Counter()
        self._lock, self._callbacks, self._markers, self._pinned = threading.RLock(), [], {}, {}
        self._dispatch = _Dispatch(lambda name, words: self._call(name.decode(), *words[:18]))
        for soname in ("libcuda.so.1", "libcublasLt.so.13", "libcublas.so.13", "libcufft.so.12"):
            library = shared_library('#include "exports.c"', soname)
            dispatch = ctypes.c_void_p.in_dll(library, "dispatch")
            dispatch.value = ctypes.cast(self._dispatch, ctypes.c_void_p).value

    def _call(self, name, *words):
        method = getattr(self, name)
        try:
            with self._lock:
                self.counts[name] += 1
                has_context = self._contexts[threading.get_ident()] or _NEED_NO_CONTEXT.match(name)
                assert has_context, f"{name} was called with no current context"
                code = method.__code__
                is_variadic = code.co_flags & inspect.CO_VARARGS
                return method(*words[: None if is_variadic else code.co_argcount - 1]) or 0
        except BaseException as error:
            self.faults.append(error)
            return UNKNOWN

    def _new(self, out, thing=None):
        at(out, np.int64)[0] = handle = next(self._handles)
        self._objects[handle] = thing

    def _enqueue(self, stream, work):
        assert stream in self._objects, "this is not one of nbtrace's streams"
        self._captured.get(stream, self._queue).append(work)

    def finish(self):
        with self._lock:
            queue, self._queue = self._queue, []
            for work in queue:
                work()

    def _device(self, address, size):
        """The bytes of a range that must be in one allocation."""
        assert self._holds(address, size), "this range is not in the device's memory"
        return at(address, np.uint8, size)

    def _holds(self, address, size=1):
        return any(a <= address <= a + n - size for a, (_, n) in self._blocks.items())

    # Start-up

    def cuGetProcAddress_v2(self, name, out):
        name, address = ctypes.string_at(name).decode(), 0
        if hasattr(self, name):
            self._callbacks.append(_Function(functools.partial(self._call, name)))
            address = ctypes.cast(self._callbacks[-1], ctypes.c_void_p).value
        at(out, np.uint64)[0] = address

    def cuInit(self):
        return 0 if self._has_gpu else NO_DEVICE

    def cuDriverGetVersion(self, out):
        at(out, np.int32)[0] = 13000

    def cuCtxGetDevice(self):
        return INVALID_CONTEXT

    def cuDeviceGet(self, out, ordinal):
        at(out, np.int32)[0] = _int(ordinal)

    def cuDeviceGetAttribute(self, out, attribute):
        at(out, np.int32)[0] = {75: 8, 76: 0}[_int(attribute)]

    def cuDevicePrimaryCtxRetain(self, out):
        self._new(out)

    def cuCtxPushCurrent(self):
        self._contexts[threading.get_ident()] += 1

    def cuCtxPopCurrent(self):
        self._contexts[threading.get_ident()] -= 1

    # Streams and events

    def cuStreamCreate(self, out, flags):
        self._new(out, {"blocks": not _int(flags)})

    def cuStreamSynchronize(self, stream):
        assert stream not in self._captured
        self.finish()

    def cuCtxSynchronize(self):
        self.finish()

    def cuEventCreate(self, out):
        self._new(out)

    def cuEventRecord(self, event, stream):
        self._objects[event] = stream
        self._queue.append(marker := lambda: None)
        self._markers[event] = marker

    def cuEventDestroy(self, event):
        del self._objects[event]

    def cuEventSynchronize(self, event):
        while self._markers.get(event) in self._queue:
            self._queue.pop(0)()

    def cuStreamWaitEvent(self, stream, event):
        self.orders.append((self._objects[event], stream))

    # Memory

    def allocate(self, size, poisoned=True):
        pages = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        block = mmap.mmap(-1, pages + mmap.PAGESIZE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        end = np.frombuffer(block, np.uint8).ctypes.data + pages
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(end), mmap.PAGESIZE, 0) == 0
        address = end - -(-size // 16) * 16
        self._blocks[address] = block, size
        if poisoned:
            at(address, np.uint8, size)[:] = 0xFF
        return address

    def cuMemAlloc(self, out, size):
        if size > self.room:
            return OUT_OF_MEMORY
        self.room -= size
        at(out, np.uint64)[0] = self.allocate(size, poisoned=size < 1 << 28)

    def cuMemFree(self, address):
        assert not self._queue, "queued work may still use this memory"
        self.room += self._blocks.pop(address)[1]

    def cuMemHostAlloc(self, out, size):
        block = np.empty(size, np.uint8)
        at(out, np.uint64)[0] = block.ctypes.data
        self._pinned[block.ctypes.data] = block

    def cuMemFreeHost(self, address):
        assert not self._queue, "queued work may still use this memory"
        del self._pinned[address]

    def cuPointerGetAttribute(self, out, attribute, address):
        assert _int(attribute) == 9  # the device's ordinal
        at(out, np.int32)[0] = 0
        return 0 if self._holds(address) else INVALID_VALUE

    def _copy(self, stream, destination, source):
        self._enqueue(stream, lambda: np.copyto(destination, source))

    def cuMemcpyHtoDAsync(self, destination, source, size, stream):
        """From other memory than the pinned, the driver may wait for the stream."""
        assert any(a <= source <= a + len(x) - size for a, x in self._pinned.items())
        self.counts["uploaded"] += size
        self._copy(stream, self._device(destination, size), at(source, np.uint8, size))

    def cuMemcpyDtoHAsync(self, destination, source, size, stream):
        self.counts["downloaded"] += size
        self._copy(stream, at(destination, np.uint8, size), self._device(source, size))

    def cuMemcpyDtoDAsync(self, destination, source, size, stream):
        self._copy(stream, self._device(destination, size), self._device(source, size))

    def cuMemsetD8Async(self, address, byte, size, stream):
        self._copy(stream, self._device(address, size), np.uint8(byte & 0xFF))

    # Kernels and graphs

    def cuModuleLoadData(self, out, image):
        self._new(out, ctypes.string_at(image).decode())

    def cuModuleGetFunction(self, out, module, name):
        name, ptx = ctypes.string_at(name).decode(), self._objects[module]
        assert f".entry {name}(" in ptx
        self._new(out, (HostKernel(ptx), int(re.search(r"\.maxntid (\d+)", ptx)[1])))

    def cuLaunchKernel(self, function, gx, gy, gz, bx, by, bz, shared, stream, pointers, extra):
        (kernel, most), blocks, threads = self._objects[function], _int(gx), _int(bx)
        assert [*map(_int, (gy, gz, by, bz, shared)), extra] == [1, 1, 1, 1, 0, 0]
        assert 0 < blocks < 1 << 31 and 0 < threads <= most
        words = np.array([at(int(p), np.int64) for p in at(pointers, np.int64, kernel.words)])
        first = max(blocks - (self.last_blocks or blocks), 0)
        self._enqueue(stream, lambda: kernel.run(words, blocks, threads, first))

    def cuStreamBeginCapture(self, stream):
        assert stream not in self._captured and not self._objects[stream]["blocks"]
        self._captured[stream] = []

    def cuStreamEndCapture(self, stream, out):
        self._new(out, self._captured.pop(stream))

    def cuGraphInstantiateWithFlags(self, out, graph):
        self._new(out, list(self._objects[graph]))

    def cuGraphLaunch(self, graph, stream):
        for work in self._objects[graph]:
            self._enqueue(stream, work)

    def cuGraphDestroy(self, graph):
        del self._objects[graph]

    cuGraphExecDestroy = cuGraphDestroy

    # cuBLAS

    def cublasCreate_v2(self, out):
        self._new(out, {})

    def cublasSetStream_v2(self, handle, stream):
        self._objects[handle] = {"stream": stream}

    def cublasSetWorkspace_v2(self, handle, address, size):
        self._objects[handle]["workspace"] = self._device(address, size)

    def cublasSgemmStridedBatched_64(self, *words):
        self._gemm(np.float32, *words)

    def cublasDgemmStridedBatched_64(self, *words):
        self._gemm(np.float64, *words)

    def _gemm(self, dtype, handle, ta, tb, m, n, k, alpha, *rest):
        a, la, sa, b, lb, sb, beta, c, lc, sc, count = rest

        def matrices(address, rows, columns, leading, stride, is_transposed):
            rows, columns = (columns, rows) if is_transposed else (rows, columns)
            assert leading >= max(rows, 1) and stride >= 0
            shape, steps = np.array([count, rows, columns]), np.array([stride, 1, leading])
            size = np.dtype(dtype).itemsize
            span = self._device(address, int((shape - 1) @ steps + 1) * size)
            stack = np.ndarray(shape, dtype, span, 0, steps * size)
            return stack.mT if is_transposed else stack

        state = self._objects[handle]
        assert "workspace" in state and (at(alpha, dtype)[0], at(beta, dtype)[0]) == (1, 0)
        left, right = matrices(a, m, k, la, sa, _int(ta)), matrices(b, k, n, lb, sb, _int(tb))
        out = matrices(c, m, n, lc, sc, False)
        self._enqueue(state["stream"], lambda: np.copyto(out, left @ right))

    # cuFFT, whose handles are ints

    def cufftCreate(self, out):
        assert not self._captured, "a plan was made during a capture"
        at(out, np.int32)[0] = handle = next(self._handles)
        self._objects[handle] = {}

    def cufftDestroy(self, handle):
        del self._objects[_int(handle)]

    def cufftSetAutoAllocation(self, handle, allocates):
        self._objects[_int(handle)]["allocates"] = _int(allocates)

    def cufftMakePlanMany64(self, handle, rank, lengths, *rest):
        *layouts, kind, batch, work_bytes = rest[:9]
        plan, lengths = self._objects[_int(handle)], at(lengths, np.int64, _int(rank)).tolist()
        assert 1 <= len(lengths) <= 3 and min(*lengths, batch) >= 1 and not plan["allocates"]
        for stored, stride, distance in (layouts[:3], layouts[3:]):
            stored = at(stored, np.int64, len(lengths)).tolist()
            assert (stored, stride, distance) == (lengths, 1, np.prod(lengths))
        plan |= {"shape": (batch, *lengths), "dtype": {0x29: "c8", 0x69: "c16"}[_int(kind)]}
        at(work_bytes, np.int64)[0] = plan["work_bytes"] = 8 * batch * np.prod(lengths)

    def cufftSetWorkArea(self, handle, address):
        plan = self._objects[_int(handle)]
        plan["work"] = address, plan["work_bytes"]

    def cufftSetStream(self, handle, stream):
        self._objects[_int(handle)]["stream"] = stream

    def cufftExecC2C(self, *words):
        self._transform("c8", *words[:4])

    def cufftExecZ2Z(self, *words):
        self._transform("c16", *words[:4])

    def _transform(self, dtype, handle, source, out, direction):
        plan, itemsize = self._objects[_int(handle)], np.dtype(dtype).itemsize
        assert plan["dtype"] == dtype and source % itemsize == out % itemsize == 0
        shape, is_inverse = plan["shape"], {1: True, _int(-1): False}[_int(direction)]
        source, out = (
            self._device(x, int(np.prod(shape)) * itemsize).view(dtype).reshape(shape)
            for x in (source, out)
        )

        def work():
            assert _int(handle) in self._objects, "a plan was destroyed while it was needed"
            self._device(*plan["work"]).fill(0xFF)
            function, norm = (np.fft.ifftn, "forward") if is_inverse else (np.fft.fftn, "backward")
            out[...] = function(source, axes=range(1, len(shape)), norm=norm)

        self._enqueue(plan["stream"], work)
