"""The functions through which compiled programs communicate. All are made of exchanges of boxes."""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.dtype import DataType
from treadle.errors import BadValueError
from treadle.runtime.distributed import mpi
from treadle.runtime.distributed.group import Group, session_group
from treadle.runtime.distributed.partition import Box, Partition, lengths, overlap, within
from treadle.runtime.registry import ShapeTuple, register_global_func
from treadle.runtime.tensor import Tensor, aligned_empty, as_array

WORKER_ID, ALLREDUCE, ALLGATHER, BROADCAST, SCATTER = (
    f"runtime.disco.{name}"
    for name in (
        "worker_id",
        "allreduce",
        "allgather",
        "broadcast_from_worker0",
        "scatter_from_worker0",
    )
)
GATHER = "runtime.disco.gather_to_worker0"
REDISTRIBUTE, REDUCE, REQUIRE_WORKERS, ENTER = (
    f"treadle.{name}.v1" for name in ("redistribute", "reduce", "require_workers", "enter")
)

_COMBINE: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "avg": np.add,
}
REDUCTIONS = list(_COMBINE)
"""`runtime.disco.allreduce` takes a position in this list."""

_Array = NDArray[Any]


def current_group() -> Group:
    return session_group.get() or mpi.world()


def require_workers(mesh: Sequence[int]) -> Group:
    group, needed = current_group(), math.prod(mesh)
    if group.size != needed:
        raise BadValueError(
            f"the mesh {tuple(mesh)} has {needed} ranks, but {group.size} "
            f"{'is' if group.size == 1 else 'are'} running: start the program with "
            f"`mpiexec -n {needed}`, or give its session {needed} workers"
        )
    return group


def _dense(value: Any) -> _Array:
    return np.asarray(as_array(value), order="C")


# Tensors that are spread over a mesh


@functools.lru_cache(1024)
def _boxes(text: str, extents: tuple[int, ...]) -> tuple[Partition, list[Box]]:
    partition = Partition.from_text(text)
    return partition, [partition.box(rank, extents) for rank in partition.ranks]


def _held(value: Any, box: Box) -> _Array:
    if (part := _dense(value)).shape != lengths(box):
        raise BadValueError(
            f"this rank's part must have the shape {lengths(box)}, not {part.shape}"
        )
    return part


def redistribute(value: Any, extents: Sequence[int], source: str, target: str) -> Tensor:
    """This rank's part in another partition. Of several copies, each rank takes the nearest."""
    (partition, had), (_, wanted) = (_boxes(text, tuple(extents)) for text in (source, target))
    group = require_workers(partition.mesh)
    me, part = group.rank, _held(value, had[group.rank])
    peers = partition.along(me, [n for n, axis in enumerate(partition.axes) if axis is not None])
    given = {peer: overlap(had[me], wanted[peer]) for peer in peers}
    taken = {peer: overlap(had[peer], wanted[me]) for peer in peers}
    outgoing = {r: _dense(part[within(had[me], box)]) for r, box in given.items() if r != me}
    incoming = {r: np.empty(lengths(box), part.dtype) for r, box in taken.items() if r != me}
    group.exchange(outgoing, incoming)
    result = aligned_empty(lengths(wanted[me]), part.dtype)
    for peer, piece in {**incoming, me: part[within(had[me], given[me])]}.items():
        if piece.size:
            result[within(wanted[me], taken[peer])] = piece
    return Tensor(result)


def reduce(
    value: Any, extents: Sequence[int], source: str, target: str, how: str, mesh_axes: Sequence[int]
) -> Tensor:
    """Combine the parts along these axes of the mesh. Each rank's `target` lies in its `source`."""
    (partition, had), (_, wanted) = (_boxes(text, tuple(extents)) for text in (source, target))
    group = require_workers(partition.mesh)
    me, part = group.rank, _held(value, had[group.rank])
    peers = _along(partition, me, tuple(mesh_axes))
    result = aligned_empty(lengths(wanted[me]), part.dtype)
    if source == target:
        _all_reduce(group, part, result, how, peers)
    else:
        pieces = {peer: _dense(part[within(had[me], wanted[peer])]) for peer in peers}
        _reduce_scatter(group, pieces, result, how)
    return Tensor(result)


_along = functools.lru_cache(256)(Partition.along)


def _reduce_scatter(group: Group, pieces: dict[int, _Array], result: _Array, how: str) -> None:
    """Each rank combines the pieces that are meant for it, in the order of their senders."""
    own = pieces[group.rank]
    incoming = {peer: np.empty_like(own) for peer in pieces if peer != group.rank}
    group.exchange({peer: pieces[peer] for peer in incoming}, incoming)
    dtype = DataType(own.dtype)
    first, *others = (incoming.get(peer, own) for peer in pieces)
    total = first.astype(np.float32 if dtype.is_float and dtype.bits < 32 else own.dtype)
    with np.errstate(all="ignore"):
        for other in others:
            _COMBINE[how](total, other.astype(total.dtype, copy=False), out=total)
        if how == "avg":  # an integer is truncated
            count = len(pieces)
            total = total / count if dtype.is_float else (total - np.fmod(total, count)) // count
        result[...] = total


