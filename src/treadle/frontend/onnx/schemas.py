"""What ONNX's schemas say: whether a node is well formed, and the function body that defines it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias

from treadle.errors import BadTypeError, BadValueError, UnsupportedError
from treadle.frontend.building.values import Item, Tensors, Value
from treadle.frontend.onnx.package import messages, native
from treadle.frontend.onnx.reading import CODES
from treadle.tir import IntImm

Schema: TypeAlias = Any
"""A `onnx.defs.OpSchema`, whose type stubs lack what concerns function bodies."""

_OPTION = native.defs.OpSchema.FormalParameterOption


def opsets_of(imports: Iterable[messages.OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(entry.domain): entry.version for entry in imports}


def domain_of(spelling: str) -> str:
    return "" if spelling == "ai.onnx" else spelling


@dataclass(frozen=True)
class _Input:
    name: str
    is_optional: bool
    variable: str | None
    """The type variable that it shares with other inputs."""
    kinds: frozenset[str]


def _kind(spelling: str) -> str:
    """The kind of value that a type of ONNX's, or a dtype, is. Within one, any width will do."""
    if "seq(" in spelling:
        return "a sequence"
    if "float" in spelling or "double" in spelling:
        return "floats"
    return "integers" if "int" in spelling else "bools" if "bool" in spelling else "strings"


@cache
def _inputs(schema: Schema) -> list[_Input]:
    return [
        _Input(
            formal.name,
            formal.option == _OPTION.Optional or any("optional" in t for t in formal.types),
            formal.type_str if formal.is_homogeneous else None,
            frozenset(map(_kind, formal.types)),
        )
        for formal in schema.inputs
    ]


@cache
def attributes_of(schema: Schema) -> dict[str, Any]:
    return dict(schema.attributes)


def check_node(schema: Schema, node: messages.NodeProto, inputs: Sequence[Item]) -> None:
    for side, count, least, most in (
        ("inputs", len(inputs), schema.min_input, schema.max_input),
        ("outputs", len(node.output), schema.min_output, schema.max_output),
    ):
        if not least <= count <= most:
            limit = f"at least {least}" if count < least else f"at most {most}"
            raise BadValueError(f"it has {count} {side}, but takes {limit}")
    given = {attribute.name: attribute.type for attribute in node.attribute}
    for name, declared in attributes_of(schema).items():
        if declared.required and name not in given:
            raise BadValueError(f"the attribute `{name}` is missing")
        if name in given and given[name] != declared.type.value:
            actual = messages.AttributeProto.AttributeType.Name(given[name])
            raise BadTypeError(f"the attribute `{name}` must be {declared.type.name}, not {actual}")
    _check_inputs(_inputs(schema), inputs)


def _check_inputs(formals: Sequence[_Input], inputs: Sequence[Item]) -> None:
    dtypes: dict[str, str] = {}
    for position, item in enumerate(inputs):
        formal = formals[min(position, len(formals) - 1)]
        if item is None:
            if not formal.is_optional:
                raise BadValueError(f"input {position} ({formal.name}) cannot be omitted")
            continue
        kind = item.dtype if isinstance(item, Value) else "seq()"
        if _kind(kind) not in formal.kinds:
            found = item.dtype if isinstance(item, Value) else "a sequence"
            allowed = " or ".join(sorted(formal.kinds))
            raise BadTypeError(f"input {position} ({formal.name}) must hold {allowed}, not {found}")
        if formal.variable and (first := dtypes.setdefault(formal.variable, kind)) != kind:
            raise BadTypeError(f"the operands must have one dtype, but have {first} and {kind}")


def has_body(schema: Schema) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)


def function_body(
    schema: Schema, opset: int, node: messages.NodeProto, inputs: Sequence[Item]
) -> messages.FunctionProto:
    """The operator in terms of others. Its attributes' defaults are the schema's."""

    def nearest(versions: Sequence[int]) -> int:
        return max((version for version in versions if version <= opset), default=min(versions))

    if schema.has_context_dependent_function:
        version = nearest(schema.context_dependent_function_opset_versions)
        types = [_type_of(item).SerializeToString() for item in inputs]
        try:
            text = schema.get_context_dependent_function_with_opset_version(
                version, node.SerializeToString(), types
            )
        except (RuntimeError, ValueError, native.shape_inference.InferenceError) as error:
            raise BadValueError(str(error)) from None
    else:
        text = schema.get_function_with_opset_version(nearest(schema.function_opset_versions))
    if not text:
        raise UnsupportedError("ONNX defines no function body for these inputs and attributes")
    body = messages.FunctionProto()
    body.ParseFromString(text)
    for attribute in attributes_of(schema).values():
        if (default := messages.AttributeProto.FromString(attribute._default_value)).type:
            body.attribute_proto.append(default)
    return body


def _type_of(item: Item) -> messages.TypeProto:
    described = messages.TypeProto()
    if isinstance(item, Tensors):
        first = item.values[0] if item.values else None
        described.sequence_type.elem_type.CopyFrom(_type_of(first))
    elif item is not None:
        described.tensor_type.elem_type = CODES[item.dtype]
        described.tensor_type.shape.SetInParent()
        for extent in item.shape:
            known = extent.value if isinstance(extent, IntImm) else None
            described.tensor_type.shape.dim.add(dim_value=known)
    return described
