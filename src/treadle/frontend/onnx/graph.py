"""The walk over a model's graph: first to list what is unsupported, then to convert each node."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import onnx
from onnx import AttributeProto, checker, defs, helper

from treadle import relax
from treadle.errors import BadTypeError, BadValueError, Error, UnsupportedError
from treadle.frontend.onnx import operators  # noqa: F401 (fills the registry)
from treadle.frontend.onnx.builder import Builder, Value
from treadle.frontend.onnx.reading import DTYPES, dtype_name, read_tensor
from treadle.frontend.onnx.registry import Converter, find_converter
from treadle.frontend.onnx.signature import Extent, Signature
from treadle.ir.module import IRModule
from treadle.ir.span import SourceName, Span

_DEFAULT_DOMAINS = ("", "ai.onnx")
_NAMES_SHOWN = 3


def from_onnx(
    model: onnx.ModelProto,
    shape_dict: Mapping[str, Sequence[Extent]] | None = None,
    dtype_dict: str | Mapping[str, str] | None = "float32",
    opset: int | None = None,
    keep_params_in_input: bool = False,
    sanitize_input_names: bool = True,
    *,
    dims: Mapping[str, int] | None = None,
) -> IRModule:
    """Convert a model to a module whose function `main` is one dataflow block.

    `shape_dict` replaces the shapes of inputs, and `dtype_dict` gives the dtypes that the model
    leaves out. `dims` pins named sizes; the others are symbolic. `opset` replaces the model's own.
    With `keep_params_in_input` the weights follow the inputs as parameters, and their values are
    the attribute `params`. The attributes `input_names` and `output_names` hold the model's names.
    """
    if not isinstance(model, onnx.ModelProto):
        raise BadTypeError(f"expected an onnx.ModelProto, not {type(model).__name__}")
    graph = model.graph
    opset = _opset_of(model) if opset is None else opset
    converters = _choose_converters(graph, opset)

    values = {tensor.name: Value.constant(read_tensor(tensor)) for tensor in graph.initializer}
    signature = Signature(dims or {}, sanitize_input_names)
    fed = [info for info in graph.input if info.name not in values]
    params = signature.inputs(fed, shape_dict or {}, dtype_dict or "float32")
    outputs = [info.name for info in graph.output]
    attrs: dict[str, Any] = {"output_names": outputs}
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
            walk = _Walk(Builder(blocks), values, opset)
            for name, node in _named_nodes(graph):
                walk.convert(name, node, converters[node.op_type])
            result = blocks.emit_output(walk.result(outputs))
        blocks.emit_func_output(result)
    return blocks.get()


def _opset_of(model: onnx.ModelProto) -> int:
    for entry in model.opset_import:
        if entry.domain in _DEFAULT_DOMAINS:
            return int(entry.version)
    raise BadValueError("the model does not say which version of ONNX's operators it uses")


def _named_nodes(graph: onnx.GraphProto) -> Iterator[tuple[str, onnx.NodeProto]]:
    return ((node.name or f"{node.op_type}_{i}", node) for i, node in enumerate(graph.node))


def _choose_converters(graph: onnx.GraphProto, opset: int) -> dict[str, Converter]:
    """Give each operator's converter, or raise one error that lists all that is unsupported."""
    newest = defs.onnx_opset_version()
    if not 1 <= opset <= newest:
        raise UnsupportedError(f"the model uses opset {opset}; the onnx package has 1 to {newest}")
    kinds = {node.op_type for node in graph.node}
    converters = {kind: found for kind in kinds if (found := find_converter(kind, opset))}
    missing: dict[str, list[str]] = defaultdict(list)
    for name, node in _named_nodes(graph):
        if node.domain not in _DEFAULT_DOMAINS:
            missing[f"operator {node.domain}.{node.op_type}"].append(name)
        elif node.op_type not in converters:
            missing[f"operator {node.op_type}"].append(name)
        else:
            for attribute in node.attribute:
                if attribute.name not in converters[node.op_type].attributes:
                    missing[f"attribute {attribute.name} of {node.op_type}"].append(name)
    codes = {info.name: info.type.tensor_type.elem_type for info in graph.input}
    codes |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    for name, code in codes.items():
        if code and code not in DTYPES:
            missing[f"element type {dtype_name(code)}"].append(name)
    for sparse in graph.sparse_initializer:
        missing["sparse initialiser"].append(sparse.values.name)
    if missing:
        lines = [
            f"  {what} ({len(names)}×): {', '.join(names[:_NAMES_SHOWN])}"
            + (", ..." if len(names) > _NAMES_SHOWN else "")
            for what, names in sorted(missing.items())
        ]
        heading = f"the model (opset {opset}) uses what Treadle does not support:"
        raise UnsupportedError("\n".join([heading, *lines]))
    return converters


class _Walk:
    """Converts nodes in order, and holds the value of each name that is defined so far."""

    def __init__(self, builder: Builder, values: dict[str, Value], opset: int) -> None:
        self._builder = builder
        self._values = values
        self._skipped: dict[str, str] = {}
        """Optional outputs that no converter gave. They matter only if something reads them."""
        self._context = checker.C.CheckerContext()
        self._context.ir_version = onnx.IR_VERSION
        self._context.opset_imports = dict.fromkeys(_DEFAULT_DOMAINS, opset)

    def convert(self, name: str, node: onnx.NodeProto, converter: Converter) -> None:
        self._builder.span = Span(SourceName(name))
        self._builder.output_count = len(node.output)
        try:
            self._check(node)
            inputs = [self._read(input_name) if input_name else None for input_name in node.input]
            attributes = {attribute.name: _attribute(attribute) for attribute in node.attribute}
            converted = converter.convert(self._builder, *inputs, **attributes)
        except Error as error:
            raise type(error)(f"node {name!r} ({node.op_type}): {error}") from None
        results = [converted] if isinstance(converted, Value) else converted
        self._values.update(zip(node.output, results, strict=False))
        for index, output in list(enumerate(node.output))[len(results) :]:
            self._skipped[output] = f"output {index} of {node.op_type} (node {name!r})"

    def _check(self, node: onnx.NodeProto) -> None:
        try:
            checker.check_node(node, self._context)
        except checker.ValidationError as error:
            raise BadValueError(str(error).partition("\n")[0]) from None
        if "" in node.input and _is_variadic(node.op_type):
            raise BadValueError(f"input {list(node.input).index('')} cannot be omitted")
        for output in node.output:
            if output and output in self._values:
                raise BadValueError(f"it defines {output!r}, which is defined already")

    def _read(self, name: str) -> Value:
        if name in self._skipped:
            raise UnsupportedError(f"{name!r} is {self._skipped[name]}, which is not supported")
        if name not in self._values:
            raise BadValueError(f"no input, initialiser or earlier node defines {name!r}")
        return self._values[name]

    def result(self, names: Sequence[str]) -> relax.Expr:
        if not names:
            raise BadValueError("the model has no outputs")
        outputs = [self._builder.expr(self._read(name)) for name in names]
        return outputs[0] if len(outputs) == 1 else relax.Tuple(outputs)


def _is_variadic(op_type: str) -> bool:
    last = defs.get_schema(op_type).inputs[-1]
    return last.option == defs.OpSchema.FormalParameterOption.Variadic


def _attribute(attribute: AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return read_tensor(value)
    return value.decode(errors="replace") if isinstance(value, bytes) else value
