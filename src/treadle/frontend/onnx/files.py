"""A model's file, and the files beside it that hold its weights."""

from __future__ import annotations

import mmap
import os
from collections.abc import Iterator
from pathlib import Path, PurePath

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import TensorProto

from treadle.errors import BadValueError


def read_model(path: str | os.PathLike[str]) -> onnx.ModelProto:
    """Read an ONNX file, and any weights that it keeps in files beside it."""
    model = _read_structure(file := Path(path))
    for tensor in _external_tensors(model):
        tensor.raw_data = _read_data(tensor, file)
        tensor.data_location = TensorProto.DEFAULT
        del tensor.external_data[:]
    return model


def external_files(path: Path) -> list[str]:
    """The other files that a model needs, relative to its folder."""
    return sorted({_location(tensor) for tensor in _external_tensors(_read_structure(path))})


def parse_model(content: bytes | memoryview, origin: str) -> onnx.ModelProto:
    model, refusal = onnx.ModelProto(), f"{origin} is not an ONNX model, or is truncated"
    try:
        model.ParseFromString(content)
    except DecodeError:
        raise BadValueError(refusal) from None
    # Protobuf accepts an empty file, and one that was cut between two fields.
    if not (model.HasField("graph") and model.opset_import):
        raise BadValueError(f"{refusal}: it lacks a graph or opset")
    return model


def _read_structure(file: Path) -> onnx.ModelProto:
    try:
        with file.open("rb") as stream:
            # A mapping saves a copy of the weights, but cannot be empty.
            is_empty = not file.stat().st_size
            content = b"" if is_empty else mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise BadValueError(f"cannot read the model {file}: {error.strerror}") from None
    return parse_model(memoryview(content), str(file))


def _external_tensors(model: onnx.ModelProto) -> Iterator[TensorProto]:
    bodies: list[onnx.GraphProto | onnx.FunctionProto] = [model.graph, *model.functions]
    while bodies:
        body = bodies.pop()
        attributes = [attribute for node in body.node for attribute in node.attribute]
        bodies += [attribute.g for attribute in attributes if attribute.HasField("g")]
        tensors = [attribute.t for attribute in attributes if attribute.HasField("t")]
        if isinstance(body, onnx.GraphProto):
            tensors += body.initializer
            tensors += [part for s in body.sparse_initializer for part in (s.values, s.indices)]
        yield from (tensor for tensor in tensors if tensor.data_location == TensorProto.EXTERNAL)


def _entry(tensor: TensorProto, key: str, default: str) -> str:
    return next((str(entry.value) for entry in tensor.external_data if entry.key == key), default)


def _refusal(tensor: TensorProto, reason: str) -> BadValueError:
    return BadValueError(
        f"cannot read the external data of the tensor {tensor.name!r} from "
        f"{_entry(tensor, 'location', '')!r}: {reason}"
    )


def _location(tensor: TensorProto) -> str:
    location = PurePath(os.path.normpath(_entry(tensor, "location", "")))
    if location.anchor or ".." in location.parts:
        raise _refusal(tensor, "it lies outside the model's folder")
    return location.as_posix()


def _read_data(tensor: TensorProto, model: Path) -> bytes:
    location = _location(tensor)
    try:
        # In the Hugging Face cache, the model and its weights are links into one other folder.
        file, folders = (model.parent / location).resolve(), (model.parent, model.resolve().parent)
        if not any(file.is_relative_to(folder.resolve()) for folder in folders):
            raise ValueError("it is a link to outside the model's folder")
        if not file.is_file():
            raise ValueError(f"there is no such file in {model.parent}")
        size, start = file.stat().st_size, int(_entry(tensor, "offset", "0"))
        length = int(_entry(tensor, "length", str(size - start)))
        if not 0 <= start <= start + length <= size:
            raise ValueError(f"it has {size} bytes, so not {length} from the offset {start}")
        with file.open("rb") as stream:
            stream.seek(start)
            return stream.read(length)
    except (OSError, ValueError, RuntimeError) as error:  # the last is for a loop of links
        raise _refusal(tensor, str(error)) from None
