"""A GPU's primary context, which PyTorch uses too, and the memory in it."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from treadle.errors import Error, UnsupportedError
from treadle.runtime.device import Device
from treadle.runtime.gpu.cuda import exchange
from treadle.runtime.gpu.cuda.calls import STREAM, Status, api, call, failure
from treadle.runtime.gpu.cuda.kernels import CudaProgram
from treadle.runtime.gpu.cuda_versions import OLDEST, Release, update_driver
from treadle.runtime.gpu.driver import Driver, Program
from treadle.runtime.gpu.memory import Pointer
from treadle.runtime.gpu.program import DeviceCode
from treadle.runtime.gpu.tensor import DeviceTensor
from treadle.runtime.tensor import address

_NAME_BYTES = 256


def open_driver(device: Device) -> Driver:
    try:
        release = Release.of_driver(call(api.cuDriverGetVersion))
        call(api.cuInit, 0)
        count = call(api.cuDeviceGetCount)
    except Error as error:
        raise UnsupportedError(f"CUDA finds no GPU: {error}") from None
    except (RuntimeError, OSError) as error:  # the first call loads the library
        raise UnsupportedError(
            f"NVIDIA's driver cannot be loaded: install it, for CUDA {OLDEST} or later, or use the "
            f"target opencl ({error})"
        ) from None
    if release.major < OLDEST:
        raise UnsupportedError(f"NVIDIA's driver is for {release}: {update_driver(OLDEST)}")
    if not 0 <= device.index < count:
        raise UnsupportedError(f"there is no {device}: CUDA finds {count} GPUs, numbered from 0")
    return Cuda(device)


class Cuda(Driver):
    """Inside it the context is current. Outside, the thread has whichever context it had."""

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self._own, self._depth = call(api.cuDeviceGet, device.index), 0
        self.chores: list[Callable[[], Any]] = []
        """What finalisers leave for the next caller, since they may not wait for the lock."""

        def attribute(name: str) -> int:
            key = getattr(api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(call(api.cuDeviceGetAttribute, key, self._own))

        name = call(api.cuDeviceGetName, _NAME_BYTES, self._own)
        self.device_name = name.partition(b"\0")[0].decode()
        self.total_global_memory = call(api.cuDeviceTotalMem, self._own)
        self.api_version = call(api.cuDriverGetVersion)
        major, minor = attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")
        self.compute_version = f"{major}.{minor}"
        self.max_threads_per_block = attribute("MAX_THREADS_PER_BLOCK")
        self.max_thread_dimensions = [attribute(f"MAX_BLOCK_DIM_{axis}") for axis in "XYZ"]
        self.max_block_dimensions = [attribute(f"MAX_GRID_DIM_{axis}") for axis in "XYZ"]
        self.max_shared_memory_per_block = attribute("MAX_SHARED_MEMORY_PER_BLOCK")
        self.max_shared_memory_on_request = attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.multi_processor_count = attribute("MULTIPROCESSOR_COUNT")
        self.max_clock_rate = attribute("CLOCK_RATE")
        self.l2_cache_size_bytes = attribute("L2_CACHE_SIZE")
        self.warp_size = attribute("WARP_SIZE")

    @cached_property
    def _context(self) -> Any:
        """It is never released, and is not made for a caller who only asks for attributes."""
        return call(api.cuDevicePrimaryCtxRetain, self._own)

    def __enter__(self) -> Self:
        super().__enter__()
        if not self._depth:
            try:
                call(api.cuCtxPushCurrent, self._context)
            except BaseException:
                super().__exit__(None, None, None)
                raise
        self._depth += 1
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            while self.chores and self._depth == 1 and error is None:
                self.chores.pop(0)()
        finally:
            self._depth -= 1
            try:
                if not self._depth:
                    call(api.cuCtxPopCurrent)
            finally:
                super().__exit__(kind, error, traceback)

    @property
    def available_global_memory(self) -> int:
        with self:
            return int(call(api.cuMemGetInfo)[0])

    def reserve(self, size: int) -> int | None:
        with self:
            status, pointer = api.cuMemAlloc(size)
        if status and status != Status.CUDA_ERROR_OUT_OF_MEMORY:
            raise failure("cuMemAlloc", status)
        return None if status else int(pointer)

    def free(self, handle: int) -> None:
        with self:
            call(api.cuMemFree, handle)

    # The two copies that name no stream take their turn in the default one.

    def write(self, target: Pointer, source: NDArray[np.uint8]) -> None:
        with self:
            call(api.cuMemcpyHtoD, target.address, address(source), source.size)

    def read(self, target: NDArray[np.uint8], source: Pointer) -> None:
        with self:
            call(api.cuMemcpyDtoH, address(target), source.address, target.size)

    def copy(self, target: Pointer, source: Pointer, size: int) -> None:
        with self:
            call(api.cuMemcpyDtoDAsync, target.address, source.address, size, STREAM)

    def finish(self) -> None:
        with self:
            call(api.cuCtxSynchronize)

    def order(self, earlier: int, later: int | None) -> None:
        """What is queued on a stream from now on waits for what `earlier` has. None is the host."""
        if earlier == later:
            return
        with self:
            if later is None:
                call(api.cuStreamSynchronize, earlier)
            else:  # a wait keeps the state that the event has now, so one event serves for all
                call(api.cuEventRecord, self._event, earlier)
                call(api.cuStreamWaitEvent, later, self._event, 0)

    @cached_property
    def _event(self) -> Any:
        return call(api.cuEventCreate, api.CUevent_flags.CU_EVENT_DISABLE_TIMING)

    @cached_property
    def capturing_stream(self) -> Any:
        """Only for making graphs, which the default stream cannot do. Nothing runs on it."""
        return call(api.cuStreamCreate, api.CUstream_flags.CU_STREAM_NON_BLOCKING)

    def load(self, code: DeviceCode) -> Program:
        with self:
            return CudaProgram(self, code)

    def borrow(self, foreign: Any) -> DeviceTensor:
        return exchange.borrowed(self, foreign)

    def export(self, tensor: DeviceTensor, stream: Any, **options: Any) -> Any:
        return exchange.exported(self, tensor, stream, **options)
