"""Finds all that a model uses and Treadle lacks, so that one error can list it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping

from treadle.errors import UnsupportedError
from treadle.frontend.building.refusal import refuse
from treadle.frontend.onnx.ordering import named
from treadle.frontend.onnx.package import messages, native
from treadle.frontend.onnx.reading import DTYPES, dtype_name, read_attribute
from treadle.frontend.onnx.registry import find_converter, find_schema
from treadle.frontend.onnx.schemas import attributes_of, domain_of, has_body, opsets_of
from treadle.frontend.onnx.walk import Context, FunctionKey, function_key
from treadle.ir import limits
from treadle.ir.traversal import Steps, trampoline

_DTYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype", "output_type")


def refuse_unsupported(graph: messages.GraphProto, context: Context) -> None:
    opset, newest = context.opsets.get("", 1), native.defs.schema_version_map()[""][1]
    if not 1 <= opset <= newest:
        raise UnsupportedError(
            f"the model uses opset {opset}; the onnx package has 1 to {newest}"
            + ": pip install --upgrade onnx" * (opset > newest)
        )
    limits.NODES.check(trampoline(_expanded(graph.node, context, {})), "the model")
    survey = _Survey(context)
    survey.graph(graph, context.opsets, "")
    while survey.called:
        function = survey.called.pop()
        opsets = {**context.opsets, **opsets_of(function.opset_import)}
        survey.nodes(function.node, opsets, f"{function.name}/")
    refuse(f"the model (opset {opset})", survey.missing)


def _expanded(
    nodes: Iterable[messages.NodeProto], context: Context, known: dict[FunctionKey, int]
) -> Steps[int]:
    """How many nodes there are once each call of a local function is replaced by its body."""
    count = 0
    for node in nodes:
        if (key := function_key(node)) in context.functions and key not in known:
            known[key] = 1  # for a function that calls itself, which the walk refuses
            known[key] += yield _expanded(context.functions[key].node, context, known)
        count += known.get(key, 1)
        for attribute in node.attribute:
            if attribute.HasField("g"):
                count += yield _expanded(attribute.g.node, context, known)
    return count


class _Survey:
    def __init__(self, context: Context) -> None:
        self.missing: dict[str, list[str]] = defaultdict(list)
        self.called: list[messages.FunctionProto] = []
        """The local functions that are in use, and yet to be surveyed."""
        self._functions, self._unseen = context.functions, set(context.functions)

    def graph(self, graph: messages.GraphProto, opsets: Mapping[str, int], prefix: str) -> None:
        codes = {info.name: info.type.tensor_type.elem_type for info in graph.input}
        tensors = [*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)]
        for name, code in (codes | {tensor.name: tensor.data_type for tensor in tensors}).items():
            self._element_type(code, name)
        self.nodes(graph.node, opsets, prefix)

    def nodes(
        self, nodes: Iterable[messages.NodeProto], opsets: Mapping[str, int], prefix: str
    ) -> None:
        for own_name, node in named(nodes):
            name, key = prefix + own_name, function_key(node)
            if key in self._unseen:
                self._unseen.remove(key)
                self.called.append(self._functions[key])
            if key not in self._functions:
                self._operator(name, node, opsets)
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    self.graph(attribute.g, opsets, f"{name}/")
                elif attribute.HasField("t"):
                    self._element_type(attribute.t.data_type, name)

    def _operator(self, name: str, node: messages.NodeProto, opsets: Mapping[str, int]) -> None:
        domain = domain_of(node.domain)
        identity = node.op_type, opsets.get(domain, 1), domain
        converter, schema = find_converter(*identity), find_schema(*identity)
        title = f"{domain}.{node.op_type}" if domain else node.op_type
        if not converter and not (schema and has_body(schema)):
            self.missing[f"operator {title}"].append(name)
            return
        for attribute in node.attribute:
            key = attribute.name
            is_read = converter is None or key in converter.signature.parameters
            if not is_read or (schema is not None and key not in attributes_of(schema)):
                self.missing[f"attribute {key} of {title}"].append(name)
            elif attribute.ref_attr_name:
                continue
            elif key in _DTYPE_ATTRIBUTES and attribute.type == messages.AttributeProto.INT:
                self._element_type(attribute.i, name)
            elif converter and key in converter.choices:
                value = read_attribute(attribute)
                if value not in converter.choices[key]:
                    self.missing[f"attribute {key}={value!r} of {title}"].append(name)

    def _element_type(self, code: int, name: str) -> None:
        if code and code not in DTYPES:
            self.missing[f"element type {dtype_name(code)}"].append(name)
