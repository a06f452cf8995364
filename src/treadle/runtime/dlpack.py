"""DLPack where NumPy stops: bare capsules, GPUs, and the types of ml_dtypes such as bfloat16."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.dtype import DataType, TypeCode
from treadle.errors import BadTypeError

_CPU = 1
_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}
"""Where the `DLTensor` lies in a capsule of each name."""

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


def is_capsule(value: Any) -> bool:
    return type(value).__name__ == "PyCapsule"


def _tensor_in(capsule: Any) -> _DLTensor:
    name = _name_of(capsule)
    if name not in _OFFSETS:
        raise BadTypeError(f"expected a capsule of DLPack's that is not used up, not {capsule!r}")
    return _DLTensor.from_address(_pointer_in(capsule, name) + _OFFSETS[name])


def device_in(capsule: Any) -> tuple[int, int]:
    held = _tensor_in(capsule)
    return held.device_type, held.device_id


def from_capsule(capsule: Any) -> NDArray[Any]:
    """A view of the tensor. It holds on to the capsule, which frees the tensor when dropped."""
    if _tensor_in(capsule).device_type != _CPU:
        raise BadTypeError("NumPy reads a tensor of DLPack's only if it is on the CPU")
    return layout_of(capsule)


def layout_of(capsule: Any) -> NDArray[Any]:
    """As `from_capsule`, on any device. The elements of one on a GPU must not be touched."""
    held = _tensor_in(capsule)
    if held.lanes != 1 or held.bits % 8:
        raise BadTypeError("Treadle reads a tensor of DLPack's only if it holds scalars")
    kind = TypeCode(held.code).name.lower()
    dtype = DataType(kind.replace("8e", "8_e") if "8e" in kind else f"{kind}{held.bits}").numpy
    steps = held.strides[: held.ndim] if held.strides else None
    strides = (steps and tuple(step * dtype.itemsize for step in steps)) or None
    return array_at(held.data + held.byte_offset, held.shape[: held.ndim], dtype, capsule, strides)


def array_at(
    start: int,
    shape: Sequence[int],
    dtype: np.dtype[Any],
    owner: object,
    strides: tuple[int, ...] | None = None,
) -> NDArray[Any]:
    """An array over memory that lives as long as `owner` does."""
    interface = {
        "version": 3,
        "shape": tuple(shape),
        "typestr": np.dtype(f"u{dtype.itemsize}").str,
        "data": (start or id(owner), False),  # an empty tensor may have none, which NumPy refuses
        "strides": strides,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).view(dtype)


def to_capsule(array: NDArray[Any], device: tuple[int, int] | None = None, **options: Any) -> Any:
    """`device` says where the elements really are, if NumPy only describes them."""
    dtype = DataType(array.dtype)
    is_foreign = dtype.is_float and dtype.type_code != TypeCode.FLOAT
    capsule = (array.view(f"u{dtype.itemsize}") if is_foreign else array).__dlpack__(**options)
    if is_foreign:
        _tensor_in(capsule).code = dtype.type_code
    if device is not None:
        held = _tensor_in(capsule)
        held.device_type, held.device_id = device
    return capsule
