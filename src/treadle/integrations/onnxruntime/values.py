"""`OrtValue`: a tensor on a device, or a sequence of them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.dtype import DataType
from treadle.errors import BadDtypeError, BadTypeError, BadValueError, UnsupportedError
from treadle.runtime import dlpack
from treadle.runtime.device import Device, device
from treadle.runtime.tensor import Tensor, address, as_array, empty, from_dlpack, tensor

_DTYPES = {
    1: "float32",
    2: "uint8",
    3: "int8",
    4: "uint16",
    5: "int16",
    6: "int32",
    7: "int64",
    9: "bool",
    10: "float16",
    11: "float64",
    12: "uint32",
    13: "uint64",
    16: "bfloat16",
}
"""By ONNX's code. Narrower types are left out, since ONNX Runtime packs what Treadle does not."""
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


def tensor_type(dtype: str) -> str:
    """As ONNX spells it."""
    return f"tensor({ {'float32': 'float', 'float64': 'double'}.get(dtype, dtype) })"


def dtype_of(element_type: Any) -> DataType:
    """From ONNX's code for it, or from NumPy's type."""
    dtype = _DTYPES.get(element_type) if isinstance(element_type, int) else DataType(element_type)
    if dtype not in _CODES:
        raise UnsupportedError(f"an OrtValue cannot hold elements of the type {element_type}")
    return DataType(dtype)


def tensor_at(
    pointer: int, shape: Sequence[int], element_type: Any, where: Device, owner: object = None
) -> Tensor:
    """A tensor over the caller's memory, which `owner` keeps alive."""
    extents = list(map(int, shape))
    if min(extents, default=0) < 0 or not (pointer or 0 in extents):
        raise BadValueError(f"no tensor of the shape {extents} lies at the address {pointer}")
    layout = dlpack.array_at(pointer, extents, dtype_of(element_type).numpy, owner)
    if where.type == "cpu":
        return Tensor(layout)
    return from_dlpack(dlpack.to_capsule(layout, (where.dlpack_device_type(), where.index)))


def is_ort_value(value: object) -> bool:
    """Treadle's, or ONNX Runtime's own."""
    return hasattr(value, "is_tensor_sequence")


def tensor_in(value: Any) -> Tensor:
    """What an `OrtValue` holds, without a copy."""
    if not (is_ort_value(value) and value.is_tensor()):
        raise BadTypeError(f"expected an OrtValue that holds a tensor, not {value!r}")
    if isinstance(value, OrtValue):
        return value._tensor
    if value.device_name() != "cpu":
        return from_dlpack(value)
    return tensor_at(value.data_ptr(), value.shape(), value.element_type(), Device(), value)


def copy_into(target: Tensor, source: Tensor, what: str) -> None:
    if (target.dtype, target.shape) != (source.dtype, source.shape):
        raise BadValueError(
            f"{what} is {source.dtype}{list(source.shape)}, "
            f"but the place for it is {target.dtype}{list(target.shape)}"
        )
    target.copyfrom(source)


class OrtValue:
    """Make one with a class method. On the CPU it shares the memory of a contiguous array."""

    def __init__(self, content: Tensor | list[Tensor]) -> None:
        self._content = content

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Any, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        array, where = as_array(numpy_obj), device(device_type, device_id)
        array = np.asarray(array, dtype_of(array.dtype).numpy)
        return cls(Tensor(array) if where.type == "cpu" else tensor(array, where))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Any, /, onnx_element_type: int) -> OrtValue:
        """The same bytes as another type of their width, such as bfloat16."""
        array, dtype = as_array(data), dtype_of(onnx_element_type)
        if array.itemsize != dtype.itemsize:
            raise BadDtypeError(f"an element of {array.dtype} is not as wide as one of {dtype}")
        return cls(Tensor(array.view(dtype.numpy)))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        return cls(empty(shape, dtype_of(element_type), device(device_type, device_id)))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        return cls(from_dlpack(data))

    @property
    def _tensor(self) -> Tensor:
        if isinstance(self._content, list):
            raise BadTypeError("this OrtValue holds a sequence, not a tensor")
        return self._content

    def has_value(self) -> bool:
        return True

    def is_tensor(self) -> bool:
        return not self.is_tensor_sequence()

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._content, list)

    def is_sparse_tensor(self) -> bool:
        return False

    def shape(self) -> list[int]:
        return list(self._tensor.shape)

    def data_type(self) -> str:
        if isinstance(held := self._content, list):
            return f"seq({tensor_type(held[0].dtype) if held else ''})"
        return tensor_type(held.dtype)

    def element_type(self) -> int:
        """ONNX's code for it."""
        return _CODES[dtype_of(self._tensor.dtype)]

    def tensor_size_in_bytes(self) -> int:
        return math.prod(self.shape()) * dtype_of(self._tensor.dtype).itemsize

    def device_name(self) -> str:
        return self._tensor.device.type

    def data_ptr(self) -> int:
        held: Any = self._tensor
        return address(held.array) if self.device_name() == "cpu" else int(held.pointer.address)

    def numpy(self) -> Any:
        """A view on the CPU, and else a copy. A sequence gives a list of arrays."""
        return on_host(self._content)

    def update_inplace(self, data: Any) -> None:
        source = tensor_in(data) if is_ort_value(data) else Tensor(as_array(data))
        copy_into(self._tensor, source, "the new content")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(on_host(self._tensor), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self._tensor.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._tensor.__dlpack_device__()


def on_host(value: Any) -> Any:
    """A tensor as an array, or a list of them as a list of arrays."""
    if isinstance(value, list):
        return list(map(on_host, value))
    if isinstance(value, Tensor):
        return value.array if value.device.type == "cpu" else value.numpy()
    return value


def wrapped(result: Any, where: Device | None = None) -> OrtValue:
    """One of a model's outputs, on the device that it is on or on another."""

    def held(x: Any) -> Tensor:
        x = x if isinstance(x, Tensor) else Tensor(x)
        return x if where in (None, x.device) else tensor(x, where)

    return OrtValue(list(map(held, result)) if isinstance(result, list) else held(result))


def as_input(value: Any, name: str, declared_type: str) -> Any:
    """Lists and Python's numbers take the declared type. A tensor must have it already."""
    if is_ort_value(value):
        return tensor_in(value)
    if not isinstance(value, list | tuple | int | float):
        return value
    element = declared_type.removeprefix("tensor(").removesuffix(")")
    dtype = DataType({"float": "float32", "double": "float64"}.get(element, element))
    try:
        return np.array(value, dtype.numpy)
    except (ValueError, TypeError, OverflowError) as error:
        raise BadValueError(f"input {name!r} is not a {declared_type}: {error}") from None
