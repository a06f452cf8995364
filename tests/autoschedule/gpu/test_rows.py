"""Reductions and maps, in each way that threads can share them."""

import pytest
import torch
import torch.nn.functional as F

from treadle.relax import op


@pytest.mark.parametrize("shape", [(5, 7), (3, 300), (2, 5000)])
def test_softmax(case, shape):
    case(op.nn.softmax, shape).matches(lambda x: x.softmax(-1))


def test_softmax_across_the_rows(case):
    case(lambda x: op.nn.softmax(x, 1), (2, 70, 21)).matches(lambda x: x.softmax(1))


def test_a_norm_of_any_size_is_one_launch(case):
    made = case(lambda x, g, b: op.nn.layer_norm(x, g, b, -1), ("b", "n", 384), (384,), (384,))
    made.matches(lambda x, g, b: F.layer_norm(x, [384], g, b), {"b": 2, "n": 3}, {"b": 0, "n": 1})
    assert len(made.model._executable.device_code[0].kernels) == 1


@pytest.mark.parametrize("axis", [None, [0], [1], [0, 2], [2]])
def test_sums_of_symbolic_extents(case, axis):
    made = case(lambda x: op.sum(x, axis), ("a", "b", "c"))
    sizes = {"a": 3, "b": 70, "c": 41}, {"a": 2, "b": 0, "c": 5}
    made.matches(lambda x: x.sum(axis), *sizes)


@pytest.mark.parametrize("axis", [0, 1])
def test_argmax(case, axis):
    case(lambda x: op.argmax(x, axis), (90, 700)).matches(lambda x: x.argmax(axis))


@pytest.mark.parametrize("formula", ["ik,kj->ij", "ik,jk->ij"])
@pytest.mark.parametrize("rows", [1, 3])
def test_products_of_few_rows(case, formula, rows):
    shapes = (rows, 300), (300, 70) if "kj" in formula else (70, 300), (70,)
    made = case(lambda a, b, c: op.einsum([a, b], formula) + c, *shapes)
    made.matches(lambda a, b, c: torch.einsum(formula, a, b) + c)


def test_pools(case):
    def body(x):
        return op.nn.adaptive_avg_pool2d(op.nn.max_pool2d(x, 3, 2, 1), 1)

    made = case(body, (2, 20, 17, 17))
    made.matches(lambda x: F.adaptive_avg_pool2d(F.max_pool2d(x, 3, 2, 1), 1))


@pytest.mark.parametrize("shape", [(7, 5, 3), (48, 9, 100), ("n", 3, 64)])
def test_a_transpose_with_its_neighbour(case, shape):
    made = case(lambda x: op.permute_dims(x, [2, 1, 0]) * op.permute_dims(x, [2, 1, 0]), shape)
    made.matches(lambda x: x.permute(2, 1, 0) ** 2, {"n": 13})
