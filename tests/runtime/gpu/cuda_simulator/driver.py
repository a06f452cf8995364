"""The calls of CUDA's driver API that Treadle and its tests make, as strict as NVIDIA's manual.

Work is queued, and runs as late as the rules allow. So an order that was not asked for does not
happen, and a missing wait gives a wrong result. New memory holds NaNs, and no address of the
device's can be read on the host.
"""

import ctypes
import itertools
import math
import threading
import traceback
from collections import Counter, deque
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
from cuda.bindings import driver as api

from cuda_simulator import modules
from treadle.backend import nvrtc

DEVICES, MEMORY_BYTES = 3, 1 << 30
ATTRIBUTES = {
    "MAX_THREADS_PER_BLOCK": 1024,
    **{f"MAX_BLOCK_DIM_{x}": n for x, n in zip("XYZ", (1024, 1024, 64), strict=True)},
    **{f"MAX_GRID_DIM_{x}": n for x, n in zip("XYZ", (2**31 - 1, 65535, 65535), strict=True)},
    "MAX_SHARED_MEMORY_PER_BLOCK": 48 << 10,
    "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 227 << 10,
    "MULTIPROCESSOR_COUNT": 132,
    "CLOCK_RATE": 1_980_000,
    "L2_CACHE_SIZE": 50 << 20,
    "WARP_SIZE": 32,
}
FAR = 1 << 56
"""From an address of the host's to the device's name for it."""
MARGIN = 256


class Refusal(Exception):
    """A status that a correct program may meet. A failed assertion is one that it may not."""


class Stream:
    def __init__(self, context):
        self.context, self.capture, self._queue, self._done = context, None, deque(), 0

    def add(self, work):
        (self._queue if self.capture is None else self.capture).append(work)

    @property
    def end(self):
        return self._done + len(self._queue)

    def run(self, end=math.inf):
        while self._queue and self._done < end:
            self._done += 1
            self._queue.popleft()()


class Thread(threading.local):
    def __init__(self):
        self.contexts = []


@dataclass
class State:
    arch: int = 90
    release: tuple = field(default_factory=nvrtc.release)
    """The driver is as old as it may be without refusing NVRTC's own PTX."""
    is_initialised: bool = False
    retained: set = field(default_factory=set)
    thread: Thread = field(default_factory=Thread)
    objects: dict = field(default_factory=dict)
    """Modules, functions, events and graphs, by their handles."""
    streams: dict = field(default_factory=lambda: {-n: Stream(n) for n in range(1, DEVICES + 1)})
    memory: dict = field(default_factory=dict)
    calls: Counter = field(default_factory=Counter)
    failures: dict = field(default_factory=dict)
    """For a test to fill: the status that the next call of a function gives."""
    complaints: list = field(default_factory=list)


STATE, ENTRIES, HANDLES, LOCK = State(), {}, itertools.count(0x1000, 0x10), threading.RLock()


def install():
    def resolve(name, version):
        return ctypes.cast(ENTRIES.get(name.decode()), c_void_p).value

    ENTRIES["resolve"] = hook = ctypes.CFUNCTYPE(c_void_p, c_char_p, c_int)(resolve)
    c_void_p.in_dll(modules.library(), "resolve").value = ctypes.cast(hook, c_void_p).value


def entry(*types, gives=()):
    """Declares a call's parameters in C. What it `gives` goes through pointers that come first."""

    def declare(function):
        name = function.__name__

        def call(*args):
            try:
                with LOCK:
                    STATE.calls[name] += 1
                    assert STATE.is_initialised or name in ("cuInit", "cuDriverGetVersion")
                    if name in STATE.failures:
                        raise Refusal(STATE.failures.pop(name))
                    results = function(*args[len(gives) :])
                for out, result in zip(args, results or (), strict=False):
                    out[0] = result
            except Refusal as refusal:
                return int(getattr(api.CUresult, f"CUDA_ERROR_{refusal}"))
            except Exception:
                STATE.complaints.append(traceback.format_exc())
                return int(api.CUresult.CUDA_ERROR_INVALID_VALUE)
            return 0

        ENTRIES[name] = ctypes.CFUNCTYPE(c_int, *map(POINTER, gives), *types)(call)
        return function

    return declare


def context():
    assert STATE.thread.contexts, "no context is current"
    return STATE.thread.contexts[-1]


def made(kind, **fields):
    STATE.objects[handle := next(HANDLES)] = SimpleNamespace(kind=kind, context=context(), **fields)
    return [handle]


def found(kind, handle):
    held = STATE.objects[handle]
    assert (held.kind, held.context) == (kind, context())
    return held


def stream_at(handle):
    """Both 0 and 1 mean the context's legacy default stream."""
    stream = STATE.streams[handle if handle > 1 else -context()]
    assert stream.context == context()
    return stream


# Devices and contexts. A device's primary context has the device's number, from 1.


