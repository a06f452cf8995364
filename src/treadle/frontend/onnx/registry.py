"""The table of converters. A converter's signature says what it reads of a node:

    @converts("Flatten")
    def flatten(b: Builder, data: Value, axis: int = 1) -> Value: ...

Inputs arrive by position, an omitted one as None, and attributes by name. So one parameter serves
for what is an attribute in an old opset and an input in a new one. An attribute that has no
parameter, or a value outside its parameter's `Literal`, is refused before any node is converted.

An operator with no converter is expanded by the function body that ONNX defines for it. So is a
node whose converter returns `NotImplemented`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Literal, TypeVar, get_args, get_origin

from treadle.frontend.onnx.package import native
from treadle.frontend.onnx.schemas import Schema

NEWEST_OPSET = 29
"""The converters follow the schemas up to this opset. A later schema may mean something else."""

MICROSOFT = "com.microsoft"
"""The domain of ONNX Runtime's own operators. It has one version, and no schemas in `onnx`."""

Convert = TypeVar("Convert", bound=Callable[..., Any])


@dataclass(frozen=True)
class Converter:
    convert: Callable[..., Any]

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.convert)

    @cached_property
    def choices(self) -> dict[str, tuple[object, ...]]:
        """The values that each attribute of a closed set may have."""
        parameters = inspect.signature(self.convert, eval_str=True).parameters
        hints = ((name, parameter.annotation) for name, parameter in parameters.items())
        return {name: get_args(hint) for name, hint in hints if get_origin(hint) is Literal}


CONVERTERS: dict[tuple[str, str], dict[int, Converter]] = {}
"""For each domain and operator, its converters by the first version that each handles."""


def converts(op_type: str, since: int = 1, domain: str = "") -> Callable[[Convert], Convert]:
    """Register a converter, for the versions from `since` up to that of the next converter."""

    def register(convert: Convert) -> Convert:
        CONVERTERS.setdefault((domain, op_type), {})[since] = Converter(convert)
        return convert

    return register


@cache
def find_schema(op_type: str, opset: int, domain: str = "") -> Schema | None:
    is_known = native.defs.has_schema(op_type, opset, domain)
    return native.defs.get_schema(op_type, opset, domain) if is_known else None


def find_converter(op_type: str, opset: int, domain: str = "") -> Converter | None:
    """The converter for what an operator means in this opset."""
    versions = CONVERTERS.get((domain, op_type), {})
    if not native.defs.has_schema(op_type, domain):  # one of ONNX Runtime's
        return versions.get(1)
    schema = find_schema(op_type, opset, domain)
    if schema is None or schema.since_version > NEWEST_OPSET:
        return None
    earlier = [since for since in versions if since <= schema.since_version]
    return versions[max(earlier)] if earlier else None
