"""ONNX's tensors, attributes and element types, read with an error that says what is wrong."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from google.protobuf.message import Message  # type: ignore[import-untyped]
from numpy.typing import NDArray

from treadle.dtype import DataType
from treadle.errors import BadValueError, UnsupportedError
from treadle.frontend.building.packing import bit_fields
from treadle.frontend.onnx.package import messages
from treadle.frontend.onnx.wire import RawData
from treadle.ir.late import late

_WIDTHS = 2, 4, 8, 16, 32, 64
DTYPES: dict[int, DataType] = {
    messages.TensorProto.DataType.Value(name): DataType(spelling)
    for name, spelling in {
        "BOOL": "bool",
        "FLOAT16": "float16",
        "BFLOAT16": "bfloat16",
        "FLOAT": "float32",
        "DOUBLE": "float64",
        **{f"{kind}{n}": f"{kind.lower()}{n}" for kind in ("INT", "UINT") for n in _WIDTHS},
    }.items()
    if name in messages.TensorProto.DataType.keys()  # noqa: SIM118 (an older onnx lacks some)
}
"""The element types that can be imported, by ONNX's code for them."""
_OWN_FIELDS = {
    "float32": "float_data",
    "float64": "double_data",
    "int32": "int32_data",
    "int64": "int64_data",
}
"""Where a tensor with no `raw_data` lists its elements as they are."""
_NAME = messages.TensorProto.DESCRIPTOR.fields_by_name["name"]

CODES = {dtype: code for code, dtype in DTYPES.items()}

# These import all of onnx, so they are kept for the rare cases.
_to_array = late("onnx.numpy_helper:to_array")
_attribute_value = late("onnx.helper:get_attribute_value")


def check_text(model: messages.ModelProto) -> None:
    """Refuse a name that is not UTF-8, which protobuf would hand over as bytes."""
    waiting: list[Any] = [model.graph, *model.functions, *model.opset_import]
    while waiting:
        message = waiting.pop()
        # Listing a tensor's fields would copy its data.
        is_tensor = isinstance(message, messages.TensorProto)
        for field, value in [(_NAME, message.name)] if is_tensor else message.ListFields():
            if field.name in ("doc_string", "metadata_props"):
                continue
            if field.type == field.TYPE_MESSAGE:
                waiting += [value] if isinstance(value, Message) else value
            elif field.type == field.TYPE_STRING:
                for text in [value] if isinstance(value, str | bytes) else value:
                    if isinstance(text, bytes):
                        raise BadValueError(f"the model's {field.name} {text!r} is not UTF-8")


def dtype_name(code: int) -> str:
    """What ONNX calls an element type."""
    known = code in messages.TensorProto.DataType.values()
    return messages.TensorProto.DataType.Name(code) if known else str(code)


def read_dtype(code: int) -> DataType:
    if code not in DTYPES:
        raise UnsupportedError(f"the element type {dtype_name(code)} is not supported")
    return DTYPES[code]


def read_tensor(tensor: messages.TensorProto, raw_data: memoryview | None = None) -> NDArray[Any]:
    """`raw_data` stands for the tensor's own, and is copied."""
    dtype = read_dtype(tensor.data_type)
    if tensor.data_location == messages.TensorProto.EXTERNAL:
        raise BadValueError(
            f"the data of the tensor {tensor.name!r} is in another file: give the model's path"
        )
    if min(tensor.dims, default=0) < 0:
        raise BadValueError(f"the tensor {tensor.name!r} has the shape {list(tensor.dims)}")
    try:
        if raw_data is None and not tensor.HasField("raw_data"):
            if dtype in _OWN_FIELDS:
                listed = getattr(tensor, _OWN_FIELDS[dtype])
                return np.array(listed, dtype.numpy).reshape(tensor.dims)
            return _to_array(tensor)  # type: ignore[no-any-return]
        content = tensor.raw_data if raw_data is None else np.array(raw_data).data.toreadonly()
        if dtype.is_int and dtype.bits < 8:
            return _unpacked(np.frombuffer(content, np.uint8), dtype, tensor.dims)
        return np.frombuffer(content, dtype.numpy).reshape(tensor.dims)
    except (ValueError, TypeError) as error:
        raise BadValueError(f"the tensor {tensor.name!r} is corrupt: {error}") from None


def _unpacked(packed: NDArray[np.uint8], dtype: DataType, shape: Sequence[int]) -> NDArray[Any]:
    count = math.prod(shape)
    if packed.size != -(-count * dtype.bits // 8):
        raise ValueError(f"{packed.size} bytes are not {count} elements of {dtype}")
    return bit_fields(packed, dtype.bits, count).view(dtype.numpy).reshape(shape)


def read_sparse(sparse: messages.SparseTensorProto) -> NDArray[Any]:
    values, indices = read_tensor(sparse.values), read_tensor(sparse.indices)
    try:
        dense = np.zeros(sparse.dims, values.dtype)
        flat = indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)
        dense.reshape(-1)[flat] = values
    except (ValueError, TypeError, IndexError, MemoryError) as error:
        raise BadValueError(f"the tensor {sparse.values.name!r} is corrupt: {error}") from None
    return dense


def read_initializers(
    graph: messages.GraphProto, raw_data: RawData | None = None
) -> dict[str, NDArray[Any]]:
    apart = raw_data or {}
    dense = {x.name: read_tensor(x, apart.get(i)) for i, x in enumerate(graph.initializer)}
    return dense | {sparse.values.name: read_sparse(sparse) for sparse in graph.sparse_initializer}


def read_attribute(attribute: messages.AttributeProto) -> Any:
    """A number, a string, an array, or a list of numbers or strings."""
    kinds = messages.AttributeProto
    match attribute.type:
        case _ if attribute.ref_attr_name:
            pass
        case kinds.INT:
            return attribute.i
        case kinds.FLOAT:
            return attribute.f
        case kinds.STRING:
            return attribute.s.decode(errors="replace")
        case kinds.INTS:
            return list(attribute.ints)
        case kinds.FLOATS:
            return list(attribute.floats)
        case kinds.STRINGS:
            return [text.decode(errors="replace") for text in attribute.strings]
        case kinds.TENSOR:
            return read_tensor(attribute.t)
        case kinds.SPARSE_TENSOR:
            return read_sparse(attribute.sparse_tensor)
    return _attribute_value(attribute)
