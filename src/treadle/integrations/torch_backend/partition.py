"""Cuts a graph of ATen operators into parts that compile, and nodes that PyTorch runs between them.

Views and arithmetic on sizes are free. Each part that needs one has its own copy, and so has
PyTorch, whose results then share memory just as they would in eager mode.
"""

from __future__ import annotations

import logging
import operator
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from treadle.frontend.torch.registry import name_of
from treadle.frontend.torch.survey import problems_of
from treadle.integrations.torch_backend.layouts import is_dense
from treadle.integrations.torch_backend.options import Options
from treadle.integrations.torch_backend.part import Part
from treadle.integrations.torch_backend.subgraph import RefusedError, Subgraph

_log = logging.getLogger("treadle.torch")

_WHOLE_VIEWS = {
    *("view", "permute", "t", "transpose.int", "alias", "detach"),
    *("unsqueeze", "squeeze", "squeeze.dim", "squeeze.dims"),
}
"""Each has all the elements of its operand, once."""
_QUICK_VIEWS = {
    torch.ops.aten.t.default: torch.t,
    torch.ops.aten.transpose.int: torch.transpose,
    torch.ops.aten.permute.default: torch.permute,
}
"""Python's own binding of each takes a third of the time."""


def partitioned(
    module: fx.GraphModule, options: Options, weights: Collection[fx.Node], may_specialize: bool
) -> fx.GraphModule:
    """The same function, in which a call of a `Part` stands for each run of nodes that compile.

    Whether a converter takes a node's arguments shows only when it is tried. If it refuses a
    symbolic integer, the graph is specialised on its value. Otherwise PyTorch gets the node.
    """
    eager, parts = _eager_nodes(module), dict[tuple[Any, ...], Part]()

    def part(subgraph: Subgraph) -> Part:
        if (key := (*subgraph.nodes, None, *subgraph.outputs)) not in parts:
            parts[key] = Part(subgraph, options, weights)
        return parts[key]

    while True:
        try:
            steps = [part(x) if isinstance(x, Subgraph) else x for x in _Schedule(module, eager)]
        except RefusedError as refusal:
            if not (may_specialize and _specialize(refusal.nodes)):
                eager |= dict.fromkeys(map(_producer, refusal.nodes), str(refusal))
        else:
            for node, reason in eager.items():
                _log.info("PyTorch runs %s: %s", node.name, reason)
            return _assembled(module, steps)


def _eager_nodes(module: fx.GraphModule) -> dict[fx.Node, str]:
    """Those that PyTorch has to run whatever the converters say, each with the reason."""
    calls = [node for node in module.graph.nodes if node.op == "call_function"]
    sees_storage = any("as_strided" in name_of(node.target) for node in calls)
    eager = {}
    for node in calls:
        values = tree_leaves([x.meta.get("val") for x in (node, *node.all_input_nodes)])
        tensors = [x for x in values if isinstance(x, torch.Tensor)]
        if problems := problems_of(node, module):
            eager[node] = f"Treadle does not support {min(problems)}"
        elif devices := {x.device.type for x in tensors} - {"cpu", "cuda"}:
            eager[node] = f"it has a tensor on {min(devices)}"
        elif node.meta.get("unbacked_bindings"):
            eager[node] = "it takes a size or a number from data"
        elif node.meta.get("val") is None and name_of(node.target) != "_assert_tensor_metadata":
            eager[node] = "it has no result"
        elif sees_storage and not _is_free(node) and not all(map(is_dense, _results(node))):
            eager[node] = "the graph may depend on the gaps in its result"
    return eager | {_producer(node): reason for node, reason in eager.items()}


def _results(node: fx.Node) -> list[torch.Tensor]:
    return [x for x in tree_leaves(node.meta.get("val")) if isinstance(x, torch.Tensor)]


def _producer(node: fx.Node) -> fx.Node:
    return _producer(node.args[0]) if node.target is operator.getitem else node