def _all_reduce(group: Group, part: _Array, result: _Array, how: str, peers: Sequence[int]) -> None:
    if how == "sum" and group.native_sum(part, result, peers):
        return
    given, totals = (
        dict(zip(peers, np.array_split(x.reshape(-1), len(peers)), strict=True))
        for x in (part, result)
    )
    _reduce_scatter(group, given, totals[group.rank], how)
    _all_gather(group, totals.pop(group.rank), totals)


def _all_gather(group: Group, own: _Array, others: dict[int, _Array]) -> None:
    group.exchange(dict.fromkeys(others, own), others)


def _enter(program: str, mesh: Sequence[int], rank: int, *inputs: Any) -> None:
    """Begin the part that was compiled for `rank`, once all ranks are seen to run the same call."""
    group = require_workers(mesh)
    seen = np.tile([zlib.crc32(program.encode()), _checksum(inputs), rank], (group.size, 1))
    _all_gather(group, seen[group.rank], {r: seen[r] for r in range(group.size) if r != group.rank})
    first = seen[0].tolist()
    for other, (code, data, part) in enumerate(seen.tolist()):
        if part != other:
            raise BadValueError(f"rank {other} runs the part that was compiled for rank {part}")
        if code != first[0]:
            raise BadValueError(f"rank {other} runs a part of another model than rank 0")
        if data != first[1]:
            raise BadValueError(
                f"all ranks take the same inputs, but rank {other}'s differ from 0's"
            )


def _checksum(value: Any, start: int = 0) -> int:
    if isinstance(value, tuple | list):
        return functools.reduce(lambda total, field: _checksum(field, total), value, start)
    if not isinstance(value, Tensor | int | float):
        return start
    array = _dense(value) if isinstance(value, Tensor) else np.array(float(value))
    return zlib.crc32(
        array.reshape(-1).view(np.uint8).data, zlib.crc32(repr(array.shape).encode(), start)
    )


# TVM's collectives, which write into their last argument


def _team(in_group: bool) -> tuple[Group, range]:
    group = current_group()
    size = group.team_size if in_group else group.size
    return group, range(first := group.rank - group.rank % size, first + size)


def _require_room(name: str, large: _Array, small: _Array, times: int) -> None:
    if large.dtype != small.dtype or large.size != small.size * times:
        raise BadValueError(
            f"{name} needs {times} times {small.size} elements of {small.dtype}, "
            f"not {large.size} of {large.dtype}"
        )


def _allreduce(value: Any, kind: Sequence[int], in_group: bool, out: Any) -> None:
    (group, team), part, result = _team(in_group), _dense(value), as_array(out)
    _require_room("allreduce", result, part, 1)
    part = part.copy() if np.shares_memory(part, result) else part
    _all_reduce(group, part, result, REDUCTIONS[kind[0]], team)


def _allgather(value: Any, in_group: bool, out: Any) -> None:
    (group, team), part, result = _team(in_group), _dense(value), as_array(out)
    _require_room(f"allgather on {len(team)} workers", result, part, len(team))
    rows = dict(zip(team, result.reshape(len(team), part.size), strict=True))
    rows.pop(group.rank)[...] = part.reshape(-1)
    _all_gather(group, part, rows)


def _from_first(name: str, value: Any, in_group: bool, out: Any) -> None:
    """Only the first worker's `value` is read."""
    (group, team), result = _team(in_group), as_array(out)
    if group.rank != team[0]:
        return group.exchange({}, {team[0]: result})
    whole, count = _dense(value), len(team) if name == "scatter" else 1
    _require_room(f"a {name} to {len(team)} workers", whole, result, count)
    rows = np.broadcast_to(whole.reshape(count, result.size), (len(team), result.size))
    group.exchange(dict(zip(team[1:], rows[1:], strict=True)), {})
    result[...] = rows[0].reshape(result.shape)
    return None


def _gather_to_first(value: Any, in_group: bool, out: Any) -> None:
    (group, team), part = _team(in_group), _dense(value)
    if group.rank != team[0]:
        return group.exchange({team[0]: part}, {})
    _require_room(f"a gather from {len(team)} workers", as_array(out), part, len(team))
    rows = as_array(out).reshape(len(team), part.size)
    rows[0] = part.reshape(-1)
    return group.exchange({}, dict(zip(team[1:], rows[1:], strict=True)))


def _checked_worker_id(mesh: Sequence[int]) -> ShapeTuple:
    return ShapeTuple([require_workers(mesh).rank])


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    WORKER_ID: lambda: ShapeTuple([current_group().rank]),
    ALLREDUCE: _allreduce,
    ALLGATHER: _allgather,
    BROADCAST: lambda *args: _from_first("broadcast", *args),
    SCATTER: lambda *args: _from_first("scatter", *args),
    GATHER: _gather_to_first,
    REDISTRIBUTE: redistribute,
    REDUCE: reduce,
    ENTER: _enter,
    REQUIRE_WORKERS: _checked_worker_id,
}

for _name, _function in _FUNCTIONS.items():
    register_global_func(_name, _function)