@entry(c_uint)
def cuInit(flags):
    assert flags == 0
    STATE.is_initialised = True


@entry(gives=[c_int])
def cuDriverGetVersion():
    major, minor = STATE.release
    return [1000 * major + 10 * minor]


@entry(gives=[c_int])
def cuDeviceGetCount():
    return [DEVICES]


@entry(c_int, gives=[c_int])
def cuDeviceGet(ordinal):
    assert ordinal in range(DEVICES)
    return [ordinal]


@entry(c_size_t, c_int, c_int)
def cuDeviceGetName(name, length, device):
    ctypes.memmove(name, b"Simulated\0".ljust(length, b"?"), length)


@entry(c_int, gives=[c_size_t])
def cuDeviceTotalMem(device):
    return [MEMORY_BYTES]


@entry(c_int, c_int, gives=[c_int])
def cuDeviceGetAttribute(key, device):
    major, minor = divmod(STATE.arch, 10)
    known = ATTRIBUTES | {"COMPUTE_CAPABILITY_MAJOR": major, "COMPUTE_CAPABILITY_MINOR": minor}
    return [known[api.CUdevice_attribute(key).name.removeprefix("CU_DEVICE_ATTRIBUTE_")]]


@entry(c_int, gives=[c_size_t])
def cuDevicePrimaryCtxRetain(device):
    STATE.retained.add(device + 1)
    return [device + 1]


@entry(c_size_t)
def cuCtxPushCurrent(handle):
    assert handle in STATE.retained
    STATE.thread.contexts.append(handle)


@entry(gives=[c_size_t])
def cuCtxPopCurrent():
    return [STATE.thread.contexts.pop()]


@entry()
def cuCtxSynchronize():
    for stream in list(STATE.streams.values()):
        if stream.context == context():
            assert stream.capture is None
            stream.run()


# Memory


def free_bytes():
    return MEMORY_BYTES - sum(x.size for x in STATE.memory.values() if x.context == context())


def owner_of(address, size, owner):
    """The allocation that holds these bytes."""
    for start, block in STATE.memory.items():
        if start <= address <= start + block.size - size:
            assert block.context == owner, "the memory is another device's"
            return block
    raise AssertionError(f"{size} bytes at {address:#x} are not allocated")


def on_host(address, size, owner):
    owner_of(address, size, owner)
    return address - FAR


@entry(gives=[c_size_t, c_size_t])
def cuMemGetInfo():
    return free_bytes(), MEMORY_BYTES


@entry(c_size_t, gives=[c_size_t])
def cuMemAlloc(size):
    assert size
    if size > free_bytes():
        raise Refusal("OUT_OF_MEMORY")
    storage = np.full(size + 3 * MARGIN, 0xFF, np.uint8)
    storage = storage[-storage.ctypes.data % MARGIN :][: size + 2 * MARGIN]
    start = storage.ctypes.data + MARGIN + FAR
    margins = storage[:MARGIN], storage[-MARGIN:]
    STATE.memory[start] = SimpleNamespace(context=context(), size=size, margins=margins)
    return [start]


@entry(c_size_t)
def cuMemFree(address):
    assert STATE.memory.pop(address).context == context()


@entry(c_size_t, c_size_t, c_size_t)
def cuMemcpyHtoD(target, source, size):
    """From pageable memory it may return before the bytes have arrived."""
    (stream := stream_at(0)).run()
    staged = ctypes.string_at(source, size)
    stream.add(lambda: ctypes.memmove(on_host(target, size, stream.context), staged, size))


@entry(c_size_t, c_size_t, c_size_t)
def cuMemcpyDtoH(target, source, size):
    stream_at(0).run()
    ctypes.memmove(target, on_host(source, size, context()), size)


@entry(c_size_t, c_size_t, c_size_t, c_size_t)
def cuMemcpyDtoDAsync(target, source, size, handle):
    assert abs(target - source) >= size, "the ranges overlap"
    stream, ends = stream_at(handle), (target, source)
    stream.add(lambda: ctypes.memmove(*(on_host(x, size, stream.context) for x in ends), size))


# Streams and events


@entry(c_uint, gives=[c_size_t])
def cuStreamCreate(flags):
    assert flags == api.CUstream_flags.CU_STREAM_NON_BLOCKING, "only those are simulated"
    STATE.streams[handle := next(HANDLES)] = Stream(context())
    return [handle]


@entry(c_size_t)
def cuStreamSynchronize(handle):
    stream_at(handle).run()


@entry(c_uint, gives=[c_size_t])
def cuEventCreate(flags):
    return made("event")


@entry(c_size_t, c_size_t)
def cuEventRecord(event, handle):
    found("event", event).mark = (stream := stream_at(handle)), stream.end


@entry(c_size_t, c_size_t, c_uint)
def cuStreamWaitEvent(handle, event, flags):
    assert flags == 0
    earlier, end = found("event", event).mark
    stream_at(handle).add(lambda: earlier.run(end))


