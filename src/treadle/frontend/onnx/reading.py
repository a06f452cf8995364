"""ONNX's tensors, attributes and element types, read with an error that says what is wrong."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
from google.protobuf.message import Message  # type: ignore[import-untyped]
from numpy.typing import NDArray
from onnx import TensorProto, external_data_helper, helper, numpy_helper

from treadle.dtype import DataType
from treadle.errors import BadValueError, UnsupportedError

DTYPES: dict[int, DataType] = {
    TensorProto.DataType.Value(name): DataType(spelling)
    for name, spelling in {
        "BOOL": "bool",
        "FLOAT16": "float16",
        "BFLOAT16": "bfloat16",
        "FLOAT": "float32",
        "DOUBLE": "float64",
        **{f"{kind}{n}": f"{kind.lower()}{n}" for kind in ("INT", "UINT") for n in (8, 16, 32, 64)},
    }.items()
}
"""The element types that can be imported, by ONNX's code for them."""
_NAME = TensorProto.DESCRIPTOR.fields_by_name["name"]

CODES = {dtype: code for code, dtype in DTYPES.items()}


def check_text(model: onnx.ModelProto) -> None:
    """Refuse a name that is not UTF-8, which protobuf would hand over as bytes."""
    waiting: list[Any] = [model.graph, *model.functions, *model.opset_import]
    while waiting:
        message = waiting.pop()
        # Listing a tensor's fields would copy its data.
        is_tensor = isinstance(message, TensorProto)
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
    known = code in TensorProto.DataType.values()
    return TensorProto.DataType.Name(code) if known else str(code)


def read_dtype(code: int) -> DataType:
    if code not in DTYPES:
        raise UnsupportedError(f"the element type {dtype_name(code)} is not supported")
    return DTYPES[code]


def read_tensor(tensor: TensorProto) -> NDArray[Any]:
    read_dtype(tensor.data_type)
    if external_data_helper.uses_external_data(tensor):
        raise BadValueError(
            f"the data of the tensor {tensor.name!r} is in another file: give the model's path"
        )
    if min(tensor.dims, default=0) < 0:
        raise BadValueError(f"the tensor {tensor.name!r} has the shape {list(tensor.dims)}")
    try:
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError) as error:
        raise BadValueError(f"the tensor {tensor.name!r} is corrupt: {error}") from None


def read_sparse(sparse: onnx.SparseTensorProto) -> NDArray[Any]:
    values, indices = read_tensor(sparse.values), read_tensor(sparse.indices)
    try:
        dense = np.zeros(sparse.dims, values.dtype)
        flat = indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)
        dense.reshape(-1)[flat] = values
    except (ValueError, TypeError, IndexError, MemoryError) as error:
        raise BadValueError(f"the tensor {sparse.values.name!r} is corrupt: {error}") from None
    return dense


def read_initializers(graph: onnx.GraphProto) -> dict[str, NDArray[Any]]:
    dense = {tensor.name: read_tensor(tensor) for tensor in graph.initializer}
    return dense | {sparse.values.name: read_sparse(sparse) for sparse in graph.sparse_initializer}


def read_attribute(attribute: onnx.AttributeProto) -> Any:
    """A number, a string, an array, or a list of numbers or strings."""
    value = helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return read_tensor(value)
    if isinstance(value, onnx.SparseTensorProto):
        return read_sparse(value)
    if attribute.type == onnx.AttributeProto.STRINGS:
        return [text.decode(errors="replace") for text in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value
