"""A graph, with its inputs and weights, as a module."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal

import torch
from torch import fx

from treadle import relax
from treadle.errors import BadValueError
from treadle.frontend.building.builder import Builder
from treadle.frontend.building.values import Value
from treadle.frontend.torch.numbers import as_tensor
from treadle.frontend.torch.operators.shapes import copy
from treadle.frontend.torch.signature import Signature
from treadle.frontend.torch.tensors import as_array, read_dtype
from treadle.frontend.torch.walk import Graph
from treadle.ir.module import IRModule
from treadle.relax.op.builtin import write_inputs
from treadle.relax.state import STATE, declared
from treadle.runtime.tensor import Tensor

Returned = Literal["tuple", "tensor if one", "unbound tuple"]


def as_module(
    graph: Graph,
    signature: Signature,
    weights: Mapping[fx.Node, torch.Tensor],
    outputs: Mapping[int, str],
    *,
    writes: Mapping[fx.Node, int] | None = None,
    state: Mapping[fx.Node, int] | None = None,
    names: Mapping[fx.Node, str] | None = None,
    kept: Collection[fx.Node] = (),
    returned: Returned = "tuple",
    check: Callable[[Builder], None] = lambda b: None,
) -> IRModule:
    """`outputs` names those of the graph's that are wanted. Weights in `kept` become parameters.

    `writes` has, for each input that is written to, the output of the graph that it is to hold.
    `state` has the same for each weight, which then lasts from call to call.
    """
    state, names = state or {}, names or {}
    if not (outputs or writes or state):
        raise BadValueError("the model has no outputs")
    params, arrays = list(signature.params.values()), []
    attrs: dict[str, Any] = {"output_names": list(outputs.values()), "num_input": len(params)}
    values: dict[fx.Node, Any] = {}
    tied: dict[object, Value] = {}
    for node, weight in weights.items():
        if node in state:
            continue
        if (place := place_of(weight)) not in tied and (node.users or node in kept):
            array = as_array(weight).copy()  # the model must not follow what PyTorch does later
            name = names.get(node)
            if node in kept:
                info = relax.TensorStructInfo(array.shape, read_dtype(weight.dtype))
                params.append(relax.Var(node.name, info))
                arrays.append(Tensor(array))
            tied[place] = Value.of(params[-1]) if node in kept else Value.constant(array, name)
        values[node] = tied.get(place)
    if kept:
        attrs["params"] = arrays
    for node in state:
        array = as_array(weights[node]).copy()
        info = relax.TensorStructInfo(array.shape, read_dtype(weights[node].dtype))
        params.append(relax.Var(node.name, info))
        values[node] = Value.of(params[-1])
        attrs.setdefault(STATE, []).append(declared(names[node], array.shape, array))

    blocks = relax.BlockBuilder()
    with blocks.function("main", params, attrs, pure=not writes):
        with blocks.dataflow():
            b = Builder(blocks)
            b.keeps_state = bool(state)
            values |= signature.arguments(b)
            check(b)
            placeholders = graph.module.graph.find_nodes(op="placeholder")
            for node in placeholders:  # one that is not read may be a stride, which nothing gives
                if node not in values:
                    values[node] = signature.number(node.meta.get("val")) if node.users else None
            results = graph(b, [values[node] for node in placeholders])
            fields = [b.expr(as_tensor(b, results[position])) for position in outputs]
            fields += (b.expr(copy(b, values[node], results[at])) for node, at in state.items())
            result = _returned(blocks, fields, "tuple" if state else returned)
            stored = {
                signature.params[node]: blocks.emit_output(b.expr(results[position]))
                for node, position in (writes or {}).items()
            }
        if stored:
            result = blocks.emit(_writing(list(signature.params.values()), stored, result))
        blocks.emit_func_output(result)
    return blocks.get()


def _writing(
    params: list[relax.Var], stored: Mapping[relax.Var, relax.Expr], result: relax.Expr
) -> relax.Expr:
    inputs = [*stored, *(param for param in params if param not in stored)]
    names = relax.Tuple([relax.StringImm(param.name_hint) for param in inputs])
    return write_inputs(names, relax.Tuple(inputs), relax.Tuple(list(stored.values())), result)


def place_of(weight: torch.Tensor) -> object:
    """The same for weights that are tied."""
    layout = weight.dtype, weight.shape, weight.stride(), weight.is_neg()
    return weight.device, weight.data_ptr(), layout


def _returned(blocks: relax.BlockBuilder, fields: list[relax.Expr], form: Returned) -> relax.Expr:
    if form == "unbound tuple":
        return relax.Tuple([blocks.emit_output(field) for field in fields])
    is_bare = form == "tensor if one" and len(fields) == 1
    return blocks.emit_output(fields[0] if is_bare else relax.Tuple(fields))
