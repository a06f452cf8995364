import numpy as np
import pytest
import torch
from torch.nn import functional

from treadle.algorithms import ChannelsLast, ChooseAlgorithms
from treadle.passes import RecognizeComposites
from treadle.relax import op
from treadle.target import Cpu, Target


def operators(mod, target):
    cpu = Cpu.of(Target(target))
    chosen = ChooseAlgorithms(cpu)(ChannelsLast(cpu)(mod))
    calls = (binding.value for binding in chosen["main"].body.bindings)
    return [call.op.name.rpartition(".")[2] for call in calls if hasattr(call, "op")]


@pytest.mark.parametrize(
    ("image", "kernel", "stride", "padding", "dilation", "groups"),
    [
        ((1, 3, 29, 31), (20, 3, 7, 7), 2, 3, 1, 1),
        ((2, 17, 9, 9), (33, 17, 1, 1), 1, 0, 1, 1),
        ((1, 16, 9, 8), (64, 16, 1, 1), 2, 0, 1, 1),
        ((3, 5, 11, 6), (7, 5, 3, 2), 1, 2, 2, 1),
        ((1, 3, 32, 32), (24, 3, 16, 16), 16, 0, 1, 1),
        ((1, 8, 3, 3), (1, 8, 3, 3), 1, 0, 1, 1),
        ((2, 16, 9, 14), (2, 16, 5, 5), 1, 2, 1, 1),
        ((1, 9, 8, 15), (1, 9, 2, 3), (2, 1), (0, 3), 2, 1),
        ((1, 48, 10, 13), (48, 1, 3, 3), 1, 1, 1, 48),
        ((2, 21, 12, 9), (21, 1, 5, 5), 2, 2, 1, 21),
        ((1, 6, 7, 7), (12, 1, 3, 3), 1, 1, 1, 6),
        ((1, 12, 8, 8), (40, 3, 3, 3), 1, 1, 1, 4),
    ],
)
def test_windows(case, image, kernel, stride, padding, dilation, groups):
    layer = case(
        lambda x, w, b: op.nn.relu(op.nn.conv2d(x, w, stride, padding, dilation, groups) + b),
        image,
        weights=[kernel, (kernel[0], 1, 1)],
    )
    layer.matches(
        lambda x, w, b: (
            functional.conv2d(x, w, None, stride, padding, dilation, groups) + b
        ).relu()
    )


@pytest.mark.parametrize(("height", "width", "padding"), [(14, 14, 1), (23, 17, 1), (20, 27, 0)])
def test_winograd_stays_within_the_contract(case, target, height, width, padding):
    layer = case(
        lambda x, w: op.nn.relu(op.nn.conv2d(x, w, padding=padding)),
        (1, 72, height, width),
        weights=[(72, 72, 3, 3)],
    )
    assert "winograd_product" in operators(layer.mod, target)
    layer.matches(lambda x, w: functional.conv2d(x, w, padding=padding).relu())


@pytest.mark.parametrize("kernel", [(64, 64, 3, 3), (10, 64, 2, 2), (64, 1, 3, 3)])
def test_symbolic_images(case, kernel):
    groups = 64 // kernel[1]
    layer = case(
        lambda x, w: op.nn.conv2d(x, w, padding=1, groups=groups),
        ("n", 64, "h", "w"),
        weights=[kernel],
    )
    sizes = [(1, 1, 1), (2, 5, 9), (1, 16, 16), (0, 4, 4)]
    layer.matches(
        lambda x, w: functional.conv2d(x, w, padding=1, groups=groups),
        *(dict(zip("nhw", s, strict=True)) for s in sizes),
    )


def test_a_single_output_channel(case):
    layer = case(lambda x, w: op.nn.conv1d(x, w, 1, 3), ("n", 16, "t"), weights=[(1, 16, 7)])
    layer.matches(
        lambda x, w: functional.conv1d(x, w, None, 1, 3), *({"n": 2, "t": t} for t in (1, 40))
    )


@pytest.mark.parametrize("image", [(2, 18, 17, 19), ("n", 18, "h", "w")])
def test_an_input_whose_channels_are_only_mixed_is_not_transposed(case, target, image):
    layer = case(lambda x, w, b: op.nn.conv2d(x, w) + b, image, weights=[(5, 18, 1, 1), (5, 1, 1)])
    assert "permute_dims" not in operators(layer.mod, target)
    sizes = {"n": 2, "h": 17, "w": 19}, {"n": 1, "h": 1, "w": 3}
    layer.matches(lambda x, w, b: functional.conv2d(x, w) + b, *sizes)


def test_a_kernel_that_is_an_input(case):
    case(op.nn.conv2d, ("n", 5, 9, 9), (19, 5, 3, 3)).matches(functional.conv2d, {"n": 2})


