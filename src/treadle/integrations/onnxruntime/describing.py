"""Makes a `Description`: from what a model declares, and then from how it was compiled."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from treadle.errors import UnsupportedError
from treadle.frontend.onnx import files
from treadle.frontend.onnx.package import messages
from treadle.frontend.onnx.reading import DTYPES, dtype_name
from treadle.integrations.onnxruntime.description import (
    Description,
    External,
    ModelMetadata,
    NodeArg,
    Shape,
)
from treadle.integrations.onnxruntime.values import tensor_type
from treadle.runtime.model import Model
from treadle.runtime.program import ValueSpec

_OVERRIDABLE_FROM = 4
"""Before this version of the IR, every initialiser had to be listed as an input."""
_NO_VERSION = 2**63 - 1


def declared(model: messages.ModelProto) -> Description:
    """Its external data must not have been read yet."""
    graph, weights = model.graph, dict(weights_of(model))
    defaults = {tensor.name for tensor in graph.initializer}
    defaults |= {sparse.values.name for sparse in graph.sparse_initializer}
    has_overridable = model.ir_version >= _OVERRIDABLE_FROM
    dims = (dim for info in graph.input for dim in info.type.tensor_type.shape.dim)
    free = ((dim.dim_param, dim.denotation) for dim in dims if not dim.HasField("dim_value"))
    return Description(
        inputs=[_argument(info) for info in graph.input if info.name not in defaults],
        outputs=list(map(_argument, graph.output)),
        overridable=[_argument(x) for x in graph.input if x.name in defaults and has_overridable],
        metadata=_metadata(model),
        tensors=[info.name for info in graph.output],
        weights={name: tensor and _external(tensor) for name, tensor in weights.items()},
        free_dimensions=list(dict.fromkeys(free)),
    )


def refined(description: Description, compiled: Model, output_names: Sequence[str]) -> Description:
    """With the types, ranks and fixed sizes that the compiler has found.

    `output_names` are the importer's, which may repeat. The compiled model's do not.
    """
    names = {n for arg in description.inputs for n in arg.shape if isinstance(n, str)}
    specs = {spec.name: spec for spec in compiled.inputs}
    inputs = [_merged(arg, specs[arg.name], set()) for arg in description.inputs]
    outputs, tensors = [], list[str | list[str]]()
    rest = deque(zip(output_names, compiled.outputs, strict=True))
    for arg in description.outputs:
        if rest and rest[0][0] == arg.name:
            _, spec = rest.popleft()
            outputs.append(_merged(arg, spec, names))
            tensors.append(spec.name)
            continue
        items: list[ValueSpec] = []
        while rest and rest[0][0] == f"{arg.name}[{len(items)}]":
            name, spec = rest.popleft()
            if name in description.tensors:
                raise UnsupportedError(f"the output {name!r} is named like a part of a sequence")
            items.append(spec)
        found = f"seq({tensor_type(items[0].dtype)})" if items else ""
        outputs.append(NodeArg(arg.name, arg.type or found, ()))
        tensors.append([item.name for item in items])
    return description._replace(inputs=inputs, outputs=outputs, tensors=tensors)


def weights_of(model: messages.ModelProto) -> Iterator[tuple[str, messages.TensorProto | None]]:
    """All that ONNX Runtime takes for an initialiser, with the tensor if there is a dense one."""
    for graph in files.graphs(model):
        yield from ((tensor.name, tensor) for tensor in graph.initializer)
        yield from ((sparse.values.name, None) for sparse in graph.sparse_initializer)
        for node in filter(is_constant, graph.node):
            yield node.output[0], next((a.t for a in node.attribute if a.HasField("t")), None)


def is_constant(node: messages.NodeProto) -> bool:
    return node.op_type == "Constant" and node.domain in ("", "ai.onnx") and len(node.output) == 1


def _merged(arg: NodeArg, spec: ValueSpec, names: set[str]) -> NodeArg:
    """Of the compiler's own names for sizes, only `names` mean anything to the user."""
    given: Shape = arg.shape if len(arg.shape) == len(spec.shape) else [None] * len(spec.shape)
    shape = [
        found if isinstance(found, int) or (found in names and not isinstance(own, str)) else own
        for own, found in zip(given, spec.shape, strict=True)
    ]
    kind = tensor_type(spec.dtype)
    return NodeArg(arg.name, f"optional({kind})" if arg.type.startswith("opt") else kind, shape)


def _argument(info: messages.ValueInfoProto) -> NodeArg:
    tensor = info.type.tensor_type
    if info.type.WhichOneof("value") in (None, "tensor_type") and not tensor.HasField("shape"):
        return NodeArg(info.name, _type(info.type), None)
    return NodeArg(info.name, _type(info.type), list(map(_extent, tensor.shape.dim)))


def _extent(dim: Any) -> int | str | None:
    is_fixed = dim.HasField("dim_value") and dim.dim_value >= 0
    return int(dim.dim_value) if is_fixed else dim.dim_param or None


def _type(kind: messages.TypeProto) -> str:
    match kind.WhichOneof("value"):
        case "tensor_type":
            return f"tensor({dtype_name(kind.tensor_type.elem_type).lower()})"
        case "sequence_type":
            return f"seq({_type(kind.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type(kind.optional_type.elem_type)})"
    return ""


def _external(tensor: messages.TensorProto) -> External | None:
    if not (files.is_external(tensor) and tensor.data_type in DTYPES):
        return None
    (location, offset), shape = files.place_of(tensor), list(tensor.dims)
    size = -(-math.prod(shape) * DTYPES[tensor.data_type].bits // 8)
    is_sound = min([offset, *shape]) >= 0  # the importer refuses any other, and says why
    return External(tensor.data_type, shape, location, offset, size) if is_sound else None


def _metadata(model: messages.ModelProto) -> ModelMetadata:
    def text(field: str | bytes) -> str:
        """Protobuf gives bytes for what is not UTF-8."""
        return field if isinstance(field, str) else field.decode(errors="replace")

    graph = model.graph
    fields = model.producer_name, graph.name, model.domain, model.doc_string, graph.doc_string
    producer, name, domain, description, graph_description = map(text, fields)
    version = model.model_version if model.HasField("model_version") else _NO_VERSION
    custom = {text(entry.key): text(entry.value) for entry in model.metadata_props}
    return ModelMetadata(producer, name, domain, description, graph_description, version, custom)
