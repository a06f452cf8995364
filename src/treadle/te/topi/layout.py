"""Layouts such as "NHWC" and "NCHW16c", which say what each axis of a tensor means."""

from __future__ import annotations

import re
from collections.abc import Mapping

from treadle import tir
from treadle.errors import BadValueError
from treadle.te.operation import tabulate
from treadle.te.tensor import Tensor
from treadle.te.topi import shapes
from treadle.te.topi.shapes import Checks, Index, Shape
from treadle.tir import PrimExpr


class Layout:
    """A capital names a dimension; "16c" is an axis that holds C's position in a block of 16."""

    def __init__(self, text: str, dimensions: str) -> None:
        parts = re.findall(r"[A-Z]|[1-9][0-9]*[a-z]", text)
        self.text, self.axes = text, [part[-1] for part in parts]
        self.blocks = {part[-1].upper(): int(part[:-1]) for part in parts if part[:-1]}
        expected = [*dimensions, *(name.lower() for name in dimensions if name in self.blocks)]
        if "".join(parts) != text or sorted(self.axes) != sorted(expected):
            raise BadValueError(f"{text!r} is not a layout of the dimensions {dimensions}")

    def require_rank(self, rank: int, name: str) -> None:
        if rank != len(self.axes):
            raise BadValueError(
                f"`{name}` must have {len(self.axes)} axes in the layout {self.text}, not {rank}"
            )

    def extents(self, shape: Shape) -> dict[str, PrimExpr]:
        """The extent of each dimension of a tensor."""
        self.require_rank(len(shape), "data")
        pairs = zip(self.axes, shape, strict=True)
        return {name: n * self.blocks.get(name, 1) for name, n in pairs if name.isupper()}

    def shape(self, extents: Mapping[str, PrimExpr]) -> list[PrimExpr]:
        sizes = dict(extents)
        for name, block in self.blocks.items():
            sizes[name] = shapes.simplified(extents[name] // block)
            sizes[name.lower()] = tir.index(block)
        return [sizes[name] for name in self.axes]

    def require_blocks(self, shape: Shape, extents: Mapping[str, PrimExpr]) -> Checks:
        """That a tensor of this shape holds exactly these extents, in whole blocks."""
        checks = []
        for name, block in self.blocks.items():
            inner, whole = shape[self.axes.index(name.lower())], extents[name]
            message = f"the layout {self.text} does not hold %d elements in blocks of %d"
            fits = tir.op.all(inner == block, whole % block == 0)
            checks += shapes.require(fits, message, whole, inner)
        return checks

    def coordinates(self, index: Index) -> dict[str, PrimExpr]:
        """Where an element lies along each dimension."""
        at = dict(zip(self.axes, index, strict=True))
        for name, block in self.blocks.items():
            at[name] = at[name] * block + at.pop(name.lower())
        return at

    def index(self, coordinates: Mapping[str, PrimExpr]) -> list[PrimExpr]:
        return [
            coordinates[name] // self.blocks.get(name, 1)
            if name.isupper()
            else coordinates[name.upper()] % self.blocks[name.upper()]
            for name in self.axes
        ]


def layout_transform(
    array: Tensor, src_layout: str, dst_layout: str, schedule_rule: str = "None"
) -> Tensor:
    """The same elements in another layout, whose blocks must be whole."""
    dimensions = "".join(filter(str.isupper, src_layout))
    old, new = Layout(src_layout, dimensions), Layout(dst_layout, dimensions)
    extents = old.extents(array.shape)
    shape = new.shape(extents)
    checks = old.require_blocks(array.shape, extents) + new.require_blocks(shape, extents)
    return tabulate(
        shape, lambda i: array(*old.index(new.coordinates(i))), "T_layout_transform", checks
    )
