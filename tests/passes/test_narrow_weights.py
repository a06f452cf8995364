import numpy as np
import pytest

from treadle.driver.pipeline import simplifying_passes
from treadle.passes import FoldConstant
from treadle.passes.narrow_weights import KeepWeightsNarrow
from treadle.relax import const, op

RANDOM = np.random.default_rng(0)


def steps(*shape, dtype="int8"):
    return const(RANDOM.integers(0, 100, shape), dtype)


def cast(*shape, dtype="float32"):
    return op.astype(steps(*shape), dtype)


def scale(*shape):
    return const(RANDOM.random(shape), "float32")


def unpacked():
    packed = steps(8, 3, dtype="uint8")
    low, high = (
        op.bitwise_and(packed, const(15, "uint8")),
        op.right_shift(packed, const(4, "uint8")),
    )
    return op.astype(op.concat([low, high], 1), "float32")


PLAIN, BLOCKS = ["dequantize", "matmul"], ["dequantize_blocks", "matmul"]
WEIGHTS = {
    "cast": (lambda: cast(8, 6), PLAIN),
    "per-tensor": (lambda: scale() * cast(8, 6), PLAIN),
    "per-column": (lambda: (cast(8, 6) - const(3.0)) * scale(6), PLAIN),
    "per-row": (lambda: (cast(8, 6) - cast(8, 1)) * op.expand_dims(scale(8), 1), PLAIN),
    "float-zero": (lambda: (cast(8, 6) - scale(1, 6)) * scale(), PLAIN),
    "integer-zero": (
        lambda: op.astype(cast(8, 6, dtype="int32") - const(-300), "float32") * scale(6),
        PLAIN,
    ),
    "transposed": (
        lambda: op.permute_dims(cast(6, 8) * scale(6, 1)),
        ["dequantize", "permute_dims", "matmul"],
    ),
    "nibbles": (lambda: (unpacked() - const(8.0)) * scale(6), PLAIN),
    "groups": (
        lambda: op.reshape((cast(2, 4, 6) - cast(2, 1, 6)) * scale(2, 1, 6), (8, 6)),
        BLOCKS,
    ),
    "batched": (lambda: cast(3, 8, 6) * scale(3, 1, 6), BLOCKS),
    "a-scale-each": (lambda: cast(8, 6) * scale(8, 6), ["matmul"]),
    "broadcast": (lambda: cast(8, 1) * scale(6), ["matmul"]),
    "regrouped": (lambda: op.reshape(cast(6, 8) * scale(6, 1), (8, 6)), ["matmul"]),
}


def narrowed(case, inputs):
    mod = case.after(KeepWeightsNarrow(), FoldConstant())
    case.assert_gives(case.run(mod, inputs), inputs, 1e-6)
    return case.steps(mod)


@pytest.mark.parametrize("name", WEIGHTS)
def test_a_weight_that_is_spelled_out_stays_narrow(graph, name):
    weight, expected = WEIGHTS[name]
    case = graph(lambda x: op.matmul(x, weight()), ("n", 8))
    assert narrowed(case, case.inputs()) == expected


def test_so_does_a_filter_but_not_a_mask(graph):
    filters, mask = cast(4, 3, 2, 2) * scale(4, 1, 1, 1), cast(4, 4) * scale()
    case = graph(lambda x: op.nn.conv2d(x, filters) + mask, (1, 3, 5, 5))
    assert narrowed(case, case.inputs()) == ["dequantize", "conv2d", "add"]


@pytest.mark.parametrize(
    "body",
    [
        lambda x: op.matmul(op.astype(x, "int32") - const(5), cast(8, 6, dtype="int32")),
        lambda x: op.matmul(x, steps(8, 6), "int32"),
    ],
)
def test_an_integer_product_is_centered(graph, body):
    case, x = graph(body, ("n", 8), dtype="int8"), RANDOM.integers(-128, 128, (3, 8), "int8")
    assert narrowed(case, [x]) == ["center", "center", "matmul"]


def test_a_part_of_a_quantized_weight_is_a_constant_again(graph):
    weight = op.dequantize(steps(3, 8, 6), scale(6), const(0, "int8"))
    case = graph(lambda x: op.matmul(x, op.take(weight, const(1), 0)), ("n", 8))
    assert case.steps(case.after(*simplifying_passes())) == PLAIN
