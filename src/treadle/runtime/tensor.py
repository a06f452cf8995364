"""Tensors as TVM programs hold them: dense, row-major, on a device."""

from __future__ import annotations

import ctypes
import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.dtype import DataType
from treadle.errors import BadTypeError, BadValueError
from treadle.runtime import dlpack
from treadle.runtime.device import Device, numbered_device

_NUMPY_IMPORTS_READ_ONLY = np.lib.NumpyVersion(np.__version__) < "2.2.5"
ALIGNMENT = 64
"""Storage that Treadle allocates starts on a cache line. Kernels do not depend on it."""

_HOST = Device()
_word_at, _OBJECT_HEADER_BYTES = ctypes.c_size_t.from_address, object.__basicsize__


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
    """View a NumPy array, a `Tensor` or anything with `__dlpack__` as an array.

    Where that takes a copy, as of a `Tensor` on a GPU, the array is read-only.
    """
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    if isinstance(value, Tensor):
        return value.array
    if dlpack.is_capsule(value):
        return dlpack.from_capsule(value)
    if not hasattr(value, "__dlpack__"):
        raise BadTypeError(f"expected an array, got {type(value).__name__}")
    try:
        is_writable = True
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            value, is_writable = dlpack.plain_torch(value, torch)
        dtype = str(getattr(value, "dtype", "")).rpartition(".")[2]
        if dtype.startswith(("bfloat", "float8")) or _NUMPY_IMPORTS_READ_ONLY:
            array = dlpack.from_capsule(dlpack.capsule_of(value))
        else:
            array = np.from_dlpack(value)
    except (BufferError, RuntimeError, TypeError) as error:
        raise BadTypeError(
            f"cannot read this {type(value).__name__} as an array: {error}"
        ) from None
    return array if is_writable else read_only(array)


def read_only(array: NDArray[Any]) -> NDArray[Any]:
    view = array.view()
    view.flags.writeable = False
    return view


def device_of(value: Any) -> Device:
    """Where a tensor's elements are. Whatever does not say is on the CPU."""
    if isinstance(value, Tensor):
        return value.device
    if dlpack.is_capsule(value):
        return numbered_device(*dlpack.device_in(value))
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack_device__"):
        return _HOST
    try:
        return numbered_device(*value.__dlpack_device__())
    except (BufferError, RuntimeError, ValueError):  # reading it will fail, and say why
        return _HOST


def handle_of(value: Any, what: str, is_written: bool) -> int:
    """What a `handle` is given as: a number, None, a pointer of ctypes', or a contiguous array."""
    value = value.value if isinstance(value, ctypes.c_void_p) else value
    if value is None or isinstance(value, int):
        return value or 0
    if not (isinstance(value, np.ndarray | Tensor) and as_array(value).flags.c_contiguous):
        raise BadTypeError(
            f"{what} must be an address or a contiguous array, not this {type(value).__name__}"
        )
    if is_written and not as_array(value).flags.writeable:
        raise BadValueError(f"{what} is written to, so it must be writable")
    return address(as_array(value))


