"""What the runtime asks of a GPU. `cuda/` and `opencl.py` each answer it."""

from __future__ import annotations

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from treadle.errors import BadTypeError, BadValueError, Error
from treadle.runtime.device import Device
from treadle.runtime.gpu.commands import Address, Command, Launch
from treadle.runtime.gpu.memory import Pointer, Pool
from treadle.runtime.gpu.program import DeviceCode
from treadle.runtime.gpu.tensor import DeviceTensor
from treadle.runtime.systems import system

Step = Callable[[Sequence[Pointer]], None]
"""Queues a command, given the operands of this call. The caller is inside the driver."""
Locator = Callable[[Address], Pointer]
"""Says where an address lies, unless it is in an operand."""


class Program(ABC):
    """The kernels of an executable, loaded on a device."""

    @abstractmethod
    def prepare(self, commands: Sequence[Command], locate: Locator) -> list[Step]:
        """Do once all that the commands need, other than the operands' addresses."""


class Driver(ABC):
    """One device and its one queue. `with driver:` gives a thread both to itself.

    Each method may be called with or without that. The attributes have TVM's names and units.
    """

    device_name: str
    total_global_memory: int
    max_threads_per_block: int
    max_thread_dimensions: Sequence[int]
    max_shared_memory_per_block: int

    def __init__(self, device: Device) -> None:
        self.device, self.pool = device, Pool(self)
        self._lock, self._is_forked = threading.RLock(), False
        system.register_at_fork(after_in_child=lambda: setattr(self, "_is_forked", True))

    def __enter__(self) -> Self:
        if self._is_forked:
            raise Error(
                f"{self.device} was opened before this process was forked, and cannot be used in "
                "it: start processes with multiprocessing's 'spawn'"
            )
        self._lock.acquire()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._lock.release()

    def __str__(self) -> str:
        return f"{self.device} ({self.device_name})"

    def allocate(self, size: int) -> Pointer:
        with self:
            return Pointer(self.pool.take(size))

    def empty(self, extents: Sequence[int], element: np.dtype[Any], lanes: int = 1) -> DeviceTensor:
        pointer = self.allocate(math.prod(extents) * element.itemsize)
        return DeviceTensor(pointer, tuple(extents), element, lanes)

    @abstractmethod
    def reserve(self, size: int) -> Any:
        """The handle of new memory for the pool, or None if there is too little."""

    @abstractmethod
    def free(self, handle: Any) -> None: ...

    @abstractmethod
    def write(self, target: Pointer, source: NDArray[np.uint8]) -> None:
        """The source, which is not empty, may change as soon as this returns."""

    @abstractmethod
    def read(self, target: NDArray[np.uint8], source: Pointer) -> None:
        """Waits for the work that is queued."""

    @abstractmethod
    def copy(self, target: Pointer, source: Pointer, size: int) -> None:
        """The two ranges do not overlap, and are not empty."""

    @abstractmethod
    def finish(self) -> None:
        """Wait for all work on the device, that of other libraries too."""

    def flush(self) -> None:  # noqa: B027 - most drivers start their work unasked
        """Have the device start on what is queued."""

    @abstractmethod
    def load(self, code: DeviceCode) -> Program: ...

    def borrow(self, foreign: Any) -> DeviceTensor:
        """Another library's tensor on this device, or a capsule of one."""
        raise BadTypeError(f"Treadle cannot read another library's tensor on {self.device}")

    def export(self, tensor: DeviceTensor, stream: Any, **options: Any) -> Any:
        """A capsule of DLPack's, for a consumer that will use it on `stream`."""
        raise BadTypeError(f"a tensor on {self.device} cannot be shared: use .numpy()")

    def check_launch(self, launch: Launch, most_threads: int, most_shared_bytes: int) -> None:
        """The limits are those of this kernel, which may be lower than the device's."""
        threads = math.prod(launch.threads)
        if threads > most_threads:
            raise BadValueError(
                f"{launch} has {threads} threads in a block, and {self} grants it {most_threads}: "
                f"bind fewer, or compile with -max_num_threads={most_threads}"
            )
        for axis, count, most in zip(
            "xyz", launch.threads, self.max_thread_dimensions, strict=False
        ):
            if count > most:
                raise BadValueError(
                    f"{launch} has {count} threads along threadIdx.{axis}, and {self} grants "
                    f"{most}: bind fewer to that axis"
                )
        if launch.shared_bytes > most_shared_bytes:
            raise BadValueError(
                f"{launch} needs {launch.shared_bytes} bytes of shared memory, and {self} grants "
                f"it {most_shared_bytes}: use smaller tiles, or compile with "
                f"-max_shared_memory_per_block={most_shared_bytes}"
            )
