"""The intrinsics that only a GPU has."""

from __future__ import annotations

from typing import NamedTuple

from treadle import tir
from treadle.dtype import DataType
from treadle.ir.expr import Op
from treadle.ir.traversal import find
from treadle.tir import BufferLoad, PrimExpr, Stmt, builtin
from treadle.tir.builtin import CallEffectKind
from treadle.tir.intrinsics import INTRINSICS

BARRIER = Op.get("tir.tvm_storage_sync")
"""Waits for the block's other threads, and then sees what they have written."""

IMAGE_READ = builtin.intrinsic("image_read", CallEffectKind.ReadState)
"""`(image, row, column)`."""
IMAGE_WRITE = builtin.intrinsic("image_write")
"""`(image, row, column, value)`."""

WARP_PRODUCT = builtin.intrinsic("warp_product")
WARP_DEPTH = 16


class WarpTile(NamedTuple):
    """The 32 lanes of a warp add `a[rows, 16] @ b[16, columns]` to sums that they hold together.

    `rows` and `columns` are multiples of 16. A lane's sums are float32, of the shape
    (rows / 16, columns / 8, 4), and `position` says which they are. The operands hold the bits of
    16-bit floats, in shared memory, and each of their lines is aligned to 16 bytes.
    """

    dtype: DataType
    rows: int
    columns: int
    is_transposed: bool
    """Whether `b` has the depth along its lines, as `a` has."""

    @classmethod
    def of(cls, call: tir.Call) -> WarpTile:
        zero, *numbers = call.args[-4:]
        rows, columns, is_transposed = (x.value for x in numbers if isinstance(x, tir.IntImm))
        return cls(zero.dtype, rows, columns, bool(is_transposed))

    def product(self, sums: BufferLoad, lane: PrimExpr, a: BufferLoad, b: BufferLoad) -> PrimExpr:
        """Each array is given by its first element."""
        operands = [x for one in (a, b) for x in (builtin.address_of(one), one.buffer.strides[0])]
        sides = map(tir.const, (self.rows, self.columns, self.is_transposed))
        arguments = builtin.address_of(sums), lane, *operands, tir.const(0, self.dtype), *sides
        return builtin.call_intrin("void", WARP_PRODUCT, *arguments)

    @staticmethod
    def position(lane: PrimExpr, i: PrimExpr, j: PrimExpr, half: PrimExpr) -> list[PrimExpr]:
        """The row and column of the sum (i, j, 2 half). The next sum is in the next column."""
        return [i * 16 + half * 8 + lane // 4, j * 8 + lane % 4 * 2]


def barrier() -> Stmt:
    return tir.Evaluate(INTRINSICS["tvm_storage_sync"]("shared"))


def is_barrier(stmt: Stmt) -> bool:
    return isinstance(stmt, tir.Evaluate) and builtin.is_call(stmt.value, BARRIER)


def has_barrier(body: Stmt) -> bool:
    return any(map(is_barrier, find(tir.Evaluate, body)))
