"""How convolutions and pools hold their strides, paddings and the like."""

from __future__ import annotations

from collections.abc import Iterable

from treadle.dtype import INT64
from treadle.ir.containers import Array


class Size(int):
    """An integer with the `dtype` and `value` of the `IntImm` that TVM's programs expect here."""

    __slots__ = ()
    dtype = INT64

    @property
    def value(self) -> int:
        return int(self)


def sizes(values: Iterable[int]) -> Array[Size]:
    return Array(map(Size, values))