def _is_free(node: fx.Node) -> bool:
    if node.op != "call_function":
        return bool(node.op == "get_attr")
    target = _producer(node).target
    if isinstance(target, torch._ops.OpOverload):
        return bool(target.is_view) or not _results(node)
    return not isinstance(target, torch._ops.HigherOrderOperator)


def _writes(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _specialize(nodes: Iterable[fx.Node]) -> bool:
    """Have Dynamo guard on the value of each symbolic integer that these take, if they take any."""
    operands = (x.meta.get("val") for node in nodes for x in node.all_input_nodes)
    numbers = [x.node for x in operands if isinstance(x, torch.SymInt) and x.node.has_hint()]
    before = [number.expr for number in numbers]
    for number in numbers:
        for symbol in number.expr.free_symbols:
            number.shape_env.evaluate_expr(symbol)
    return before != [number.expr for number in numbers]


class _Schedule:
    """The parts and PyTorch's nodes, in order. A node goes ahead of a part it does not need."""

    def __init__(self, module: fx.GraphModule, eager: Collection[fx.Node]) -> None:
        self._module, self._steps = module, list[fx.Node | set[fx.Node]]()
        self._free: set[fx.Node] = set()
        runs: dict[fx.Node, set[fx.Node]] = {}
        run, waiting = set[fx.Node](), set[fx.Node]()  # the open run, and all that depends on it
        for node in module.graph.nodes:
            depends = not waiting.isdisjoint(node.all_input_nodes)
            if node.op in ("placeholder", "output") or _producer(node) in eager:
                if depends or (run and _writes(node)):
                    self._steps.append(run)
                    run, waiting = set(), set()
                self._steps.append(node)
                continue
            if _is_free(node) and not _is_sole_view(node, run):
                self._free.add(node)
            else:
                runs[node] = runs.get(_producer(node), run)
                runs[node].add(node)
            if depends or node in run:
                waiting.add(node)

    def __iter__(self) -> Iterator[fx.Node | Subgraph]:
        position = {node: number for number, node in enumerate(self._module.graph.nodes)}
        for step in self._steps:
            if isinstance(step, fx.Node):
                yield step
                continue
            nodes = sorted(self._with_free_operands(step), key=position.__getitem__)
            yield Subgraph(self._module, nodes, self._outputs(step, nodes))

    def _with_free_operands(self, run: set[fx.Node]) -> set[fx.Node]:
        found, waiting = set(run), list(run)
        while waiting:
            waiting += (new := self._free.intersection(waiting.pop().all_input_nodes) - found)
            found |= new
        return found

    def _outputs(self, run: set[fx.Node], nodes: Iterable[fx.Node]) -> list[fx.Node]:
        @cache
        def is_needed(node: fx.Node) -> bool:
            return any(is_needed(x) if x in self._free else x not in run for x in node.users)

        return [node for node in nodes if node in run and is_needed(node)]


def _is_sole_view(node: fx.Node, run: Collection[fx.Node]) -> bool:
    """Whether a part can give the view as its result, since nothing else sees the operand."""
    is_whole = node.op == "call_function" and name_of(node.target) in _WHOLE_VIEWS
    return is_whole and node.args[0] in run and len(node.args[0].users) == 1


def _assembled(module: fx.GraphModule, steps: Iterable[fx.Node | Part]) -> fx.GraphModule:
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()

    def copy(node: fx.Node) -> Any:
        """A free node is copied when it is first needed."""
        if node not in copies:
            copies[node] = graph.node_copy(node, copy)
            copies[node].target = _QUICK_VIEWS.get(node.target, node.target)
        return copies[node]

    for step in steps:
        if isinstance(step, fx.Node):
            copy(step)
        else:
            call = graph.call_function(step.call, tuple(map(copy, step.subgraph.inputs)))
            for position, node in enumerate(step.subgraph.outputs):
                copies[node] = graph.call_function(operator.getitem, (call, position))
    return fx.GraphModule(module, graph)
