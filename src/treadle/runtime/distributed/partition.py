"""Which part of a tensor each rank of a mesh holds.

The arithmetic is the same on Python's integers and on the compiler's symbolic sizes, so a program
and the collectives that it calls cannot disagree.
"""

from __future__ import annotations

import json
import math
from collections.abc import Collection, Sequence
from dataclasses import astuple, dataclass
from typing import Any, TypeAlias

from treadle.errors import BadValueError

MAX_RANKS = 1 << 16
Box: TypeAlias = list[tuple[Any, Any]]
"""The start and the length on each axis."""


def mesh_shape(shape: Any) -> list[int]:
    """From what a user gives as `mesh`."""
    extents = list(shape) if isinstance(shape, list | tuple) else [shape]
    if not extents or not all(hasattr(n, "__index__") and n > 0 for n in extents):
        raise BadValueError(f"a mesh is a shape of positive extents, such as (2, 2), not {shape!r}")
    if (ranks := math.prod(extents := list(map(int, extents)))) > MAX_RANKS:
        raise BadValueError(f"a mesh has at most {MAX_RANKS} ranks, not {ranks}")
    return extents


@dataclass(frozen=True)
class Partition:
    """Ranks lie on the mesh in row-major order."""

    mesh: tuple[int, ...]
    axes: tuple[int | None, ...]
    """For each axis of the mesh, the axis of the tensor that it splits."""
    blocks: tuple[int, ...]
    """For each axis of the mesh, the equal blocks between which it cuts; 0 for anywhere."""

    @classmethod
    def from_text(cls, text: str) -> Partition:
        return cls(*map(tuple, json.loads(text)))

    def text(self) -> str:
        return json.dumps(astuple(self))

    @property
    def ranks(self) -> range:
        return range(math.prod(self.mesh))

    def position(self, rank: Any) -> list[Any]:
        strides = [math.prod(self.mesh[axis + 1 :]) for axis in range(len(self.mesh))]
        inner = [rank // stride % size for stride, size in zip(strides, self.mesh, strict=True)]
        return [rank // strides[0], *inner[1:]] if strides else []

    def along(self, rank: int, mesh_axes: Collection[int]) -> list[int]:
        """The ranks whose positions differ from this one's on these axes at most."""
        fixed = [(n, at) for n, at in enumerate(self.position(rank)) if n not in mesh_axes]
        return [r for r in self.ranks if all(self.position(r)[n] == at for n, at in fixed)]

    def box(self, rank: Any, extents: Sequence[Any]) -> Box:
        """Parts differ by one block at most. A later axis of the mesh splits an earlier one's."""
        box: Box = [(0, extent) for extent in extents]
        counts = {a: n for a, n in zip(self.axes, self.blocks, strict=True) if a is not None and n}
        for axis, count in counts.items():
            box[axis] = 0, count
        for split, at, parts in zip(self.axes, self.position(rank), self.mesh, strict=True):
            if split is not None:
                start, length = box[split]
                first, last = ((length * n + (parts - 1)) // parts for n in (at, at + 1))
                box[split] = start + first, last - first
        for axis, count in counts.items():
            unit = extents[axis] // count
            box[axis] = box[axis][0] * unit, box[axis][1] * unit
        return box


def overlap(a: Box, b: Box) -> Box:
    ends = ((max(s, t), min(s + m, t + n)) for (s, m), (t, n) in zip(a, b, strict=True))
    return [(start, max(0, end - start)) for start, end in ends]


def lengths(box: Box) -> tuple[int, ...]:
    return tuple(length for _, length in box)


def within(outer: Box, inner: Box) -> tuple[Any, ...]:
    """The index that picks `inner` out of an array that holds `outer`."""
    pairs = zip(outer, inner, strict=True)
    return (*(slice(start - origin, start - origin + n) for (origin, _), (start, n) in pairs), ...)