# Kernels


@entry(c_size_t, gives=[c_size_t])
def cuModuleLoadData(start):
    def is_at_start(content):
        pieces = range(0, len(content), 16)
        return all(
            ctypes.string_at(start + n, len(part := content[n : n + 16])) == part for n in pieces
        )

    content = next(filter(is_at_start, modules.IMAGES))
    image = modules.IMAGES[content]
    assert not image.is_ptx or content.endswith(b"\0")
    if image.is_ptx and image.release > STATE.release:
        raise Refusal("UNSUPPORTED_PTX_VERSION")
    if image.release.major > STATE.release[0]:
        raise Refusal("INVALID_IMAGE")
    if image.arch > STATE.arch or not (image.is_ptx or image.arch // 10 == STATE.arch // 10):
        raise Refusal("INVALID_PTX" if image.is_ptx else "NO_BINARY_FOR_GPU")
    return made("module", kernels=modules.kernels_in(image.source), functions={})


@entry(c_size_t)
def cuModuleUnload(module):
    for function in found("module", module).functions.values():
        del STATE.objects[function]
    del STATE.objects[module]


@entry(c_size_t, c_char_p, gives=[c_size_t])
def cuModuleGetFunction(handle, name):
    module = found("module", handle)
    if name not in module.functions:
        kernel, shared = module.kernels[name.decode()], ATTRIBUTES["MAX_SHARED_MEMORY_PER_BLOCK"]
        [module.functions[name]] = made("function", kernel=kernel, most_shared=shared)
    return [module.functions[name]]


@entry(c_int, c_size_t, gives=[c_int])
def cuFuncGetAttribute(key, handle):
    function = found("function", handle)
    known = {
        "MAX_THREADS_PER_BLOCK": function.kernel.most_threads,
        "SHARED_SIZE_BYTES": 0,
        "MAX_DYNAMIC_SHARED_SIZE_BYTES": function.most_shared,
    }
    return [known[api.CUfunction_attribute(key).name.removeprefix("CU_FUNC_ATTRIBUTE_")]]


@entry(c_size_t, c_int, c_int)
def cuFuncSetAttribute(handle, key, value):
    assert key == api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    assert value <= ATTRIBUTES["MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"]
    found("function", handle).most_shared = value


@entry(c_size_t, *[c_uint] * 7, c_size_t, POINTER(c_size_t), c_size_t)
def cuLaunchKernel(handle, *rest):
    *shape, stream, parameters, extra = rest
    function, stream = found("function", handle), stream_at(stream)
    kernel, axes = function.kernel, itertools.product(["GRID", "BLOCK"], "XYZ")
    limits = [ATTRIBUTES[f"MAX_{level}_DIM_{axis}"] for level, axis in axes]
    assert all(0 < count <= most for count, most in zip(shape[:6], limits, strict=True))
    assert math.prod(shape[3:6]) <= kernel.most_threads
    assert shape[6] <= function.most_shared
    assert not extra
    sizes = [4 if kind.startswith(("i32 ", "float ")) else 8 for kind in kernel.parameters]
    words = [ctypes.string_at(parameters[n], size) for n, size in enumerate(sizes)]

    def run():
        assert handle in STATE.objects, "the module was unloaded under a launch"
        given, touched = list(words), []
        for n, kind in enumerate(kernel.parameters):
            if "*" in kind and (address := int.from_bytes(words[n], "little")):
                touched += owner_of(address, 0, stream.context).margins
                given[n] = (address - FAR).to_bytes(8, "little")
        assert kernel.run(given, shape), "threads diverged at a barrier, or overran shared memory"
        assert all((margin == 0xFF).all() for margin in touched), "a kernel wrote out of bounds"

    stream.add(run)


# Graphs


@entry(c_size_t, c_int)
def cuStreamBeginCapture(handle, mode):
    assert handle > 1, "the legacy stream cannot be captured"
    stream = stream_at(handle)
    assert stream.capture is None
    stream.capture = []


@entry(c_size_t, POINTER(c_size_t))
def cuStreamEndCapture(handle, graph):
    stream = stream_at(handle)
    assert stream.capture is not None
    [graph[0]], stream.capture = made("graph", works=stream.capture), None


@entry(c_size_t, c_size_t, gives=[c_size_t])
def cuGraphInstantiateWithFlags(graph, flags):
    assert flags == 0
    return made("executable", works=found("graph", graph).works)


@entry(c_size_t, c_size_t)
def cuGraphLaunch(executable, handle):
    for work in found("executable", executable).works:
        stream_at(handle).add(work)


@entry(c_size_t)
def cuGraphDestroy(graph):
    found("graph", graph)
    del STATE.objects[graph]


@entry(c_size_t)
def cuGraphExecDestroy(executable):
    found("executable", executable)
    del STATE.objects[executable]
