"""What a sharded function stores and sends, worked out without running it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.distributed.lower import partition_of, sole_mesh
from treadle.ir.span import source_names
from treadle.relax.distributed import DeviceMesh, DTensorStructInfo, tensors_of
from treadle.relax.expr import Call, Constant, Expr, Function, Var
from treadle.relax.op import ccl, distributed
from treadle.relax.op.definition import operator_of
from treadle.relax.op.spreading import Placed
from treadle.relax.struct_info import TensorStructInfo
from treadle.relax.usage import parts, uses
from treadle.runtime.distributed.partition import Partition, lengths
from treadle.te.topi import shapes

Record = dict[str, Any]
_AnyTensor = TensorStructInfo | DTensorStructInfo
_COLLECTIVES: dict[type, str] = {
    ccl.AllReduce: "all-reduce",
    distributed.AllReduce: "all-reduce",
    distributed.ReduceScatter: "reduce-scatter",
    distributed.AllGather: "all-gather",
    distributed.AllToAll: "all-to-all",
}


def account(func: Function) -> dict[str, list[Record]]:
    """The weights, the collectives and each rank's memory, of a function whose collectives show."""
    mesh = sole_mesh(func)
    elements = cache(_elements)

    def held(info: _AnyTensor) -> NDArray[np.int64] | None:
        """The bytes on each rank, if the extents are numbers."""
        whole = Placed.of(info, mesh).whole
        if whole.extents is None or (extents := shapes.constants(whole.extents)) is None:
            return None
        return elements(partition_of(info, mesh), tuple(extents)) * whole.dtype.itemsize

    weights, stored = [], np.zeros(math.prod(mesh.shape), np.int64)
    for name, info in _weights(func):
        sizes = held(info)
        assert sizes is not None
        stored += sizes
        if Placed.of(info, mesh).whole.ndim:
            weights.append(_described(name, info, mesh) | {"bytes_per_rank": int(sizes.max())})
    memory = [{"rank": rank, "weight_bytes": int(size)} for rank, size in enumerate(stored)]

    live, peak, freed = np.zeros_like(stored), np.zeros_like(stored), _last_uses(func)
    made: dict[Var, Any] = {}
    for binding in func.body.bindings:
        infos = tensors_of(binding.var.struct_info) if isinstance(binding.value, Call) else []
        known = [size for size in map(held, infos) if size is not None]
        if len(known) < len(infos):
            break
        made[binding.var] = sum(known)
        peak = np.maximum(peak, live := live + made[binding.var])
        live = live - sum(made.get(var, 0) for var in freed.get(binding.var, ()))
    else:
        for record, size in zip(memory, peak, strict=True):
            record["activation_bytes"] = int(size)
    return {"weights": weights, "collectives": list(_collectives(func, mesh)), "memory": memory}


def _elements(partition: Partition, extents: Sequence[int]) -> NDArray[np.int64]:
    ranks = np.array(partition.ranks)
    return np.broadcast_to(math.prod(lengths(partition.box(ranks, extents))), ranks.shape)


def _last_uses(func: Function) -> dict[Var, list[Var]]:
    """For each binding, the variables that no later one uses."""
    last = {var: binding.var for binding in func.body.bindings for var in uses(binding)}
    freed: dict[Var, list[Var]] = {}
    for var in last.keys() - uses(func.body.body):
        freed.setdefault(last[var], []).append(var)
    return freed


def _name(*exprs: Expr) -> str:
    return next((name for expr in exprs for name in source_names(expr.span)), "")


def _weights(func: Function) -> Iterator[tuple[str, _AnyTensor]]:
    """One that was computed while compiling is named for the node that uses it."""
    seen = set()
    for binding in func.body.bindings:
        for part in parts(binding):
            if (
                isinstance(part, Constant)
                and (key := (id(part.data), part.struct_info)) not in seen
            ):
                seen.add(key)
                [info] = tensors_of(part.struct_info)
                yield _name(part, binding.value) or binding.var.name_hint, info


def _described(name: str, info: _AnyTensor, mesh: DeviceMesh) -> Record:
    tensor = Placed.of(info, mesh)
    extents = shapes.get_const_tuple(tensor.whole.extents or ())
    return {
        "name": name,
        "dtype": str(tensor.whole.dtype),
        "shape": [n if isinstance(n, int) else shapes.shown(n) for n in extents],
        "placement": repr(tensor.actual),
    }


def _collectives(func: Function, mesh: DeviceMesh) -> Iterator[Record]:
    """The bytes are the whole tensor's: a formula, where its sizes are symbolic."""
    origins: dict[Expr, str] = {}
    for binding in func.body.bindings:
        call = binding.value
        inherited = (origins[var] for var in uses(binding) if var in origins)
        origins[binding.var] = _name(call) or next(inherited, binding.var.name_hint)
        if isinstance(call, Call) and (kind := _COLLECTIVES.get(type(operator_of(call)))):
            [info] = tensors_of(call.struct_info)
            record = _described(origins[binding.var], info, mesh)
            factors = [n for n in record["shape"] if isinstance(n, str)]
            count = math.prod(n for n in record["shape"] if isinstance(n, int))
            size = count * Placed.of(info, mesh).whole.dtype.itemsize
            yield {
                "kind": kind,
                **record,
                "bytes": "*".join([str(size), *factors]) if factors else size,
            }
