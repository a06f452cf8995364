"""Tiled products and convolutions, at the edges of their tiles and in each size of tile."""

import re

import pytest
import torch
import torch.nn.functional as F

from treadle.relax import op

TENSOR_CORES = pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
ROUNDING = {"float16": 1e-3, "bfloat16": 8e-3}


def source(made):
    return made.model._executable.device_code[0].source


def launches(made):
    return len(re.findall(r"__kernel|__global__", source(made)))


@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(5, 1, 7), (33, 70, 31), (700, 36, 760), (1400, 20, 1540)]
)
def test_a_product_and_its_epilogue_are_one_launch(case, rows, depth, columns):
    shapes = (rows, depth), (depth, columns), (columns,)
    made = case(lambda a, b, c: op.nn.relu(op.matmul(a, b) + c), *shapes)
    made.matches(lambda a, b, c: F.relu(a @ b + c))
    assert launches(made) == 1


def test_one_compilation_serves_every_batch_and_length(case):
    made = case(op.matmul, ("b", "n", 24), weights=[(24, 40)])
    made.matches(torch.matmul, {"b": 2, "n": 19}, {"b": 1, "n": 1}, {"b": 3, "n": 0})


def test_a_batch_of_products_with_a_symbolic_depth(case):
    made = case(op.matmul, (3, 1, 9, "k"), (2, "k", 12))
    made.matches(torch.matmul, {"k": 37}, {"k": 0})


@pytest.mark.parametrize("formula", ["ik,jk->ij", "ki,kj->ji", "abk,kcb->cab"])
def test_any_order_of_axes(case, formula):
    sizes = dict(zip("ijkabc", (36, 20, 44, 9, 3, 8), strict=True))
    shapes = [tuple(map(sizes.get, axes)) for axes in formula.partition("->")[0].split(",")]
    case(lambda *x: op.einsum(x, formula), *shapes).matches(lambda *x: torch.einsum(formula, *x))


@pytest.mark.parametrize("dtype", ["int32", "float64"])
def test_other_types(case, dtype):
    case(op.matmul, (40, 50), (50, 36), dtype=dtype).matches(torch.matmul, tolerance=1e-13)


def test_a_small_block_takes_a_small_tile(case):
    flags = "-max_num_threads=32 -max_shared_memory_per_block=2048"
    case(op.matmul, (40, 50), (50, 36), flags=flags).matches(torch.matmul)


@pytest.mark.parametrize(
    ("channels", "taps", "stride", "groups"), [(3, 7, 2, 1), (16, 3, 1, 1), (24, 3, 2, 24)]
)
def test_convolutions(case, channels, taps, stride, groups):
    def body(x, w):
        return op.nn.relu(op.nn.conv2d(x, w, stride, taps // 2, groups=groups))

    made = case(body, ("n", channels, 13, 10), weights=[(24, channels // groups, taps, taps)])
    made.matches(lambda x, w: F.conv2d(x, w, None, stride, taps // 2, 1, groups).relu(), {"n": 2})


@TENSOR_CORES
@pytest.mark.parametrize(("rows", "depth", "columns"), [(33, 150, 31), (700, 24, 760)])
def test_tensor_cores(case, dtype, rows, depth, columns):
    made = case(op.matmul, (rows, depth), (depth, columns), dtype=dtype, flags="-tensor-cores")
    made.matches(torch.matmul, tolerance=ROUNDING[dtype])
    assert "warp_product" in source(made)


@pytest.mark.parametrize("shape", [(1030, 1000), (1400, 1540)])
def test_the_largest_tiles_on_tensor_cores(case, shape):
    operands = (shape[0], 16), (shape[1], 16)
    made = case(
        lambda *x: op.einsum(x, "ik,jk->ij"), *operands, dtype="float16", flags="-tensor-cores"
    )
    made.matches(lambda a, b: a @ b.T, tolerance=ROUNDING["float16"])


def test_a_convolution_on_tensor_cores(case):
    def body(x, w):
        return op.nn.conv2d(x, w, padding=1)

    options = {"weights": [(24, 16, 3, 3)], "dtype": "float16", "flags": "-tensor-cores"}
    made = case(body, (2, 16, 9, 7), **options)
    made.matches(lambda x, w: F.conv2d(x, w, padding=1), tolerance=ROUNDING["float16"])
    assert "warp_product" in source(made)


def test_tensor_cores_are_off_by_default(case):
    assert "warp_product" not in source(case(op.matmul, (64, 64), (64, 64), dtype="float16"))
