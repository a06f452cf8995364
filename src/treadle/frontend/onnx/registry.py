"""The table of converters. A converter's signature says what it reads of a node:

    @converts("Flatten")
    def flatten(b: Builder, data: Value, axis: int = 1) -> Value: ...

Inputs arrive by position, an omitted one as None, and attributes by name. So one parameter serves
for what is an attribute in an old opset and an input in a new one, and an attribute that has no
parameter is refused before any node is converted.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from onnx import defs

from treadle.frontend.onnx.builder import Value

NEWEST_OPSET = 29
"""The converters follow the schemas up to this opset. A later schema may mean something else."""

Convert = TypeVar("Convert", bound=Callable[..., Value | Sequence[Value]])


@dataclass(frozen=True)
class Converter:
    convert: Callable[..., Value | Sequence[Value]]
    attributes: frozenset[str]


CONVERTERS: dict[str, dict[int, Converter]] = {}
"""For each operator, its converters by the first version of its schema that each handles."""


def converts(op_type: str, since: int = 1) -> Callable[[Convert], Convert]:
    """Register a converter, for the versions from `since` up to that of the next converter."""

    def register(convert: Convert) -> Convert:
        names = frozenset(inspect.signature(convert).parameters)
        CONVERTERS.setdefault(op_type, {})[since] = Converter(convert, names)
        return convert

    return register


def find_converter(op_type: str, opset: int) -> Converter | None:
    """The converter for what an operator of the default domain means in this opset."""
    if op_type not in CONVERTERS or not defs.has(op_type, opset):
        return None
    version = defs.get_schema(op_type, opset).since_version
    earlier = [since for since in CONVERTERS[op_type] if since <= version]
    return CONVERTERS[op_type][max(earlier)] if earlier and version <= NEWEST_OPSET else None
