"""A model's file, and the files beside it that hold its weights."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath
from typing import BinaryIO

from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from treadle.errors import BadValueError
from treadle.frontend.onnx.package import messages
from treadle.frontend.onnx.wire import RawData, parse_apart
from treadle.runtime.systems import system


def read_model(path: str | os.PathLike[str]) -> messages.ModelProto:
    """Read an ONNX file, and any weights that it keeps in files beside it."""
    return _whole(*read_apart(Path(path)))


def read_apart(file: Path) -> tuple[messages.ModelProto, RawData]:
    """As `read_model`, but the bytes of the weights stay in the file, which is mapped."""
    model, raw_data = read_structure(file)
    take_external_data(model, raw_data, file)
    return model, raw_data


def read_structure(source: Path | bytes) -> tuple[messages.ModelProto, RawData]:
    """As `read_apart`, from a file or from its bytes, but no external data is read."""
    if isinstance(source, bytes):
        return _parsed(memoryview(source), "what was given")
    try:
        with source.open("rb") as stream:
            content = system.contents(stream)
    except OSError as error:
        raise BadValueError(f"cannot read the model {source}: {error.strerror}") from None
    return _parsed(content, str(source))


def take_external_data(model: messages.ModelProto, raw_data: RawData, file: Path) -> None:
    """Bring in the weights that a model keeps beside its `file`."""
    for position, tensor in enumerate(model.graph.initializer):
        if is_external(tensor):
            raw_data[position] = memoryview(_take_data(tensor, _opened(tensor, file)))
    for tensor in _external_tensors(model):
        tensor.raw_data = _take_data(tensor, _opened(tensor, file))


def supply_external_data(model: messages.ModelProto, contents: Mapping[str, bytes]) -> None:
    """Bring in the weights of those files whose contents are given."""
    known = {PurePath(os.path.normpath(name)).as_posix(): data for name, data in contents.items()}
    for tensor in _external_tensors(model) if known else ():
        if _location(tensor) in known:
            tensor.raw_data = _take_data(tensor, io.BytesIO(known[_location(tensor)]))


def external_files(path: Path) -> list[str]:
    """The other files that a model needs, relative to its folder."""
    return sorted({_location(tensor) for tensor in _external_tensors(read_structure(path)[0])})


def _whole(model: messages.ModelProto, raw_data: RawData) -> messages.ModelProto:
    while raw_data:
        position, data = raw_data.popitem()
        model.graph.initializer[position].raw_data = bytes(data)
    return model


def _parsed(content: memoryview, origin: str) -> tuple[messages.ModelProto, RawData]:
    refusal = f"{origin} is not an ONNX model, or is truncated"
    try:
        model, raw_data = parse_apart(content)
    except DecodeError:
        raise BadValueError(refusal) from None
    # Protobuf accepts an empty file, and one that was cut between two fields.
    if not (model.HasField("graph") and model.opset_import):
        raise BadValueError(f"{refusal}: it lacks a graph or opset")
    return model, raw_data


def is_external(tensor: messages.TensorProto) -> bool:
    return tensor.data_location == messages.TensorProto.EXTERNAL


def bodies(model: messages.ModelProto) -> Iterator[messages.GraphProto | messages.FunctionProto]:
    """The graph and the functions, and after each its subgraphs."""
    waiting: list[messages.GraphProto | messages.FunctionProto] = [model.graph, *model.functions]
    while waiting:
        yield (body := waiting.pop())
        waiting += [each.g for node in body.node for each in node.attribute if each.HasField("g")]


def graphs(model: messages.ModelProto) -> list[messages.GraphProto]:
    return [body for body in bodies(model) if isinstance(body, messages.GraphProto)]


def _external_tensors(model: messages.ModelProto) -> Iterator[messages.TensorProto]:
    for body in bodies(model):
        attributes = [attribute for node in body.node for attribute in node.attribute]
        tensors = [attribute.t for attribute in attributes if attribute.HasField("t")]
        if isinstance(body, messages.GraphProto):
            tensors += body.initializer
            tensors += [part for s in body.sparse_initializer for part in (s.values, s.indices)]
        yield from filter(is_external, tensors)


def _entry(tensor: messages.TensorProto, key: str, default: str) -> str:
    return next((str(entry.value) for entry in tensor.external_data if entry.key == key), default)


def _refusal(tensor: messages.TensorProto, reason: str) -> BadValueError:
    return BadValueError(
        f"cannot read the external data of the tensor {tensor.name!r} from "
        f"{_entry(tensor, 'location', '')!r}: {reason}"
    )


def _location(tensor: messages.TensorProto) -> str:
    location = PurePath(os.path.normpath(_entry(tensor, "location", "")))
    if location.anchor or ".." in location.parts:
        raise _refusal(tensor, "it lies outside the model's folder")
    return location.as_posix()


def _count(tensor: messages.TensorProto, key: str, default: int) -> int:
    try:
        return int(_entry(tensor, key, str(default)))
    except ValueError as error:
        raise _refusal(tensor, str(error)) from None


def place_of(tensor: messages.TensorProto) -> tuple[str, int]:
    """The file of an external tensor, relative to the model's folder, and its offset there."""
    return _location(tensor), _count(tensor, "offset", 0)


def _take_data(tensor: messages.TensorProto, stream: BinaryIO) -> bytes:
    """The bytes of an external tensor, which then is one no longer. The stream is closed."""
    with stream:
        size, start = stream.seek(0, os.SEEK_END), _count(tensor, "offset", 0)
        length = _count(tensor, "length", size - start)
        if not 0 <= start <= start + length <= size:
            raise _refusal(tensor, f"it has {size} bytes, so not {length} from the offset {start}")
        stream.seek(start)
        data = stream.read(length)
    tensor.data_location = messages.TensorProto.DEFAULT
    del tensor.external_data[:]
    return data


def _own_folders(model: Path) -> Iterator[Path]:
    """Where a link beside a model may lead. A model must not be able to read any other file.

    In the Hugging Face cache, each file of `CACHE/TYPE--OWNER--REPO/snapshots` is a link into the
    `blobs` of that repository, and from there perhaps into those that the whole cache shares.
    """
    yield (folder := model.parent.resolve())
    yield model.resolve().parent
    for above in folder.parents:
        if above.name == "snapshots" and "--" in above.parent.name:
            yield from (above.parent / "blobs", above.parent.parent / "blobs")


def _opened(tensor: messages.TensorProto, model: Path) -> BinaryIO:
    location = _location(tensor)
    try:
        file = (model.parent / location).resolve()
        if not any(map(file.is_relative_to, _own_folders(model))):
            raise ValueError("it is a link to outside the model's folder")
        if not file.is_file():
            raise ValueError(f"there is no such file in {model.parent}")
        return file.open("rb")
    except (OSError, ValueError, RuntimeError) as error:  # the last is for a loop of links
        raise _refusal(tensor, str(error)) from None
