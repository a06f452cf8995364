"""Random graphs keep their meaning through each pass, and through the default pipeline."""

import math
import random

import numpy as np
import pytest

import treadle
from treadle import passes, relax, tir
from treadle.relax import const, op

SEEDS = range(8)


class Grower:
    """Adds steps to a pool of tensors. All keep values bounded, so that rounding stays small."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.numbers = np.random.default_rng(seed)

    def __call__(self, *params):
        self.pool = [*params, self.weights(2, 3, 4)]
        steps = [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        for _ in range(self.random.randint(4, 14)):
            x = self.random.choice(self.pool[-3:] if self.random.random() < 0.7 else self.pool)
            result = self.random.choice(steps)(x, list(x.struct_info.extents))
            self.pool.append(relax.BlockBuilder.current().emit(result))
        return [self.pool[-1], *self.random.sample(self.pool[3:], 2)]

    def weights(self, *shape):
        return const(self.numbers.uniform(-1, 1, [int(n) for n in shape]), "float32")

    def axis(self, shape):
        return self.random.randrange(len(shape))

    def operand(self, shape):
        """Something that broadcasts to `shape`."""
        fitting = [
            y
            for y in self.pool
            if y.struct_info.ndim <= len(shape)
            and all(
                a is b or (is_static(a) and a.value in (1, getattr(b, "value", 1)))
                for a, b in zip(y.struct_info.extents[::-1], shape[::-1], strict=False)
            )
        ]
        sizes = [n if is_static(n) and self.random.random() < 0.6 else 1 for n in shape]
        others = [const(1.0), const(0.5), self.weights(*sizes[self.axis(shape) :])]
        return self.random.choice(fitting * 2 + others)

    def step_unary(self, x, shape):
        return self.random.choice([op.tanh, op.sigmoid, op.nn.relu, op.negative, op.erf])(x)

    def step_binary(self, x, shape):
        combine = self.random.choice([op.add, op.subtract, op.multiply, op.maximum])
        return combine(*self.random.sample([x, self.operand(shape)], 2))

    step_binary_again = step_binary

    def step_permute(self, x, shape):
        return op.permute_dims(x, self.random.sample(range(len(shape)), len(shape)))

    def step_view(self, x, shape):
        cut = self.axis(shape)
        merged = [*shape[:cut], math.prod(shape[cut : cut + 2]), *shape[cut + 2 :]]
        return op.reshape(x, self.random.choice([merged, [*shape[:cut], 1, *shape[cut:]]]))

    def step_reduce(self, x, shape):
        reduce = self.random.choice([op.sum, op.mean, op.max])
        return op.tanh(reduce(x, [self.axis(shape)], len(shape) == 1 or self.random.random() < 0.5))

    def step_concat(self, x, shape):
        return op.concat([x, op.tanh(x)], self.axis(shape))

    def step_split(self, x, shape):
        axis = self.axis(shape)
        is_even = is_static(shape[axis]) and shape[axis].value % 2 == 0
        return op.split(x, 2, axis)[self.random.randrange(2)] if is_even else op.nn.softmax(x, axis)

    def step_dense(self, x, shape):
        if len(shape) < 2 or not is_static(shape[-1]):
            return op.nn.softmax(x)
        rows = op.reshape(x, [math.prod(shape[:-1]), shape[-1]])
        product = op.matmul(rows, op.permute_dims(self.weights(4, shape[-1]))) + self.weights(4)
        return op.reshape(product, [*shape[:-1], 4])

    def step_gelu(self, x, shape):
        gate = op.erf(x / const(math.sqrt(2))) + const(1.0)
        a, b, c = self.random.sample([x, gate, const(0.5)], 3)
        return a * b * c

    def step_normalise(self, x, shape):
        axes = [self.random.choice([-1, self.axis(shape)])]
        centred = self.random.choice([x, x - op.mean(x, axes, True)])
        spread = op.sqrt(op.mean(centred ** const(2.0), axes, True) + const(0.1))
        return centred / spread * self.operand(shape) + self.operand(shape)

    def step_attend(self, x, shape):
        if len(shape) < 2:
            return op.tanh(x)
        swapped = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
        scores = op.matmul(op.tanh(x) * const(0.5), op.permute_dims(x, swapped))
        return op.matmul(op.nn.softmax(scores + self.operand([*shape[:-1], shape[-2]])), x)


def is_static(extent):
    return isinstance(extent, tir.IntImm)


@pytest.fixture(params=SEEDS)
def built(request, graph):
    return graph(Grower(request.param), [2, "n", 4], [2, 3, 4])


def test_each_rewrite(built):
    rewrites = passes.FoldConstant(), passes.RecognizeComposites(), passes.EliminateCommonSubexpr()
    for rewrite in rewrites:
        built.rewritten(rewrite, tolerance=1e-4)


def test_the_default_pipeline(built):
    inputs = built.inputs()
    built.assert_gives(treadle.compile(built.mod, cache=False)(*inputs), inputs, tolerance=1e-4)
