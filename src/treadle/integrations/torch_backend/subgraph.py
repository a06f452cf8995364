"""Some nodes of a graph as a function of their own: in Relax, and for PyTorch to run."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import unset_fake_temporarily

from treadle.errors import UnsupportedError
from treadle.frontend.building.builder import Builder
from treadle.frontend.torch.function import as_module
from treadle.frontend.torch.signature import Signature, symbolic_axes
from treadle.frontend.torch.walk import Graph
from treadle.integrations.torch_backend.layouts import inverse, is_dense, is_permuted, memory_order
from treadle.ir.module import IRModule


class RefusedError(UnsupportedError):
    """These nodes cannot be converted."""

    def __init__(self, nodes: Sequence[fx.Node], cause: Exception) -> None:
        super().__init__(str(cause))
        self.nodes = nodes


class Subgraph:
    """The Relax function takes the tensors that are `fixed` and `varying`, and then the `numbers`.

    A fixed tensor is dense and has no symbolic size. `inputs` ends with any other integers that the
    nodes read, which that function works out for itself.
    """

    def __init__(
        self, module: fx.GraphModule, nodes: Sequence[fx.Node], outputs: Sequence[fx.Node]
    ) -> None:
        self._module, self.nodes, self.outputs = module, nodes, outputs
        inside = set(nodes)
        traced = {x: x.meta.get("val") for n in nodes for x in n.all_input_nodes if x not in inside}
        tensors = {node: x for node, x in traced.items() if isinstance(x, torch.Tensor)}
        integers = {node: x for node, x in traced.items() if isinstance(x, torch.SymInt)}
        extents = {extent for x in tensors.values() for extent in symbolic_axes(x).values()}
        formulas = extents | {x.node.expr for x in integers.values()}
        symbols = {symbol for formula in formulas for symbol in formula.free_symbols}
        self.fixed = [node for node, x in tensors.items() if is_dense(x) and not symbolic_axes(x)]
        self.varying = [node for node in tensors if node not in self.fixed]
        self.numbers = _sources(module.graph, symbols - extents)
        self.numbers += (node for node in traced if node not in tensors and node not in integers)
        self.params = [*self.fixed, *self.varying, *self.numbers]
        self.inputs = [*self.params, *(node for node in integers if node not in self.numbers)]

    def converted(self) -> IRModule:
        """It takes and gives each tensor with its axes in the order that they have in memory."""
        graph = fx.Graph()
        placeholders = [graph.placeholder(node.name) for node in self.inputs]
        copies = dict(zip(self.inputs, map(_restored, placeholders, self.inputs), strict=True))
        results = zip(self._copied(graph, copies), self.outputs, strict=True)
        graph.output([_permuted(x, memory_order(node.meta["val"])) for x, node in results])
        walk, params = Graph(fx.GraphModule(self._module, graph)), placeholders[: len(self.params)]
        try:
            signature = Signature(params, {}, {}, takes_scalars=True)
            names = dict.fromkeys(range(len(self.outputs)), "output")
            with unset_fake_temporarily():  # so that the graph's own constants can be read
                bound = partial(_bound, params, signature)
                return as_module(walk, signature, {}, names, check=bound)
        except Exception as error:  # whatever went wrong, PyTorch can run the nodes
            failed = [node for node in self.nodes if copies[node] in walk.failed]
            raise RefusedError(failed or self.nodes, error) from error

    @cached_property
    def in_pytorch(self) -> fx.GraphModule:
        graph = fx.Graph()
        graph.output(self._copied(graph, {x: graph.placeholder(x.name) for x in self.inputs}))
        return fx.GraphModule(self._module, graph)

    def _copied(self, graph: fx.Graph, copies: dict[fx.Node, fx.Node]) -> list[fx.Node]:
        for node in self.nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        return [copies[node] for node in self.outputs]


def _sources(graph: fx.Graph, symbols: Collection[Any]) -> list[fx.Node]:
    """The nodes at which these symbols enter a graph as integers."""
    entries = (x for x in graph.nodes if x.op == "placeholder" or x.meta.get("unbacked_bindings"))
    integers = (x for x in entries if isinstance(x.meta.get("val"), torch.SymInt))
    found = {x.meta["val"].node.expr: x for x in reversed(list(integers))}
    return [node for symbol, node in found.items() if symbol in symbols]


def _restored(placeholder: fx.Node, original: fx.Node) -> fx.Node:
    """The original's value, from a placeholder that holds it as it is stored."""
    traced = original.meta.get("val")
    order = memory_order(traced) if isinstance(traced, torch.Tensor) else ()
    placeholder.meta["val"] = traced.permute(order) if is_permuted(order) else traced
    (restored := _permuted(placeholder, inverse(order))).meta["val"] = traced
    return restored


def _permuted(node: fx.Node, order: Sequence[int]) -> fx.Node:
    if not is_permuted(order):
        return node
    return node.graph.call_function(torch.ops.aten.permute.default, (node, list(order)))


def _bound(params: Sequence[fx.Node], signature: Signature, b: Builder) -> None:
    """A size that PyTorch traced to be over 1 needs no code for broadcasting it."""
    traced = (node.meta["val"] for node in params)
    extents = (n for x in traced if isinstance(x, torch.Tensor) for n in x.shape)
    for size in (n.node for n in extents if isinstance(n, torch.SymInt) and n.node.expr.is_Symbol):
        if size.shape_env.var_to_range[size.expr].lower > 1:
            b.require(is_plural := signature.symbols[size.expr.name] > 1, "a size must be over 1")
            b.facts.assume(is_plural)
