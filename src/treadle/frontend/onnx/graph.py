"""A model as a module."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from treadle import relax
from treadle.errors import BadTypeError, BadValueError, UnsupportedError
from treadle.frontend.building.builder import Builder
from treadle.frontend.building.values import Item, Tensors, Value
from treadle.frontend.onnx import operators  # noqa: F401 (fills the registry)
from treadle.frontend.onnx.files import read_apart
from treadle.frontend.onnx.package import messages
from treadle.frontend.onnx.reading import check_text, read_initializers
from treadle.frontend.onnx.schemas import opsets_of
from treadle.frontend.onnx.signature import Extent, Signature
from treadle.frontend.onnx.survey import refuse_unsupported
from treadle.frontend.onnx.walk import Context, convert_nodes, function_key
from treadle.frontend.onnx.wire import RawData
from treadle.ir.module import IRModule


def from_onnx(
    model: messages.ModelProto,
    shape_dict: Mapping[str, Sequence[Extent]] | None = None,
    dtype_dict: str | Mapping[str, str] | None = "float32",
    opset: int | None = None,
    keep_params_in_input: bool = False,
    sanitize_input_names: bool = True,
    *,
    dims: Mapping[str, int] | None = None,
    raw_data: RawData | None = None,
) -> IRModule:
    """Convert a model to a module whose function `main` is one dataflow block.

    `shape_dict` replaces the shapes of inputs, and `dtype_dict` gives the dtypes that the model
    leaves out. `dims` pins named sizes; the others are symbolic. `opset` replaces the model's own.
    With `keep_params_in_input` the weights follow the inputs as parameters, and their values are
    the attribute `params`. The attributes `input_names` and `output_names` hold the model's names.
    `raw_data` goes with a model from `read_apart`.
    """
    if not isinstance(model, messages.ModelProto):
        raise BadTypeError(f"expected an onnx.ModelProto, not {type(model).__name__}")
    check_text(model)
    graph = model.graph
    opsets = opsets_of(model.opset_import) | ({} if opset is None else {"": opset})
    if "" not in opsets and any(node.domain in ("", "ai.onnx") for node in graph.node):
        raise BadValueError("the model does not say which version of ONNX's operators it uses")
    if not graph.output:
        raise BadValueError("the model has no outputs")
    context = Context(opsets, {function_key(function): function for function in model.functions})
    refuse_unsupported(graph, context)

    known_as = _exported_linears(graph)
    weights = read_initializers(graph, raw_data).items()
    values = {name: Value.constant(array, known_as.get(name, name)) for name, array in weights}
    signature = Signature(dims or {}, sanitize_input_names)
    fed = [info for info in graph.input if info.name not in values]
    params = signature.inputs(fed, shape_dict or {}, dtype_dict or "float32")
    outputs = [info.name for info in graph.output]
    attrs: dict[str, Any] = {}
    if keep_params_in_input:
        attrs |= {"num_input": len(params), "params": []}
        for name, value in values.items():
            if isinstance(value.expr, relax.Constant):  # a tracked tensor is part of the structure
                params[name] = signature.parameter(name, value.shape, value.dtype)
                attrs["params"].append(value.expr.data)
    attrs["input_names"] = list(params)
    values |= {name: Value.of(param) for name, param in params.items()}

    blocks = relax.BlockBuilder()
    with blocks.function("main", list(params.values()), attrs):
        with blocks.dataflow():
            b = Builder(blocks)
            items = convert_nodes(b, graph.node, dict(values), outputs, context)
            fields = [_output(b, name, item) for name, item in zip(outputs, items, strict=True)]
            result = blocks.emit_output(fields[0] if len(fields) == 1 else relax.Tuple(fields))
        blocks.emit_func_output(result)
    mod = blocks.get()
    names = [each for pair in zip(outputs, items, strict=True) for each in _tensor_names(*pair)]
    mod["main"] = mod["main"].with_attr("output_names", names)
    return mod


def from_file(path: Path, dims: Mapping[str, int]) -> IRModule:
    model, raw_data = read_apart(path)
    return from_onnx(model, dims=dims, raw_data=raw_data)


def _tensor_names(name: str, item: Item) -> list[str]:
    """A compiled model returns a sequence as its tensors."""
    return (
        [f"{name}[{i}]" for i in range(len(item.values))] if isinstance(item, Tensors) else [name]
    )


def _exported_linears(graph: messages.GraphProto) -> dict[str, str]:
    """PyTorch stores a `Linear`'s weight transposed and nameless, but names its node."""
    return {
        weight: ".".join([*node.name.split("/")[1:-1], "weight.T"])
        for node in graph.node
        for weight in node.input[1:]
        if weight.startswith("onnx::MatMul_") and re.fullmatch("/.+/MatMul", node.name)
    }


def _output(b: Builder, name: str, item: Item) -> relax.Expr:
    if item is None:
        raise UnsupportedError(f"the output {name!r} is an empty optional, which has no value")
    if isinstance(item, Tensors):
        return relax.Tuple([b.expr(value) for value in item.values])
    return b.expr(item)
