"""Parses a model without its weights' bytes, which protobuf would copy in, and then out again."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from treadle.frontend.onnx.package import messages

RawData = dict[int, memoryview]
"""The `raw_data` that was left out of a graph's initialisers, by their positions."""

_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
"""In bytes, by wire type."""


def parse_apart(content: memoryview) -> tuple[messages.ModelProto, RawData]:
    """Like protobuf, this raises `DecodeError`."""
    model, raw_data = messages.ModelProto(), RawData()
    for graph in _merge_all_but("graph", model, content):
        model.graph.SetInParent()
        for tensor in _merge_all_but("initializer", model.graph, graph):
            for data in _merge_all_but("raw_data", model.graph.initializer.add(), tensor):
                raw_data[len(model.graph.initializer) - 1] = data
    return model, raw_data


def _merge_all_but(name: str, message: Any, content: memoryview) -> Iterator[memoryview]:
    """Read `content` into `message`, but for one field, and yield each value of that."""
    wanted = message.DESCRIPTOR.fields_by_name[name].number << 3 | _DELIMITED
    merged = at = 0
    while at < len(content):
        key, start = _varint(content, at)
        if key & 7 == _DELIMITED:
            size, start = _varint(content, start)
        elif key & 7 == _VARINT:
            size = _varint(content, start)[1] - start
        elif not (size := _FIXED_SIZES.get(key & 7, 0)):
            break  # a group or a mistake, which protobuf can tell apart
        if key == wanted and start + size <= len(content):
            message.MergeFromString(content[merged:at])
            merged = start + size
            yield content[start:merged]
        at = start + size
    message.MergeFromString(content[merged:])


def _varint(content: memoryview, start: int) -> tuple[int, int]:
    """A number, and where it ends."""
    value = 0
    for count, byte in enumerate(content[start : start + 10]):
        value |= (byte & 127) << 7 * count
        if byte < 128:
            return value, start + count + 1
    raise DecodeError("a number has no end")
