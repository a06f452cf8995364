"""Puts a write to a section of a large input, such as a key-value cache, back in place.

AOTAutograd traces such a write as a changed copy of the whole input, which the graph's last nodes
copy back. That takes time in proportion to the input, where eager mode touches only the section.
"""

from __future__ import annotations

import operator

import torch
from torch import fx

from treadle.integrations.torch_backend.layouts import example_bytes

aten = torch.ops.aten

_LEAST_BYTES = 1 << 16
"""A smaller input is copied in less time than it takes to leave compiled code for the write."""
_IN_PLACE = {
    aten.index_put.default: aten.index_put_.default,
    aten.index_add.default: aten.index_add_.default,
    aten.scatter.src: aten.scatter_.src,
    aten.scatter.value: aten.scatter_.value,
    aten.scatter_add.default: aten.scatter_add_.default,
}
_SECTIONS = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
}
"""The view that each overwrites. It takes the same arguments, less the new values."""


def write_in_place(graph: fx.Graph) -> None:
    """The graph ends with a `copy_` for each input that it changes."""
    for store in graph.find_nodes(op="call_function", target=aten.copy_.default):
        whole, updates = store.args[0], [store.args[1]]
        while updates[0].target in _IN_PLACE or updates[0].target in _SECTIONS:
            updates.insert(0, updates[0].args[0])
        if updates[0] is not whole or example_bytes(whole.meta["val"]) < _LEAST_BYTES:
            continue
        for update in updates[1:]:
            if not _may_overwrite(whole, update, store):
                break
            with graph.inserting_before(update):
                _write(whole, update, whole)
            update.replace_all_uses_with(whole)
            graph.erase_node(update)
        else:
            store.replace_all_uses_with(whole)
            graph.erase_node(store)
    graph.eliminate_dead_code()


def _may_overwrite(whole: fx.Node, update: fx.Node, store: fx.Node) -> bool:
    """Whether no later node reads the old values, and the new ones need no memory of their own."""
    escapes = any(x.op == "output" or x.target is store.target for x in _readers(update) - {store})
    return not escapes and all(x <= update for x in _readers(whole) - {store})


def _is_view(node: fx.Node) -> bool:
    return node.target is operator.getitem or getattr(node.target, "is_view", False)


def _readers(node: fx.Node) -> set[fx.Node]:
    return {x for user in node.users for x in (_readers(user) if _is_view(user) else [user])}


def _write(view: fx.Node, new: fx.Node, whole: fx.Node) -> None:
    """Add the nodes that make a view of `whole` hold `new`."""
    call = view.graph.call_function

    def apart(operand: fx.Node) -> fx.Node:
        base = operand
        while _is_view(base):
            base = base.args[0]
        return call(aten.clone.default, (operand,)) if base is whole else operand

    if new.target in _IN_PLACE and _are_same(new.args[0], view):
        call(_IN_PLACE[new.target], (view, *fx.node.map_arg(new.args[1:], apart)), new.kwargs)
    elif new.target in _SECTIONS and _are_same(new.args[0], view):
        _write(call(_SECTIONS[new.target], (view, *new.args[2:]), new.kwargs), new.args[1], whole)
    else:
        call(aten.copy_.default, (view, apart(new)))


def _are_same(a: fx.Node, b: fx.Node) -> bool:
    """Whether two nodes take the same views of one tensor."""
    is_alike = _is_view(a) and (a.target, a.args[1:], a.kwargs) == (b.target, b.args[1:], b.kwargs)
    return a is b or (is_alike and _are_same(a.args[0], b.args[0]))
