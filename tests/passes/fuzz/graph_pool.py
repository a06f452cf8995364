"""The state of a random graph as it grows: its tensors, and ways to find or make an operand."""

import math
import random

import numpy as np

from treadle import relax, tir
from treadle.arith import Facts
from treadle.arith.evaluation import evaluate
from treadle.relax import const, op

EXTENTS = [1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 9, 12, 13, 16, 16, 17, 24, 31, 32, 33, 48, 65]
LARGEST = 17
"""The greatest value that a symbolic size is given."""


def shape_of(x):
    return [int(n) if isinstance(n, tir.IntImm) else n for n in x.struct_info.extents]


def dtype_of(x):
    return str(x.struct_info.dtype)


def is_static(*extents):
    return all(isinstance(n, int) for n in extents)


class Pool:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.numbers = np.random.default_rng(seed)
        self.builder = relax.BlockBuilder()
        self.params, self.tensors, self.sizes = [], [], []
        self.least = self.pick(0, 1, 1, 5, 5)
        """The least value that a symbolic size is given. A window needs room."""

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, probability):
        return self.random.random() < probability

    def shuffled(self, items):
        return self.random.sample(list(items), len(items))

    def extent(self):
        return 0 if self.chance(0.015) else self.pick(*EXTENTS)

    def axis(self, x):
        """One of its axes, counted from either end."""
        rank = len(shape_of(x))
        return self.random.randrange(-rank, rank)

    def at(self, extent, value):
        """An extent when every symbolic size has this value."""
        if is_static(extent):
            return extent
        return int(evaluate(extent, dict.fromkeys(self.sizes, np.int64(value))))

    def elements(self, shape):
        return math.prod(max(self.at(n, LARGEST), 1) for n in shape)

    def emit(self, value):
        return self.builder.emit(value)

    def values(self, shape, dtype, scale=1.0):
        if dtype.startswith("float"):
            return (self.numbers.uniform(-1.5, 1.5, shape) * scale).astype(dtype)
        return self.numbers.integers(0 if dtype[0] in "ub" else -5, 6, shape).astype(dtype)

    def fed(self, shape, dtype):
        self.params.append(relax.Var(f"x{len(self.params)}", relax.TensorStructInfo(shape, dtype)))
        return self.params[-1]

    def weights(self, shape, dtype, fan_in=1):
        """A constant or, at times, a parameter. A sum over `fan_in` products stays near one."""
        scale = max(self.at(fan_in, LARGEST // 2), 1) ** -0.5
        if is_static(*shape) and self.chance(0.8):
            return const(self.values(shape, dtype, scale))
        fed = self.fed(shape, dtype)
        is_scaled = scale != 1 and dtype.startswith("float")
        return self.emit(fed * const(scale, dtype)) if is_scaled else fed

    def operand(self, shape, dtype):
        """Something that broadcasts to `shape`: a tensor of the graph, a scalar or new weights."""
        fitting = [
            y
            for y in self.tensors
            if dtype_of(y) == dtype
            and len(own := shape_of(y)) <= len(shape)
            and all(
                Facts().equal(a, b) or (is_static(a) and a == 1)
                for a, b in zip(own[::-1], shape[::-1], strict=False)
            )
        ]
        if fitting and self.chance(0.45):
            return self.pick(*fitting)
        if self.chance(0.25):
            return const(self.pick(0, 1, 1, 2, 0.5 if dtype.startswith("float") else 3), dtype)
        spread = [n if self.chance(0.6) else 1 for n in shape]
        trailing = spread[self.random.randint(0, len(shape)) :]
        if self.chance(0.1):
            return self.emit(op.full(trailing, const(self.pick(0, 1, 2), dtype), dtype))
        return self.weights(trailing, dtype)

    def with_rank(self, x, rank):
        """`x` with its leading axes merged, or with new ones."""
        shape = shape_of(x)
        if len(shape) == rank:
            return x
        cut = len(shape) - rank + 1
        merged = [math.prod(shape[:cut]), *shape[cut:]] if cut > 0 else [1] * (1 - cut) + shape
        return self.emit(op.reshape(x, relax.ShapeExpr(merged)))
