"""Along which axes an operator works position by position, so that a cut can be made beforehand.

An operator's `independent(axis, result, *operands)` takes an axis of the result, and the extents
of the result and of the tensor operands. It gives, for each operand, the axis whose position `i`
alone makes position `i` of the result, or None if all of that operand serves every position. It
gives None altogether if positions mix.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from treadle.relax.op.definition import Operator
from treadle.te.topi import shapes
from treadle.te.topi.shapes import Shape

Sources = Sequence[int | None] | None


def broadcasting(operator: Operator, axis: int, result: Shape, *operands: Shape) -> Sources:
    """The rule for operands whose last axes line up with the result's."""
    own = [axis - len(result) + len(shape) for shape in operands]
    return [
        None if at < 0 or shapes.is_constant(shape[at], 1) else at
        for at, shape in zip(own, operands, strict=True)
    ]


def outside_axes(operator: Operator, axis: int, result: Shape, *operands: Shape) -> Sources:
    """The rule for an operator that mixes its first operand along its `axes`, or its `axis`."""
    attributes = dict(operator.items())
    mixed = attributes["axes"] if "axes" in attributes else [attributes["axis"]]
    if axis in shapes.normalize_axes(mixed, len(result)):
        return None
    return [axis, *[None] * (len(operands) - 1)]


def in_view(operator: Operator, axis: int, result: Shape, source: Shape, *_: Shape) -> Sources:
    """A view keeps an axis that has the same extent, and as many elements on either side."""

    def sides(shape: Shape, at: int) -> Shape:
        parts = shape[:at], shape[at : at + 1], shape[at + 1 :]
        return [math.prod(part, start=shapes.ONE) for part in parts]

    for at in range(len(source)):
        if all(map(shapes.equal, sides(source, at), sides(result, axis))):
            return [at]
    return None
