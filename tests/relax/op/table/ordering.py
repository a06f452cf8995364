"""Sorting, searching and scans."""

import numpy as np

from table import WIDE, bools, bound, case, floats, ints, sweep
from treadle.relax import op

REPEATS = np.concatenate([WIDE, -WIDE, WIDE[::-1]])


def argsort(x, axis=-1, descending=False):
    """Stable in either direction, with NaN the greatest."""
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    return np.argsort(-ranks if descending else ranks, axis, kind="stable")


def topk(x, k, axis=-1, largest=True):
    order = argsort(x, axis, largest).take(range(k), axis)
    return np.take_along_axis(x, order, axis), order


def median(x, axis, keepdims=False):
    order = argsort(x, axis)
    middle = order.take([(x.shape[axis] - 1) // 2], axis)
    at = np.where(np.isnan(x).any(axis, keepdims=True), order.take([-1], axis), middle)
    return [r if keepdims else r.squeeze(axis) for r in (np.take_along_axis(x, at, axis), at)]


sweep("sort", bound(op.sort, 0), bound(np.sort, 0), lambda n: [(n, 3)])
sweep("argsort", op.argsort, argsort, lambda n: [ints(0, 3, n, n)])
sweep("topk", bound(op.topk, 2, 0), bound(topk, 2, 0), lambda n: [ints(0, 3, 7, n)])
case("sort-special", bound(op.sort, descending=True), lambda x: np.sort(x)[::-1], REPEATS)
case("sort-many", op.sort, np.sort, (9, 1001))
for descending, x in [
    (False, REPEATS),
    (True, REPEATS),
    (False, REPEATS.astype("float16")),
    (True, REPEATS.astype("float64")),
    (True, np.int64([0, -(2**63), 2**63 - 1, 0, -1])),
    (True, np.uint8([0, 255, 128, 127, 0])),
    (False, bools(9)),
]:
    build, reference = (bound(f, 0, descending) for f in (op.argsort, argsort))
    case(f"argsort-{x.dtype}-{descending}", build, reference, x)
case("topk-special", bound(op.topk, 9, dtype="int64"), bound(topk, 9), REPEATS)
case(
    "topk-smallest",
    bound(op.topk, 5, ret_type="indices", largest=False),
    lambda x: topk(x, 5, largest=False)[1],
    ints(0, 99, 2, 333),
)

sweep("median", bound(op.median, 0), bound(median, 0), lambda n: [(4, n)])
case(
    "median-nan",
    bound(op.median, 1, True),
    bound(median, 1, True),
    np.float32([[3, np.nan, 1, 2], [4, 2, 3, 1]]),
)
case("median-all", op.median, np.median, (3, 5))
case(
    "median-axes",
    bound(op.median, [0, 2], True),
    bound(np.median, (0, 2), keepdims=True),
    (3, 2, 5),
)

sweep(
    "bucketize",
    op.bucketize,
    lambda x, edges: np.searchsorted(edges, x),
    lambda n: [(n, 2), np.sort(floats(n))],
)
for side in ["left", "right"]:
    build = bound(op.bucketize, True, side == "right")
    reference = bound(lambda x, edges, side: np.searchsorted(edges, x, side), side)
    case(f"bucketize-{side}", build, reference, WIDE, np.sort(REPEATS[:30]))

for name in ["cumsum", "cumprod"]:
    ours, theirs = getattr(op, name), getattr(np, name)
    sweep(name, bound(ours, 1), bound(theirs, 1), lambda n: [(2, n, 3)])
    case(f"{name}-flat", ours, theirs, (2, 3))
case(
    "cumsum-exclusive",
    bound(op.cumsum, -1, exclusive=True),
    lambda x: np.cumsum(x, -1) - x,
    (3, 4),
)
case("cumprod-exclusive", bound(op.cumprod, exclusive=True), lambda x: np.cumprod(x) / x, (5,))
case("cumsum-count", bound(op.cumsum, 0, "int64"), bound(np.cumsum, 0), bools(9, 2))
case("cumsum-half", op.cumsum, np.cumsum, np.ones(3000, "float16"))
case("cumsum-rows", bound(op.cumsum, 1), bound(np.cumsum, 1), ints(-9, 9, 40, 500))
case("topk-sorted", bound(op.topk, 7), bound(topk, 7), np.arange(100))
case("topk-all", bound(op.topk, 7), bound(topk, 7), (3, 7))
