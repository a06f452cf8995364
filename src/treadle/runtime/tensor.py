"""Tensors as TVM programs hold them: dense, row-major, on a device."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from treadle.dtype import DataType
from treadle.errors import BadTypeError, BadValueError, UnsupportedError
from treadle.runtime import dlpack

ALIGNMENT = 64
"""Storage that Treadle allocates starts on a cache line. Kernels do not depend on it."""

DEVICE_TYPES = {"cpu": 1, "cuda": 2, "opencl": 4, "vulkan": 7, "metal": 8, "rocm": 10}
"""DLPack's number for each kind of device."""

_word_at, _OBJECT_HEADER_BYTES = ctypes.c_size_t.from_address, object.__basicsize__


@dataclass(frozen=True)
class Device:
    type: str = "cpu"
    index: int = 0

    kDLCPU: ClassVar[int] = DEVICE_TYPES["cpu"]

    available_global_memory: ClassVar[int | None] = None
    """A CPU's memory is the whole system's, so there is no figure for it."""

    @property
    def exist(self) -> bool:
        return self.type == "cpu"

    def dlpack_device_type(self) -> int:
        return DEVICE_TYPES[self.type]

    def sync(self) -> None:
        """Wait for the device's work. The CPU's is done when a call returns."""

    def __str__(self) -> str:
        return f"{self.type}:{self.index}"


def device(device_type: str | int, index: int = 0) -> Device:
    """The device with this name or DLPack number, or the one that runs this target."""
    word = str(device_type).split(" ")[0]
    for name, number in DEVICE_TYPES.items():
        if word in (name, str(number)) or (name == "cpu" and word in ("llvm", "c")):
            return Device(name, index)
    raise BadValueError(f"there is no device {device_type!r}; there are {list(DEVICE_TYPES)}")


def cpu(dev_id: int = 0) -> Device:
    return Device("cpu", dev_id)


def address(array: NDArray[Any]) -> int:
    """Where the elements start. `array.ctypes.data` says the same, and takes ten times as long."""
    # NumPy's ABI has this pointer as the first field after the header of every Python object.
    return _word_at(id(array) + _OBJECT_HEADER_BYTES).value


def aligned_empty(shape: Sequence[int], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Like `numpy.empty`, but starting on a cache line."""
    size = math.prod(shape) * dtype.itemsize
    storage = np.empty(size + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, storage, -address(storage) % ALIGNMENT)


def as_array(value: Any) -> NDArray[Any]:
    """View a NumPy array, a `Tensor` or anything with `__dlpack__` as an array, without a copy."""
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    if isinstance(value, Tensor):
        return value.array
    if dlpack.is_capsule(value):
        return dlpack.from_capsule(value)
    if not hasattr(value, "__dlpack__"):
        raise BadTypeError(f"expected an array, got {type(value).__name__}")
    try:
        if str(getattr(value, "dtype", "")).rpartition(".")[2].startswith(("bfloat", "float8")):
            return dlpack.from_capsule(value.__dlpack__())
        return np.from_dlpack(value)
    except (BufferError, RuntimeError, TypeError) as error:
        raise BadTypeError(
            f"cannot read this {type(value).__name__} as an array: {error}"
        ) from None


def handle_of(value: Any, what: str) -> int:
    """What a `handle` is given as: a number, None, a pointer of ctypes', or a contiguous array."""
    value = value.value if isinstance(value, ctypes.c_void_p) else value
    if value is None or isinstance(value, int):
        return value or 0
    if not (isinstance(value, np.ndarray | Tensor) and as_array(value).flags.c_contiguous):
        raise BadTypeError(
            f"{what} must be an address or a contiguous array, not this {type(value).__name__}"
        )
    return address(as_array(value))


class Tensor:
    """Wraps a C-contiguous array, which it shares with whoever made it.

    Where the dtype has several `lanes`, they are the array's last axis.
    """

    __slots__ = ("array", "byte_offset", "device", "lanes")

    def __init__(self, array: NDArray[Any], device: Device = Device(), lanes: int = 1) -> None:
        if not device.exist:
            raise UnsupportedError(f"Treadle cannot place a tensor on {device}")
        self.array = np.asarray(array, order="C")
        self.device, self.lanes, self.byte_offset = device, lanes, 0

    @classmethod
    def coerce(cls, value: Any) -> Any:
        return tensor(value) if isinstance(value, np.ndarray | np.generic) else value

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape if self.lanes == 1 else self.array.shape[:-1]

    @property
    def dtype(self) -> DataType:
        return DataType(self.array.dtype).with_lanes(self.lanes)

    def numpy(self) -> NDArray[Any]:
        """A copy of the contents."""
        return self.array.copy()

    def copyfrom(self, source_array: Any) -> Tensor:
        source = np.asarray(source_array)
        if source.shape != self.array.shape:
            raise BadValueError(f"cannot copy shape {source.shape} into shape {self.array.shape}")
        self.array[...] = source
        return self

    def copyto(self, target: Tensor | Device) -> Tensor:
        return target.copyfrom(self) if isinstance(target, Tensor) else tensor(self, target)

    def _create_view(
        self, shape: Sequence[int], dtype: str | None = None, relative_byte_offset: int = 0
    ) -> Self:
        """A tensor that shares some of these bytes. The name is TVM's."""
        element, start = DataType(dtype or self.dtype), relative_byte_offset
        end = start + math.prod(shape) * element.lanes * element.numpy.itemsize
        what = f"a view of {element} with the shape {tuple(shape)}"
        if min(start, 0, *shape) < 0 or start % element.numpy.itemsize:
            raise BadValueError(f"there is no such thing as {what} that starts at byte {start}")
        if end > self.array.nbytes:
            raise BadValueError(
                f"{what} would occupy bytes {start} <= i_byte < {end}, but the Tensor being "
                f"viewed only contains {self.array.nbytes} bytes"
            )
        elements = self.array.reshape(-1).view(np.uint8)[start:end].view(element.numpy)
        view = type(self)(elements.reshape(_with_lanes(shape, element)), self.device, element.lanes)
        view.byte_offset = self.byte_offset + start
        return view

    def same_as(self, other: object) -> bool:
        return self is other

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.array, dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return dlpack.to_capsule(self.array, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device.dlpack_device_type(), self.device.index

    def __repr__(self) -> str:
        return f"<Tensor shape={self.shape} on {self.device}>\n{self.array!r}"


def empty(
    shape: Sequence[int],
    dtype: str = "float32",
    device: Device | None = None,
    mem_scope: str | None = None,
) -> Tensor:
    element = DataType(dtype)
    if min(map(int, shape), default=0) < 0:
        raise BadValueError(f"an extent cannot be negative, as in the shape {tuple(shape)}")
    array = aligned_empty(_with_lanes(shape, element), element.numpy)
    return Tensor(array, device or Device(), element.lanes)


def _with_lanes(shape: Sequence[int], dtype: DataType) -> list[int]:
    return [*map(int, shape), *([dtype.lanes] if dtype.lanes > 1 else [])]


def tensor(arr: Any, device: Device | None = None, mem_scope: str | None = None) -> Tensor:
    """A tensor that holds a copy of `arr`."""
    source = np.asarray(arr)
    return empty(source.shape, DataType(source.dtype), device).copyfrom(source)


def from_dlpack(ext_tensor: Any) -> Tensor:
    """A tensor that shares its storage with `ext_tensor`."""
    array = as_array(ext_tensor)
    if not array.flags.c_contiguous:
        raise BadValueError("a tensor is contiguous, and this one is not")
    return Tensor(array)
