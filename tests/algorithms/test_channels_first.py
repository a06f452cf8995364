"""A short convolution that nothing wants channels-last reads and writes its image in place."""

import numpy as np
import pytest
import torch
from compiled_cases import module
from torch.nn import functional

from treadle import te, tir
from treadle.algorithms import ChannelsLast, ChooseAlgorithms
from treadle.autoschedule import ApplyDefaultSchedules
from treadle.driver.kernels import Kernels
from treadle.ir.module import IRModule
from treadle.ir.traversal import find
from treadle.lowering.pipeline import lower
from treadle.relax import op
from treadle.target import Cpu, Target
from treadle.te import topi
from treadle.tuning.records import kernels_of

CPU = Cpu.of(Target("llvm -mcpu=x86-64-v4"))


def stays(mod, target=None):
    cpu = Cpu.of(Target(target)) if target else CPU
    return 'WC"' not in ChannelsLast(cpu)(mod).script()


def graph(body, image, *weights):
    return module(body, [image], [np.ones(shape, "float32") for shape in weights])


def test_what_stays_channels_first():
    conv, image, short = op.nn.conv2d, (1, 3, 64, 64), (16, 3, 3, 3)
    assert stays(graph(lambda x, w: op.nn.relu(conv(x, w)), image, short))
    assert stays(graph(conv, ("n", 3, "h", "w"), short))
    assert not stays(graph(conv, (1, 64, 64, 64), (16, 64, 3, 3)))
    assert not stays(graph(conv, (1, 16, 64, 5), (64, 16, 3, 3)))
    twice = graph(lambda x, a, b: conv(op.nn.relu(conv(x, a)), b), image, short, (4, 16, 1, 1))
    assert ChannelsLast(CPU)(twice).script().count('data_layout="NHWC"') == 2
    assert not stays(graph(lambda x, w: op.permute_dims(conv(x, w), [0, 2, 3, 1]), image, short))
    assert "NHWC" in ChannelsLast()(graph(conv, image, short)).script()