@pytest.mark.parametrize(
    ("rank", "image", "kernel"),
    [(1, (2, 9, 50), (20, 9, 3)), (3, (1, 4, 5, 6, 7), (18, 4, 3, 2, 3))],
)
def test_other_ranks(case, rank, image, kernel):
    name = f"conv{rank}d"
    case(getattr(op.nn, name), image, weights=[kernel]).matches(getattr(functional, name))


def test_a_residual_network_changes_layout_only_at_its_ends(case, target):
    def network(conv, relu, pool, mean):
        def run(x, first, second):
            y = pool(relu(conv(x, first)), (2, 2), (2, 2))
            return mean(relu(conv(y, second) + y), (2, 3))

        return run

    ours = network(op.nn.conv2d, op.nn.relu, op.nn.max_pool2d, op.mean)
    net = case(ours, (2, 3, 14, 15), weights=[(24, 3, 3, 3), (24, 24, 1, 1)])
    assert operators(net.mod, target).count("permute_dims") == 1
    net.matches(
        network(functional.conv2d, functional.relu, functional.max_pool2d, lambda x, a: x.mean(a))
    )


def test_a_row_of_patches_is_already_an_image_with_its_channels_last(case, target):
    def network(permute, reshape, conv, relu):
        def run(x, w):
            image = conv(reshape(permute(x, [0, 2, 1]), [2, 5, 3, 4]), w)
            return permute(relu(reshape(image, [2, 7, 6])), [0, 2, 1])

        return run

    ours = network(op.permute_dims, op.reshape, op.nn.conv2d, op.nn.relu)
    net = case(ours, (2, 12, 5), weights=[(7, 5, 2, 2)])
    assert "permute_dims" not in operators(net.mod, target)
    net.matches(network(torch.permute, torch.reshape, functional.conv2d, functional.relu))


def test_a_permutation_that_is_its_own_inverse_stops_sinking(case):
    def body(x, y):
        return op.permute_dims(x, [0, 2, 1]) * y + (y - op.permute_dims(x, [0, 2, 1]))

    case(body, (2, 3, 5), (2, 5, 3)).matches(lambda x, y: x.mT * y + (y - x.mT))


@pytest.mark.parametrize(("size", "stride", "padding"), [(2, 2, 0), (3, 2, 1), (5, 1, 2)])
@pytest.mark.parametrize("name", ["max_pool2d", "avg_pool2d"])
def test_pooling_between_convolutions(case, name, size, stride, padding):
    options = {"count_include_pad": True} if name == "avg_pool2d" else {}

    def network(library):
        pool = getattr(library, name)
        return lambda x, w: pool(library.conv2d(x, w), size, stride, padding, **options)

    case(network(op.nn), (2, 3, 13, 18), weights=[(37, 3, 1, 1)]).matches(network(functional))


@pytest.mark.parametrize(
    ("taps", "stride", "padding"), [(2, 2, 0), (4, 2, 1), (3, 1, 1), (1, 3, 0)]
)
def test_transposed_convolution(case, target, taps, stride, padding):
    layer = case(
        lambda x, w: op.nn.relu(op.nn.conv2d_transpose(x, w, stride, padding, data_layout="NHWC")),
        ("n", 5, 7, 10),
        weights=[(10, 21, taps, taps)],
    )
    names = operators(layer.mod, target)
    assert "packed_conv" in names
    assert ("col2im" in names) == (stride > 1)
    layer.matches(
        lambda x, w: (
            functional.conv_transpose2d(x.movedim(3, 1), w, None, stride, padding)
            .relu()
            .movedim(1, 3)
        ),
        {"n": 2},
    )


@pytest.mark.parametrize(
    ("widths", "value", "is_folded"),
    [([0, 1, 2, 0], 0.0, True), ([0, 1, 0, 1], 0.5, False), ([1, 1, 0, 0, 0, 2], 0.0, False)],
)
def test_padding_between_convolutions(case, widths, value, is_folded):
    """`widths` are PyTorch's, last axis first."""
    ours = np.r_[widths, [0] * (8 - len(widths))].reshape(4, 2)[::-1].ravel().tolist()
    net = case(
        lambda x, a, b: op.nn.conv2d(op.nn.pad(op.nn.conv2d(x, a), ours, "constant", value), b, 2),
        (1, 3, 9, 10),
        weights=[(18, 3, 1, 1), (5, 18 + ours[3], 3, 3)],
    )
    assert ("nn.pad" not in RecognizeComposites()(net.mod).script()) == is_folded
    conv = functional.conv2d
    net.matches(lambda x, a, b: conv(functional.pad(conv(x, a), widths, value=value), b, stride=2))


@pytest.mark.parametrize(("kernel", "stride"), [((30, 701, 3, 3), 2), ((24, 400, 5, 3), 1)])
def test_a_deep_window(case, kernel, stride):
    layer = case(
        lambda x, w: op.nn.conv2d(x, w, stride, 1), ("n", kernel[1], 9, 7), weights=[kernel]
    )
    layer.matches(lambda x, w: functional.conv2d(x, w, None, stride, 1), {"n": 1}, {"n": 5})
