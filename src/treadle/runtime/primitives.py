"""What the virtual machine does in Python, between stretches. None of it is tensor arithmetic.

A primitive whose name starts with `relax.` is how the operator of that name runs.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle.dtype import DataType
from treadle.errors import (
    BadDtypeError,
    BadIndexError,
    BadTypeError,
    BadValueError,
    CheckError,
    Error,
)
from treadle.runtime.array import Array
from treadle.runtime.device import Device
from treadle.runtime.program import Kind
from treadle.runtime.registry import ShapeTuple, get_global_func
from treadle.runtime.tensor import (
    StandIn,
    Tensor,
    adopted_if_on_gpu,
    aligned_empty,
    as_array,
    tensor,
)
from treadle.runtime.writes import WRITE_INPUTS, write_inputs


def _is_tuple(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | ShapeTuple)


def _described(value: object) -> str:
    kind = type(value).__name__
    return f"a {kind} of {len(value)}" if isinstance(value, tuple | list) else f"of type {kind}"


def as_tensor(value: Any) -> Tensor:
    """Shares the elements if they are dense and in this machine's byte order, else a `StandIn`."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value := adopted_if_on_gpu(value), Tensor):
        return value
    array = as_array(value)
    try:
        return (
            Tensor(array) if array.flags.c_contiguous and array.dtype.isnative else StandIn(array)
        )
    except MemoryError:
        raise Error(f"there is not enough memory for a dense copy of {array.shape}") from None


def field(position: int, whole: Any) -> Any:
    if not (type(whole) is Array or _is_tuple(whole)) or position >= len(whole):
        raise BadTypeError(
            f"expected a tuple with a field {position}, but this is {_described(whole)}"
        )
    return whole[position]


def check_tuple(what: str, length: int, value: Any) -> None:
    if not _is_tuple(value) or len(value) != length:
        error = BadValueError if _is_tuple(value) else BadTypeError
        raise error(f"{what} must be a tuple of {length}, but is {_described(value)}")


def check_function(what: str, value: object) -> None:
    if not callable(value):
        raise BadTypeError(f"{what} must be a function, but is {_described(value)}")


def check(what: str, kind: Kind, dtype: str, ndim: int, value: Any) -> Any:
    """Gives the value as the machine holds one of its kind. `dtype` may be "" and `ndim` -1."""
    if kind == "tensor" and (hasattr(value, "__dlpack__") or isinstance(value, np.generic)):
        value = as_tensor(value)
        if dtype and value.dtype != dtype:
            raise BadDtypeError(f"{what} must have dtype {dtype}, but has {value.dtype}")
        rank = len(value.shape)
    elif kind == "shape" and _is_shape(value):
        value, rank = ShapeTuple(value), len(value)
    elif kind == "scalar" and (dtype == "handle" or isinstance(value, numbers.Real | np.bool_)):
        return value
    else:
        raise BadTypeError(f"{what} must be a {kind}, but is {_described(value)}")
    if ndim not in (-1, rank):
        raise BadValueError(f"{what} must have ndim {ndim}, but has ndim {rank}")
    return value


def _is_shape(value: object) -> bool:
    if not isinstance(value, tuple | list):
        return False
    return all(type(n) is int or isinstance(n, numbers.Integral) for n in value)


def check_shape(what: str, declared: Sequence[int], actual: Sequence[int]) -> None:
    if tuple(declared) != tuple(actual):
        raise BadValueError(f"{what} must have the shape {declared}, but has {actual}")


def truth(condition: Any) -> bool:
    if isinstance(condition, numbers.Real):
        return bool(condition)
    array = as_array(condition)
    if array.size != 1:
        raise BadValueError(f"a condition has one element, but this has the shape {array.shape}")
    return bool(array)


def _shown(value: Any) -> str:
    if isinstance(value, Tensor):
        return str(value.array)
    return f"({', '.join(map(_shown, value))})" if _is_tuple(value) else str(value)


def _formatted(template: str, values: Sequence[Any], separator: str) -> str:
    texts = list(map(_shown, values))
    try:
        return template.format(*texts) if template else separator.join(texts)
    except (LookupError, ValueError, AttributeError) as error:
        raise BadValueError(f"{template!r} cannot format {len(texts)} values: {error}") from None


def assert_op(condition: Any, template: str = "", *values: Any) -> tuple[()]:
    if not truth(condition):
        raise CheckError(_formatted(template, values, ", ") or "Assertion Failed")
    return ()


