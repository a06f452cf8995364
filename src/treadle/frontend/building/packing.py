"""Integers of 2 or 4 bits that share bytes, with the first in the lowest bits."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle import te, tir
from treadle.dtype import INT32
from treadle.frontend.building.builder import Builder
from treadle.frontend.building.values import Value
from treadle.te.topi.shapes import Index
from treadle.tir import PrimExpr


def bit_fields(packed: NDArray[np.uint8], bits: int, count: int) -> NDArray[Any]:
    """The first so many fields along the last axis, each in a byte of its own."""
    per_byte = 8 // bits
    fields = np.empty([*packed.shape[:-1], count], np.uint8)
    for place in range(per_byte):
        own = fields[..., place::per_byte]
        np.bitwise_and(packed[..., : own.shape[-1]] >> place * bits, 2**bits - 1, out=own)
    return fields


def unpacked(b: Builder, packed: Value, bits: int, count: int) -> Value:
    """`bit_fields` of a tensor whose last axis has enough bytes."""
    if (array := packed.array) is not None:
        return packed.holding(bit_fields(array, bits, count))

    def unpack(octets: te.Tensor) -> te.Tensor:
        def element(i: Index) -> PrimExpr:
            byte, shift = octets(*i[:-1], i[-1] // (8 // bits)), i[-1] % (8 // bits) * bits
            field: PrimExpr = (byte.astype(INT32) >> shift.astype(INT32)) & (2**bits - 1)
            return field.astype(octets.dtype)

        return te.tabulate([*octets.shape[:-1], tir.index(count)], element, "unpacked")

    return b.kernel(unpack, packed)