@pytest.mark.parametrize("is_symbolic", [False, True])
@pytest.mark.parametrize(("taps", "stride", "groups"), [(3, 1, 1), (1, 2, 1), (1, 1, 2)])
def test_filters_share_whole_vectors_of_the_image(taps, stride, groups, is_symbolic):
    n, h, w = (tir.SizeVar(x, "int64") if is_symbolic else 67 for x in "nhw")
    image = te.placeholder((n, 2 * groups, h, w), name="image")
    weight = te.placeholder((22, 2, taps, taps), name="weight")
    result = topi.nn.relu(topi.nn.group_conv2d_nchw(image, weight, stride, taps // 2, 1, groups))
    mod = IRModule({"main": te.create_prim_func([image, weight, result])})
    body = lower(ApplyDefaultSchedules(CPU)(mod)["main"]).body
    accesses = [*find(tir.BufferLoad, body), *find(tir.BufferStore, body)]
    for name in "image", result.op.name:
        indices = [x.indices[0] for x in accesses if x.buffer.name == name]
        assert indices
        assert all(isinstance(x, tir.Ramp) and x.stride.value == 1 for x in indices)
    assert all(x.dtype.lanes == 1 for x in find(tir.BufferLoad, body) if x.buffer.name == "weight")
    assert not any(x.buffer.name == "pad_temp" for x in accesses)
    loops = find(tir.For, body)
    assert any(loop.kind == tir.ForKind.PARALLEL for loop in loops)
    assert any(x.kind == tir.ForKind.UNROLLED and x.extent.value == 11 for x in loops)


@pytest.mark.parametrize("is_symbolic", [False, True])
@pytest.mark.parametrize(
    ("pixels", "kernel", "stride", "padding", "dilation", "groups"),
    [
        ((7, 45), (29, 1, 3, 3), 1, 1, 1, 1),
        ((9, 61), (26, 2, 2, 3), 2, (0, 4), 1, 2),
        ((5, 7), (39, 5, 1, 1), 1, 0, 1, 3),
        ((8, 6, 31), (5, 4, 1, 1, 1), 2, 0, 1, 1),
        ((3, 5, 7), (13, 1, 1, 1, 1), 1, 0, 1, 1),
        ((9, 16), (6, 3, 3, 1), 1, 0, 2, 1),
        ((9, 16), (6, 3, 3, 1), 1, (1, 0), 1, 2),
        ((3000,), (4, 30, 7), 1, 9, 3, 1),
    ],
)
def test_values(case, target, pixels, kernel, stride, padding, dilation, groups, is_symbolic):
    name, names = f"conv{len(pixels)}d", "dhw"[: len(pixels)]
    options, bias = (stride, padding, dilation, groups), (kernel[0], *[1] * len(pixels))
    layer = case(
        lambda x, w, b: op.nn.relu(getattr(op.nn, name)(x, w, *options) + b),
        ("n", kernel[1] * groups, *names) if is_symbolic else (2, kernel[1] * groups, *pixels),
        weights=[kernel, bias],
    )
    assert stays(layer.mod, target)
    layer.matches(
        lambda x, w, b: (getattr(functional, name)(x, w, None, *options) + b).relu(),
        *(
            {"n": n, **{x: size + more for x, size in zip(names, pixels, strict=True)}}
            for n, more in [(2, 0), (0, 0), (1, -2), (3, 18)]
        ),
    )


def test_an_epilogue_that_differs_between_lines(case):
    layer = case(
        lambda x, w, y: op.nn.conv2d(x, w, groups=2) * y, (2, 4, "h", "w"), (6, 2, 1, 1), ("h", 1)
    )
    layer.matches(lambda x, w, y: functional.conv2d(x, w, groups=2) * y, {"h": 5, "w": 19})


def test_an_infinite_weight_meets_the_padding_of_its_own_filter_alone(case):
    x, w = np.ones((1, 2, 4, 32), "float32"), np.ones((13, 2, 3, 3), "float32")
    w[6, 1, 0, 0] = np.inf
    got = case(lambda x, w: op.nn.conv2d(x, w, 1, 1), x.shape, w.shape).model(x, w)
    exact = functional.conv2d(torch.tensor(np.pad(x, [(0,), (0,), (1,), (1,)])), torch.tensor(w))
    np.testing.assert_array_equal(got, exact)


def chosen(mod, target):
    cpu = Cpu.of(Target(target))
    return ChooseAlgorithms(cpu)(ChannelsLast(cpu)(mod)).script()


@pytest.mark.parametrize("is_symbolic", [False, True])
@pytest.mark.parametrize(
    ("pixels", "kernel", "stride", "padding", "extra", "dilation", "groups"),
    [
        ((5, 45), (3, 7, 3, 3), 2, 1, 1, 1, 1),
        ((4, 61), (4, 13, 2, 3), 1, (0, 2), 0, 2, 2),
        ((3, 4, 30), (6, 1, 2, 1, 2), 3, 0, 2, 1, 6),
        ((700,), (4, 5, 11), 4, 7, 0, 1, 2),
        ((47,), (2, 3, 3), 2, 3, 1, 4, 1),
    ],
)
def test_transposed(
    case, target, pixels, kernel, stride, padding, extra, dilation, groups, is_symbolic
):
    rank, names = len(pixels), "dhw"[: len(pixels)]
    ours = getattr(op.nn, f"conv{rank}d_transpose")
    theirs = getattr(functional, f"conv_transpose{rank}d")
    layer = case(
        lambda x, w: ours(x, w, stride, padding, extra, dilation, groups),
        ("n", kernel[0], *names) if is_symbolic else (2, kernel[0], *pixels),
        kernel,
    )
    assert "planar_conv_transpose" in chosen(layer.mod, target)
    layer.matches(
        lambda x, w: theirs(x, w, None, stride, padding, extra, groups, dilation),
        *(
            {"n": n, **{x: size + more for x, size in zip(names, pixels, strict=True)}}
            for n, more in [(2, 0), (0, 0), (1, -1), (3, 7)]
        ),
    )


@pytest.mark.parametrize("image", [(2, 3, 64, 64), ("n", 3, "h", "w")])
def test_a_transposed_convolution_is_one_parallel_pass_in_whole_vectors(image):
    mod = graph(lambda x, w: op.nn.conv2d_transpose(x, w, 2, 1), image, (3, 6, 4, 4))
    [kernel] = kernels_of(Kernels(mod, "llvm -mcpu=x86-64-v4").mod).values()
    body = lower(kernel).body
    assert any(loop.kind == tir.ForKind.PARALLEL for loop in find(tir.For, body))
    accesses = [*find(tir.BufferLoad, body), *find(tir.BufferStore, body)]
    data, _, result = (buffer.data for buffer in kernel.buffer_map.values())
    for pointer in data, result:
        indices = [x.indices[0] for x in accesses if x.buffer.data is pointer]
        assert indices
        assert all(isinstance(x, tir.Ramp) and x.stride.value == 1 for x in indices)


def test_an_infinite_tap_of_a_transposed_convolution_reaches_only_its_own_results(case, target):
    x, w = np.ones((1, 1, 40), "float32"), np.ones((1, 2, 5), "float32")
    w[0, 1, 4] = np.inf
    layer = case(lambda x, w: op.nn.conv1d_transpose(x, w, 2), x.shape, w.shape)
    assert "planar_conv_transpose" in chosen(layer.mod, target)
    got = layer.model(x, w)[0]
    assert np.argwhere(~np.isfinite(got)).tolist() == [[1, k] for k in range(4, 83, 2)]
    assert not np.isnan(got).any()


@pytest.mark.parametrize("groups", [2, 6])
def test_a_transposed_convolution_in_groups_with_no_stride_is_a_convolution(case, target, groups):
    layer = case(
        lambda x, w: op.nn.conv2d_transpose(x, w, 1, 1, groups=groups),
        ("n", 6, 9, "w"),
        weights=[(6, 5, 3, 4)],
    )
    assert "transpose" not in chosen(layer.mod, target)
    layer.matches(
        lambda x, w: functional.conv_transpose2d(x, w, None, 1, 1, 0, groups), {"n": 2, "w": 21}
    )


def test_a_bias_on_three_axes_that_are_differences_keeps_its_rule(case):
    """The fixture fails the test if a rule is refused."""
    layer = case(
        lambda x, w, b: op.nn.conv3d_transpose(x, w, 2, 1) + b,
        ("n", 2, "d", "h", "w"),
        weights=[(2, 3, 3, 3, 3), (3, 1, 1, 1)],
    )
    layer.matches(
        lambda x, w, b: functional.conv_transpose3d(x, w, None, 2, 1) + b,
        {"n": 2, "d": 3, "h": 4, "w": 19},
    )
