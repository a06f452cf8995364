"""Stages that pick from each line by the same indices, or mix whole lines, as a resize does."""

import numpy as np
import pytest
from torch.nn import functional

from treadle import relax, te, tir
from treadle.autoschedule import ApplyDefaultSchedules
from treadle.ir.module import IRModule
from treadle.ir.traversal import find
from treadle.lowering.pipeline import lower
from treadle.relax import op
from treadle.target import Cpu, Target
from treadle.te import topi


def lowered(*tensors):
    rules = ApplyDefaultSchedules(Cpu.of(Target("llvm -mcpu=x86-64-v4")))
    return lower(rules(IRModule({"main": te.create_prim_func(tensors)}))["main"]).body


@pytest.mark.parametrize("is_symbolic", [False, True])
@pytest.mark.parametrize("method", ["nearest_neighbor", "linear", "cubic"])
def test_a_resize_permutes_whole_vectors(method, is_symbolic):
    n, h, w = (tir.SizeVar(x, "int64") if is_symbolic else 50 for x in "nhw")
    image = te.placeholder((n, 8, h, w))
    resized = topi.image.resize2d(image, None, (h * 2, w * 2), method=method)
    loops = find(tir.For, lowered(image, resized))
    calls = find(tir.Call, *(loop for loop in loops if loop.kind == tir.ForKind.PARALLEL))
    assert any(x.op is tir.builtin.PERMUTE and x.dtype.lanes == 16 for x in calls)


@pytest.mark.parametrize(
    ("method", "mode", "dtype"),
    [
        ("nearest_neighbor", "nearest-exact", "int8"),
        ("linear", "bilinear", "float16"),
        ("linear", "bilinear", "float32"),
        ("cubic", "bicubic", "float32"),
    ],
)
def test_resizes_whose_picks_lie_near_and_far(case, method, mode, dtype):
    def resize(x):
        size = relax.ShapeExpr([3, 37])
        return op.image.resize2d(x, size, method=method, rounding_method="round_prefer_ceil")

    case(resize, (2, 3, 7, "w"), dtype=dtype).matches(
        lambda x: functional.interpolate(x, (3, 37), mode=mode),
        *({"w": w} for w in (1, 5, 37, 51, 99, 401)),
        tolerance=1e-3 if dtype == "float16" else 1e-5,
    )


@pytest.mark.parametrize("is_symbolic", [False, True])
def test_rows_are_mixed_as_whole_vectors(is_symbolic):
    sizes = [tir.SizeVar(x, "int64") if is_symbolic else 13 for x in "dhwc"]
    image = te.placeholder((2, *sizes))
    body = lowered(image, topi.image.resize3d(image, None, (20, 20, 20), "NDHWC"))
    indices = [x.indices[0] for x in find(tir.BufferLoad, body) if x.dtype == "float32x16"]
    assert indices
    assert all(isinstance(x, tir.Ramp) and x.stride.value == 1 for x in indices)


def test_a_resize_with_its_channels_last(case):
    size = relax.ShapeExpr([9, 4])
    case(lambda x: op.image.resize2d(x, size, layout="NHWC"), ("n", 5, 6, "c")).matches(
        lambda x: functional.interpolate(x.movedim(3, 1), (9, 4), mode="bilinear").movedim(1, 3),
        *({"n": n, "c": c} for n, c in [(0, 3), (2, 3), (1, 16), (3, 301)]),
    )


def test_strided_and_reversed_lines(case):
    lines = [{"w": w} for w in (0, 1, 33, 100)]
    case(lambda x: op.flip(x, 1), (20, "w")).matches(lambda x: x.flip(1), *lines)
    sliced = case(lambda x: op.strided_slice(x, [1], [1], [100], [3]), (20, 100), dtype="int32")
    sliced.matches(lambda x: x[:, 1::3])


@pytest.mark.parametrize("places", [np.arange(40) * 7 % 12, np.arange(40) * 37 % 100])
def test_places_in_no_order(case, places):
    taken = case(lambda x: op.take(x, relax.const(places), axis=1), ("n", 100))
    taken.matches(lambda x: x[:, places], {"n": 0}, {"n": 19})


@pytest.mark.parametrize("is_symbolic", [False, True])
def test_short_lines_are_mixed_with_no_loop_over_their_vectors(is_symbolic):
    h, w = (tir.SizeVar(x, "int64") if is_symbolic else n for x, n in [("h", 50), ("w", 21)])
    image = te.placeholder((8, h, w))
    rows = te.placeholder((2, 90), "int64", name="rows")
    mixed = te.compute(
        (8, 90, w), lambda c, y, x: image[c, rows[0, y], x] + image[c, rows[1, y], x]
    )
    loops = find(tir.For, lowered(image, rows, mixed))
    lines = [x for x in loops if all(y.kind == tir.ForKind.UNROLLED for y in find(tir.For, x.body))]
    assert any(load.buffer.name == "rows" for load in find(tir.BufferLoad, *lines))


def test_whole_planes_are_mixed_as_one_line(case):
    size = relax.ShapeExpr([9, 3])
    case(lambda x: op.image.resize2d(x, size, layout="NHWC"), ("n", 4, 3, "c")).matches(
        lambda x: functional.interpolate(x.movedim(3, 1), (9, 3), mode="bilinear").movedim(1, 3),
        *({"n": 2, "c": c} for c in (1, 3, 7, 11, 16, 50)),
    )
