"""Moves values between the lanes of vectors, for transposes and for sums across lanes."""

from __future__ import annotations

from collections.abc import Sequence

from treadle import tir
from treadle.dtype import BOOL, INT32
from treadle.te.procedure import Procedure
from treadle.tir import PrimExpr, op
from treadle.tir.ir_builder import BufferVar


def run_of(first: PrimExpr | int, count: int) -> PrimExpr:
    """The index of a vector of neighbouring elements."""
    start = tir.index(first)
    return tir.Ramp(start, tir.index(1), tir.const(count)) if count > 1 else start


def mask(code: Procedure, lanes: int, start: PrimExpr, end: PrimExpr) -> BufferVar:
    """Of the lanes from `start` up to `end`. It is made ahead of the loops that use it."""
    made = code.scratch("mask", BOOL, lanes)
    low, high = (op.maximum(op.minimum(x, lanes), 0).astype(INT32) for x in (start, end))
    with code.for_range(0, lanes, dtype="int32", kind="vectorize") as lane:
        made[lane] = op.all(low <= lane, lane < high)
    return made


def transposed(code: Procedure, rows: Sequence[PrimExpr]) -> list[PrimExpr]:
    """The columns of a square. Each round swaps one bit of the row with that bit of the lane."""
    vectors, bit = [code.let("row", row) for row in rows], 1
    while bit < len(vectors):
        for low in (k for k in range(len(vectors)) if not k & bit):
            pair = exchanged(vectors[low], vectors[low + bit], bit)
            vectors[low], vectors[low + bit] = (code.let("row", x) for x in pair)
        bit *= 2
    return list(vectors)


def interleaved(code: Procedure, vectors: Sequence[PrimExpr]) -> list[PrimExpr]:
    """As many vectors, which hold the first lane of each of these, then the second, and so on."""
    count, lanes, results = len(vectors), vectors[0].dtype.lanes, list[PrimExpr]()
    for first in range(0, count * lanes, lanes):
        places = [divmod(first + k, count) for k in range(lanes)]
        result = _picked(vectors[:1], [lane for lane, _ in places])
        for number, vector in enumerate(vectors[1:], 1):
            picks = [
                lanes + lane if owner == number else k for k, (lane, owner) in enumerate(places)
            ]
            result = _picked([result, vector], picks)
        results.append(code.let("mixed", result))
    return results


def lane_sums(
    code: Procedure, vectors: Sequence[PrimExpr], add: type[tir.BinaryOpExpr] = tir.Add
) -> PrimExpr:
    """A vector of the sum of each one's lanes. They are a power of two, and no more than lanes."""
    count, bit = len(vectors), 1
    while len(vectors) > 1:
        pairs = (exchanged(a, b, bit) for a, b in zip(vectors[::2], vectors[1::2], strict=True))
        vectors, bit = [code.let("sums", add(low, high)) for low, high in pairs], 2 * bit
    [total] = vectors
    while (lanes := total.dtype.lanes) > count:
        low, high = (_picked([total], range(k, k + lanes // 2)) for k in (0, lanes // 2))
        total = code.let("sums", add(low, high))
    return total


def swapped(vector: PrimExpr, bit: int) -> PrimExpr:
    """Each lane changes places with the one whose number differs in this bit."""
    return _picked([vector], [lane ^ bit for lane in range(vector.dtype.lanes)])


def exchanged(a: PrimExpr, b: PrimExpr, bit: int) -> tuple[PrimExpr, PrimExpr]:
    """The lanes of `a` that have this bit change places with those of `b` that lack it."""
    lanes = a.dtype.lanes
    low = [lanes + k - bit if k & bit else k for k in range(lanes)]
    return _picked([a, b], low), _picked([a, b], [k + bit for k in low])


def _picked(vectors: Sequence[PrimExpr], lanes: Sequence[int]) -> PrimExpr:
    return tir.Shuffle(list(vectors), list(map(tir.const, lanes)))
