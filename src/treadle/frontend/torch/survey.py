"""Finds what in a graph has no converter: first to decompose it, then to list what is left."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import fx
from torch._decomp import decomposition_table
from torch.utils._pytree import tree_leaves

from treadle.frontend.building.refusal import refuse
from treadle.frontend.torch import operators  # noqa: F401 (fills the registry)
from treadle.frontend.torch.registry import CONVERTERS, LEFT_OUT, name_of, origin
from treadle.frontend.torch.tensors import DTYPES
from treadle.frontend.torch.walk import Graph, calls

_WITH_STATISTICS = {"batch_norm", "native_batch_norm", "_native_batch_norm_legit", "instance_norm"}
"""These take the running mean fourth, and whether they update it sixth."""


def decompositions(graph: Graph | None = None) -> dict[Any, Callable[..., Any]]:
    """PyTorch's own, of the operators that have no converter. The rest stay whole.

    If `graph` updates running statistics, the norms are decomposed too, which shows their writes.
    """
    custom, whole = graph.custom if graph else (), set(CONVERTERS)
    if graph and any(map(_updates_statistics, calls(graph.module))):
        whole -= _WITH_STATISTICS
    table = {op: rule for op, rule in decomposition_table.items() if _is_plain(op)}
    table |= torch.export.default_decompositions().materialize()
    return {
        op: rule
        for op, rule in table.items()
        if name_of(op) not in whole and op.__name__ not in custom
    }


def _updates_statistics(node: fx.Node) -> bool:
    return name_of(node.target) in _WITH_STATISTICS and node.args[3] is not None and node.args[5]


def _is_plain(op: Any) -> bool:
    """Whether it is an operator whose results follow from its operands, which it leaves alone."""
    is_aten = isinstance(op, torch._ops.OpOverload) and op.namespace == "aten"
    return (
        is_aten and not op._schema.is_mutable and torch.Tag.nondeterministic_seeded not in op.tags
    )


def is_supported(graph: Graph) -> bool:
    return not _missing(graph)


def refuse_unsupported(graph: Graph) -> None:
    refuse("the model", _missing(graph))


def problems_of(node: fx.Node, module: fx.GraphModule) -> set[str]:
    """What a call in this module lacks, with its operands and any subgraphs of its own."""
    problems = _of_call(node, name_of(node.target))
    for operand in node.all_input_nodes:
        found = attrgetter(operand.target)(module) if operand.op == "get_attr" else None
        problems |= set(_missing(Graph(found))) if isinstance(found, fx.GraphModule) else set()
    return problems.union(*map(_of_tensors, (node, *node.all_input_nodes)))


def _missing(graph: Graph) -> dict[str, list[str]]:
    missing: dict[str, dict[str, None]] = defaultdict(dict)
    for node in [*graph.module.graph.find_nodes(op="placeholder"), *calls(graph.module)]:
        problems = _of_tensors(node)
        if node.op == "call_function" and node.target.__name__ not in graph.custom:
            problems |= _of_call(node, graph.name(node))
        for problem in problems:
            missing[problem][origin(node)[0]] = None
    return {problem: list(names) for problem, names in missing.items()}


def _of_tensors(node: fx.Node) -> set[str]:
    is_unread = node.op == "placeholder" and not node.users
    return set() if is_unread else tensor_problems(node.meta.get("val"))


def tensor_problems(values: Any) -> set[str]:
    """What is not supported of the tensors among these, however they are nested."""
    tensors = [x for x in tree_leaves(values) if isinstance(x, torch.Tensor)]
    return {
        *(f"element type {x.dtype}" for x in tensors if x.dtype not in DTYPES),
        *(f"layout {x.layout}" for x in tensors if x.layout != torch.strided),
    }


def _of_call(node: fx.Node, name: str) -> set[str]:
    if name == "higher_order::wrap_with_autocast" and node.args[2]:
        return {"autocast"}  # its casts are in no graph until PyTorch has traced that again
    if _updates_statistics(node):
        return {f"operator {name} as it updates its statistics: call the model's `eval()` first"}
    if name not in CONVERTERS:
        reason = f", as {LEFT_OUT[name]}" if name in LEFT_OUT else ""
        return {f"operator {origin(node)[1]}{reason}"}
    return {f"argument {unread} of {name}" for unread in CONVERTERS[name].arguments(node)[2]}
