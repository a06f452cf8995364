"""Which names nodes read, and an order in which they can be converted."""

from __future__ import annotations

import graphlib
from collections.abc import Container, Iterable, Sequence

from treadle.errors import BadValueError
from treadle.frontend.onnx.package import messages

Named = tuple[str, messages.NodeProto]


def named(nodes: Iterable[messages.NodeProto]) -> list[Named]:
    """A node without a name is called after its operator and position."""
    return [(node.name or f"{node.op_type}_{i}", node) for i, node in enumerate(nodes)]


def reads(node: messages.NodeProto) -> list[str]:
    inner = (name for a in node.attribute if a.HasField("g") for name in captures(a.g))
    return [name for name in (*node.input, *inner) if name]


def captures(graph: messages.GraphProto) -> list[str]:
    """The names that a subgraph takes from the graphs around it."""
    own = {info.name for info in graph.input} | {tensor.name for tensor in graph.initializer}
    own |= {sparse.values.name for sparse in graph.sparse_initializer}
    own |= {name for node in graph.node for name in node.output}
    used = [*(name for node in graph.node for name in reads(node)), *(o.name for o in graph.output)]
    return [name for name in dict.fromkeys(used) if name and name not in own]


def ordered(nodes: Iterable[messages.NodeProto], defined: Container[str]) -> list[Named]:
    """The nodes, each after those that it reads. They keep their order if that will do."""
    listed = named(nodes)
    writers: dict[str, int] = {}
    for position, (name, node) in enumerate(listed):
        for output in filter(None, node.output):
            if output in writers or output in defined:
                raise _refusal(name, node, f"it defines {output!r}, which is defined already")
            writers[output] = position
    sources = []
    for name, node in listed:
        needed = [read for read in reads(node) if read not in defined]
        for read in needed:
            if read not in writers:
                raise _refusal(name, node, f"no input, initialiser or node defines {read!r}")
        sources.append([writers[read] for read in needed])
    if all(source < position for position, each in enumerate(sources) for source in each):
        return listed
    return _sorted(listed, sources)


def _sorted(nodes: Sequence[Named], sources: Sequence[Sequence[int]]) -> list[Named]:
    try:
        order = list(graphlib.TopologicalSorter(dict(enumerate(sources))).static_order())
    except graphlib.CycleError as error:
        cycle = " -> ".join(repr(nodes[position][0]) for position in error.args[1])
        raise BadValueError(f"the graph has a cycle through the nodes {cycle}") from None
    return [nodes[position] for position in order]


def _refusal(name: str, node: messages.NodeProto, reason: str) -> BadValueError:
    return BadValueError(f"node {name!r} ({node.op_type}): {reason}")
