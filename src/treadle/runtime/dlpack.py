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
_VERSION, _VERSIONED = (1, 1), b"dltensor_versioned"
_OFFSETS = {b"dltensor": 0, _VERSIONED: 32}
"""Where the `DLTensor` lies in a capsule of each name."""
_READ_ONLY = 1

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


class _Header(ctypes.Structure):
    """What comes before the `DLTensor` in a versioned capsule."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
    )


def capsule_of(value: Any, **options: Any) -> Any:
    """A versioned one if the producer has them, since only those can be marked read-only."""
    try:
        return value.__dlpack__(max_version=_VERSION, **options)
    except TypeError:  # which is how DLPack has an older producer answer
        return value.__dlpack__(**options)


def plain_torch(tensor: Any, torch: Any) -> tuple[Any, bool]:
    """PyTorch's tensor without the flags that DLPack cannot carry, and whether it takes a write.

    A write would miss a tensor whose elements had to be worked out, and would mislead autograd.
    """
    plain = tensor.detach() if tensor.requires_grad else tensor
    if plain.is_neg() or plain.is_conj() or plain._is_zerotensor():
        return torch.empty_like(plain, memory_format=torch.contiguous_format).copy_(plain), False
    return plain, not (tensor.requires_grad and torch.is_grad_enabled())


def is_capsule(value: Any) -> bool:
    return type(value).__name__ == "PyCapsule"


def _tensor_in(capsule: Any) -> _DLTensor:
    name = _name_of(capsule)
    if name not in _OFFSETS:
        raise BadTypeError(f"expected a capsule of DLPack's that is not used up, not {capsule!r}")
    if (header := _header_in(capsule)) and header.major > _VERSION[0]:
        raise BadTypeError(f"Treadle reads version {_VERSION[0]} of DLPack, not {header.major}")
    return _DLTensor.from_address(_pointer_in(capsule, name) + _OFFSETS[name])


def _header_in(capsule: Any) -> _Header | None:
    is_versioned = _name_of(capsule) == _VERSIONED
    return _Header.from_address(_pointer_in(capsule, _VERSIONED)) if is_versioned else None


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
    if held.lanes != 1 or held.bits % 8 or held.code not in set(TypeCode):
        raise BadTypeError("Treadle reads a tensor of DLPack's only if it holds real scalars")
    if not held.data and all(held.shape[: held.ndim]):
        raise BadTypeError("this tensor has a shape, but no elements in memory")
    kind = TypeCode(held.code).name.lower()
    dtype = DataType(kind.replace("8e", "8_e") if "8e" in kind else f"{kind}{held.bits}").numpy
    steps = held.strides[: held.ndim] if held.strides else None
    strides = (steps and tuple(step * dtype.itemsize for step in steps)) or None
    header, start = _header_in(capsule), held.data + held.byte_offset
    is_writable = not (header and header.flags & _READ_ONLY)
    return array_at(start, held.shape[: held.ndim], dtype, capsule, strides, is_writable)


def array_at(
    start: int,
    shape: Sequence[int],
    dtype: np.dtype[Any],
    owner: object,
    strides: tuple[int, ...] | None = None,
    is_writable: bool = True,
) -> NDArray[Any]:
    """An array over memory that lives as long as `owner` does."""
    interface = {
        "version": 3,
        "shape": tuple(shape),
        "typestr": np.dtype(f"u{dtype.itemsize}").str,
        # An empty tensor may have no address, which NumPy refuses.
        "data": (start or id(owner), not is_writable),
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
