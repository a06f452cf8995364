"""Results whose extents only the run can tell."""

import numpy as np

from table import WIDE, bools, bound, case, ints, sweep
from treadle.relax import op

ALL = {"return_index": True, "return_inverse": True, "return_counts": True}
MOST = 2**63 - 1


def unique(x, axis=None, sorted=True):
    values, index, inverse, counts = np.unique(x, axis=axis, **ALL)
    order = np.arange(len(index)) if sorted else np.argsort(index)
    return values.take(order, axis), index[order], np.argsort(order)[inverse.ravel()], counts[order]


def dynamic_slice(x, *bounds):
    return x[tuple(map(slice, *(bound.tolist() for bound in bounds)))]


sweep("nonzero", op.nonzero, lambda x: np.argwhere(x).T, lambda n: [bools(3, n)])
case("nonzero-special", op.nonzero, lambda x: np.argwhere(x).T, WIDE)
case("nonzero-scalar", op.nonzero, lambda _: np.zeros((1, 1)), np.array(3))
case("nonzero-none", op.nonzero, lambda _: np.zeros((1, 0)), np.zeros(3, "int8"))

sweep("unique", bound(op.unique, **ALL), unique, lambda n: [ints(-4, 4, 3, n)])
case("unique-special", bound(op.unique, **ALL), unique, np.concatenate([WIDE, -WIDE]))
case("unique-scalar", op.unique, np.unique, ())
case("unique-used", lambda x: op.exp(op.unique(x)), lambda x: np.exp(np.unique(x)), (9,))
for attrs in [{"sorted": False}, {"axis": 1}, {"axis": -3, "sorted": False}]:
    x = ints(0, 2, 20, 2, 2) if attrs.get("axis") == -3 else ints(0, 2, 2, 30, 2)
    case(f"unique-{attrs}", bound(op.unique, **ALL, **attrs), bound(unique, **attrs), x)

sweep(
    "dynamic_strided_slice",
    op.dynamic_strided_slice,
    dynamic_slice,
    lambda n: [(n, 7), np.int32([-1, 1]), np.int32([-99, 6]), np.int32([-2, 3])],
)
for label, *bounds in [
    ("extreme", [-MOST - 1, MOST], [MOST, -MOST - 1], [MOST, -MOST - 1]),
    ("empty", [3, 1], [1, 3], [1, -1]),
]:
    operands = (4, 5), *map(np.int64, bounds)
    case(f"dynamic_strided_slice-{label}", op.dynamic_strided_slice, dynamic_slice, *operands)

case(
    "reshape-by-data",
    lambda x, shape: op.reshape(x, op.tensor_to_shape(shape)),
    np.reshape,
    (6,),
    np.int64([3, 2]),
    fixed=[2],
)
sweep(
    "tensor_to_shape",
    lambda shape: op.ones(op.tensor_to_shape(shape), "int8"),
    np.ones,
    lambda n: [np.int64([3, 2][:n])],
    sizes=(0, 1),
    fixed=[0, 1],
)