class Tensor:
    """Wraps a C-contiguous array, which it shares with whoever made it.

    Where the dtype has several `lanes`, they are the array's last axis. A tensor on a GPU is a
    `gpu.tensor.DeviceTensor`.
    """

    __slots__ = ("array", "byte_offset", "device", "lanes")

    is_stand_in = False
    """Whether this is a dense copy of what the caller gave, so that a write would be lost."""

    def __init__(self, array: NDArray[Any], device: Device = Device(), lanes: int = 1) -> None:
        if device.type != "cpu":
            raise BadValueError(f"an array is on the CPU: `tensor` makes a copy on {device}")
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

    @property
    def nbytes(self) -> int:
        return self.array.nbytes

    @property
    def is_writable(self) -> bool:
        return self.array.flags.writeable

    def numpy(self) -> NDArray[Any]:
        """A copy of the contents."""
        return self.array.copy()

    def copyfrom(self, source_array: Any) -> Tensor:
        self._require_writable()
        source = np.asarray(elements_of(source_array))
        if source.shape != self.array.shape:
            raise BadValueError(f"cannot copy shape {source.shape} into shape {self.array.shape}")
        self.array[...] = source
        return self

    def _require_writable(self) -> None:
        if not self.is_writable:
            raise BadValueError("cannot copy into a tensor that is read-only")

    def copyto(self, target: Tensor | Device) -> Tensor:
        return target.copyfrom(self) if isinstance(target, Tensor) else tensor(self, target)

    def _create_view(
        self, shape: Sequence[int], dtype: str | None = None, relative_byte_offset: int = 0
    ) -> Tensor:
        """A tensor that shares some of these bytes. The name is TVM's."""
        element, start = DataType(dtype or self.dtype), relative_byte_offset
        end = start + math.prod(shape) * element.lanes * element.numpy.itemsize
        what = f"a view of {element} with the shape {tuple(shape)}"
        if min(start, 0, *shape) < 0 or start % element.numpy.itemsize:
            raise BadValueError(f"there is no such thing as {what} that starts at byte {start}")
        if end > self.nbytes:
            raise BadValueError(
                f"{what} would occupy bytes {start} <= i_byte < {end}, but the Tensor being "
                f"viewed only contains {self.nbytes} bytes"
            )
        view = self._part(start, _with_lanes(shape, element), element)
        view.byte_offset = self.byte_offset + start
        return view

    def _part(self, start: int, extents: list[int], element: DataType) -> Tensor:
        end = start + math.prod(extents) * element.numpy.itemsize
        elements = self.array.reshape(-1).view(np.uint8)[start:end].view(element.numpy)
        return type(self)(elements.reshape(extents), self.device, element.lanes)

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


class StandIn(Tensor):
    """A dense copy of the array `source`. It is read-only, since a write to it would be lost."""

    __slots__ = ("source",)
    is_stand_in = True

    def __init__(self, source: NDArray[Any]) -> None:
        super().__init__(read_only(np.array(source, source.dtype.newbyteorder("="), order="C")))
        self.source = source

    def _part(self, start: int, extents: list[int], element: DataType) -> Tensor:
        return Tensor(self.array)._part(start, extents, element)


def empty(
    shape: Sequence[int],
    dtype: str = "float32",
    device: Device | None = None,
    mem_scope: str | None = None,
) -> Tensor:
    element = DataType(dtype)
    if min(map(int, shape), default=0) < 0:
        raise BadValueError(f"an extent cannot be negative, as in the shape {tuple(shape)}")
    extents, device = _with_lanes(shape, element), device or _HOST
    if device.type != "cpu":
        return device.driver.empty(extents, element.numpy, element.lanes)
    return Tensor(aligned_empty(extents, element.numpy), device, element.lanes)


def _with_lanes(shape: Sequence[int], dtype: DataType) -> list[int]:
    return [*map(int, shape), *([dtype.lanes] if dtype.lanes > 1 else [])]


def tensor(arr: Any, device: Device | None = None, mem_scope: str | None = None) -> Tensor:
    """A tensor that holds a copy of `arr`."""
    source = elements_of(arr)
    return empty(source.shape, DataType(source.dtype), device).copyfrom(source)


def elements_of(value: Any) -> Tensor | NDArray[Any]:
    """What there is to copy, in any library's tensor or in nested lists of numbers."""
    if isinstance(source := adopted_if_on_gpu(value), Tensor):
        return source
    is_tensor = hasattr(source, "__dlpack__") or dlpack.is_capsule(source)
    return as_array(source) if is_tensor else np.asarray(source)


def adopted_if_on_gpu(value: Any) -> Any:
    """Another library's tensor on a GPU as a `Tensor`, and anything else as it is."""
    if isinstance(value, Tensor | np.ndarray) or (where := device_of(value)).type == "cpu":
        return value
    return where.driver.borrow(value)


def from_dlpack(ext_tensor: Any) -> Tensor:
    """A tensor that shares its storage with `ext_tensor`."""
    if hasattr(ext_tensor, "is_neg") and ext_tensor.is_neg():
        raise BadValueError("this tensor is negated as it is read: share its `resolve_neg()`")
    shared = adopted_if_on_gpu(ext_tensor)
    if isinstance(shared, Tensor) and shared.device.type != "cpu":
        if not shared.is_stand_in:
            return shared
    elif (array := as_array(shared)).flags.c_contiguous:
        return Tensor(array)
    raise BadValueError("a tensor is contiguous, and this one is not")
