"""Reductions."""

import numpy as np

from table import bound, case, floats, ints, sweep
from treadle.relax import op

for name in ["sum", "prod", "max", "min", "mean", "variance", "std"]:
    reference = np.var if name == "variance" else getattr(np, name)
    for attrs in [{}, {"axis": (0, -1), "keepdims": True}, {"axis": 1}]:
        build = bound(getattr(op, name), **attrs)
        case(f"{name}-{len(attrs)}", build, bound(reference, **attrs), (2, 3, 5))
case("sum-empty", bound(op.sum, 1), bound(np.sum, 1), (2, 0))
case("sum-no-axis", bound(op.sum, []), np.copy, (2, 3))
case("max-special", bound(op.max, 1), bound(np.max, 1), np.float32([[-np.inf] * 2, [np.nan, 1]]))
TIES = np.float32([[1, 3, 3, 1], [0, np.nan, 9, np.nan], [-np.inf] * 4, [np.inf] * 4])
for name in ["argmax", "argmin"]:
    case(name, bound(getattr(op, name), 1), bound(getattr(np, name), 1), TIES)
    case(f"{name}-flat", getattr(op, name), getattr(np, name), ints(0, 9, 3, 4))

# A short float is summed as float32, and a long one keeps its digits.
for dtype in ["float16", "float64"]:
    long = (floats(2, 3000) + 40).astype(dtype)
    case(f"mean-{dtype}", bound(op.mean, 1), bound(np.mean, 1), long)

for name in ["sum", "prod"]:
    sweep(name, bound(getattr(op, name), 0), bound(getattr(np, name), 0), lambda n: [(n, 3)])
for name in ["max", "min", "mean", "variance", "std", "argmax", "argmin"]:
    reference = np.var if name == "variance" else getattr(np, name)
    sweep(name, bound(getattr(op, name), 1), bound(reference, 1), lambda n: [(n, 4)], (0, 1))
case("max-of-nothing", bound(op.max, 1), lambda _: [np.full(2, -np.inf)], (2, 0))
case("mean-of-nothing", op.mean, lambda _: np.nan, (0,))
case("variance-offset", op.variance, np.var, np.float32([80000, 80001, 80002, 80003]))
case("std-int", op.std, lambda x: np.trunc(np.std(x)), np.int8([1, 0, 5, 100, 3, 100, 1]))
