"""The walk that converts a graph's nodes in order, and enters its subgraphs."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeAlias

import torch
from torch import fx

from treadle import relax, tir
from treadle.errors import Error, InternalError
from treadle.frontend.building.builder import Builder
from treadle.frontend.building.values import Value
from treadle.frontend.torch.registry import CONVERTERS, name_of, origin
from treadle.frontend.torch.tensors import as_array, read_dtype
from treadle.frontend.torch.writes import unseen_writes
from treadle.ir.span import SourceName, Span
from treadle.te.topi.shapes import shown


@dataclass(frozen=True)
class Importer:
    """What a user's converter sees: the expressions of the node's operands, and the builder."""

    env: Mapping[fx.Node, Any]
    block_builder: relax.BlockBuilder

    def retrieve_args(self, node: fx.Node) -> Any:
        return fx.node.map_arg(node.args, self.env.__getitem__)


Custom: TypeAlias = Mapping[str, Callable[[fx.Node, Importer], relax.Expr]]
"""A user's converters, by names such as "add.Tensor" and "relu.default"."""


def _graphs(module: fx.GraphModule) -> list[fx.Graph]:
    return [part.graph for part in module.modules() if isinstance(part, fx.GraphModule)]


def calls(module: fx.GraphModule) -> Iterator[fx.Node]:
    """Those of a graph and of all its subgraphs."""
    return (n for graph in _graphs(module) for n in graph.nodes if n.op == "call_function")


@dataclass(frozen=True)
class Graph:
    """A graph of ATen operators."""

    module: fx.GraphModule
    custom: Custom = field(default_factory=dict)
    failed: list[fx.Node] = field(default_factory=list)
    """The call at which a walk stopped, after those in its subgraphs."""

    @cached_property
    def _stand_ins(self) -> dict[fx.Node, str]:
        """A user's converters are for the operators that PyTorch's own tracing leaves."""
        graphs = () if self.custom else _graphs(self.module)
        return {node: name for graph in graphs for node, name in unseen_writes(graph)}

    def name(self, node: fx.Node) -> str:
        """That of the operator which a call is converted as."""
        return self._stand_ins.get(node) or name_of(node.target)

    def __call__(self, b: Builder, inputs: Sequence[Any]) -> list[Any]:
        """From a value for each placeholder to one for each output."""
        nodes, outer = list(self.module.graph.nodes), (b.span, b.outputs)
        placeholders = (node for node in nodes if node.op == "placeholder")
        values = dict(zip(placeholders, inputs, strict=True))
        for node in nodes:
            if node.op == "get_attr":
                values[node] = self._attribute(node.target)
            elif node.op == "call_function" and (node.users or node.target is not operator.getitem):
                b.span, b.outputs = Span(SourceName(node.name)), _wanted(node)
                try:
                    values[node] = self._checked(b, node, self._call(b, node, values))
                except Exception as error:
                    self.failed.append(node)
                    if not isinstance(error, Error):
                        raise
                    name, title = origin(node)
                    raise type(error)(f"node {name!r} ({title}): {error}") from None
        b.span, b.outputs = outer
        results = fx.node.map_arg(nodes[-1].args[0], values.__getitem__)
        return list(results) if isinstance(results, Sequence) else [results]

    def _checked(self, b: Builder, node: fx.Node, result: Any) -> Any:
        converter = CONVERTERS.get(self.name(node))
        return _as_traced(
            b, result, node.meta.get("val"), not (converter and converter.sets_dtypes)
        )

    def _attribute(self, path: str) -> Graph | Value:
        found = operator.attrgetter(path)(self.module)
        if isinstance(found, fx.GraphModule):
            return replace(self, module=found)
        return Value.constant(as_array(found).copy())

    def _call(self, b: Builder, node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
        if (convert := self.custom.get(node.target.__name__)) is None:
            return CONVERTERS[self.name(node)](b, node, values)
        operands = {operand: values[operand] for operand in node.all_input_nodes}
        env = {n: b.expr(x) if isinstance(x, Value) else x for n, x in operands.items()}
        expr = convert(node, Importer(env, b.blocks))
        fields = b.fields(expr if isinstance(expr, relax.Var) else b.emit(expr))
        is_single = isinstance(node.meta.get("val"), torch.Tensor)
        return Value.of(fields[0]) if is_single else list(map(Value.of, fields))


def _wanted(node: fx.Node) -> list[str]:
    """For each of several results, the name of a node that reads it."""
    used = (user for user in node.users if user.target is operator.getitem and user.users)
    readers = {user.args[1]: user.name for user in used}
    return [readers.get(position, "") for position in range(max(readers, default=-1) + 1)]


def _as_traced(b: Builder, result: Any, traced: Any, casts: bool) -> Any:
    """A result in the dtype that PyTorch found for it, which must have found the same shape.

    Symbolic extents are Treadle's own, since PyTorch's hold only for sizes of 2 or more.
    """
    if isinstance(result, list) and isinstance(traced, Sequence):
        return [_as_traced(b, *pair, casts) for pair in zip(result, traced, strict=False)]
    if not (isinstance(result, Value) and isinstance(traced, torch.Tensor)):
        return result
    pairs = zip(result.shape, traced.shape, strict=False)
    if result.rank != traced.ndim or any(
        isinstance(own, tir.IntImm) and isinstance(theirs, int) and own.value != theirs
        for own, theirs in pairs
    ):
        raise InternalError(f"the shape is {shown(result.shape)}, not {tuple(traced.shape)}")
    return b.cast(result, read_dtype(traced.dtype)) if casts else result