def print_values(template: str = "", *values: Any) -> tuple[()]:
    print(_formatted(template, values, " "))
    return ()


def allocate(shape: Sequence[int], dtype: str, device: Device = Device()) -> Tensor:
    if min(shape, default=0) >= 0:
        if device.type != "cpu":
            return device.driver.empty(shape, DataType(dtype).numpy)
        try:
            return Tensor(aligned_empty(shape, DataType(dtype).numpy))
        except (MemoryError, ValueError):
            pass
    raise Error(f"cannot allocate a tensor of {dtype} with the shape {tuple(shape)}")


def allocators(home: Device) -> dict[str, Callable[..., Tensor]]:
    """The primitives that make storage. It is at `home` if its device is 0, or else on the host."""

    def at(shape: Sequence[int], dtype: str, device: int) -> Tensor:
        return allocate(shape, dtype, Device() if device else home)

    return {
        "relax.builtin.alloc_tensor": lambda shape, dtype, device, scope: at(shape, dtype, device),
        "relax.memory.alloc_storage": lambda size, device, *kind: at(size, "uint8", device),
        "relax.vm.alloc_storage": lambda shape, device, dtype, scope: at(shape, dtype, device),
    }


def view(data: Any, shape: Any = (), dtype: Any = (), offset: Any = ()) -> Tensor:
    """`R.memory.view`, where an empty tuple stands for what does not change."""
    source = as_tensor(data)
    extents = shape if shape or isinstance(shape, ShapeTuple) else source.shape
    return source._create_view(extents, dtype or None, offset or 0)


def _axis(data: Tensor, axis: int) -> int:
    if not 0 <= axis < len(data.shape):
        raise BadIndexError(f"a tensor of shape {data.shape} has no axis {axis}")
    return axis


def _shape_from(data: Any) -> ShapeTuple:
    extents = as_array(data)
    if extents.ndim != 1 or extents.dtype.kind not in "iu":
        raise BadTypeError(f"a shape is a vector of integers, not {extents.dtype} {extents.shape}")
    return ShapeTuple(extents.tolist())


def _tensor_in(storage: Any, offset: int, shape: Sequence[int], dtype: str, device: int) -> Tensor:
    return view(storage, shape, dtype, offset)


def _on_tensor(read: Callable[..., Any]) -> Callable[..., Any]:
    return lambda data, *rest: read(as_tensor(data), *rest)


_OF_TENSORS: dict[str, Callable[..., Any]] = {
    "relax.shape_of": lambda data: ShapeTuple(data.shape),
    "relax.memory.ensure_zero_offset": lambda x: x.copyto(x.device) if x.byte_offset else x,
    "relax.inspect.tensor_dtype_code": lambda data: int(data.dtype.type_code),
    "relax.inspect.tensor_dtype_bits": lambda data: data.dtype.bits,
    "relax.inspect.tensor_dtype_lanes": lambda data: data.dtype.lanes,
    "relax.inspect.tensor_ndim": lambda data: len(data.shape),
    "relax.inspect.tensor_shape_i": lambda data, axis: data.shape[_axis(data, axis)],
    "relax.inspect.tensor_stride_i": lambda data, i: math.prod(data.shape[_axis(data, i) + 1 :]),
    "relax.inspect.tensor_byte_offset": lambda data: data.byte_offset,
    "relax.inspect.tensor_elem_offset": lambda data: data.byte_offset // data.dtype.itemsize,
}

PRIMITIVES: dict[str, Callable[..., Any]] = {
    "identity": lambda value: value,
    "float": float,
    "dtype": DataType,
    "shape": lambda *extents: ShapeTuple(extents),
    "tuple": lambda *fields: fields,
    "field": field,
    "registered": get_global_func,
    "check": check,
    "check_tuple": check_tuple,
    "check_function": check_function,
    "check_shape": check_shape,
    "relax.null_value": lambda: None,
    "relax.print": print_values,
    WRITE_INPUTS: write_inputs,
    "relax.assert_op": assert_op,
    "relax.shape_to_tensor": lambda shape: tensor(np.array(shape, np.int64)),
    "relax.tensor_to_shape": _shape_from,
    **allocators(Device()),
    "relax.memory.alloc_tensor": _tensor_in,
    "relax.memory.view": view,
    **{name: _on_tensor(read) for name, read in _OF_TENSORS.items()},
    "relax.vm.alloc_tensor": _tensor_in,
}
