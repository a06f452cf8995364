"""Each graph runs as it was written and as it is rewritten, and both give the same bits."""

import numpy as np
import pytest

from treadle import relax
from treadle.passes import FoldConstant, RecognizeComposites
from treadle.relax import const, op
from treadle.relax.op.qdq import dequantize_blocks

RANDOM = np.random.default_rng(0)
IMAGE = 2, 3, "n", 6
SCALE, ZERO = const(0.037), const(101, "uint8")
SCALES, ZEROS = const([0.5, 0.01, 3.0]), const([0, 200, 7], "uint8")
ROWS = [[3, -1], [0, 3]]


def steps_of(graph, body, *shapes, dtype="uint8"):
    case = graph(body, *shapes, dtype=dtype)
    if dtype == "uint8":
        inputs = [RANDOM.integers(0, 256, x.shape, dtype) for x in case.inputs()]
    else:
        inputs = [np.array(ROWS, dtype)]
    mod = case.after(FoldConstant(), RecognizeComposites())
    np.testing.assert_array_equal(case.run(mod, inputs), case.run(case.mod, inputs), strict=True)
    return case.steps(mod), mod


def dq(x, scale=SCALE, zero=ZERO, axis=1):
    return op.dequantize(x, scale, zero, axis)


def q(x, scale=SCALE, zero=ZERO, axis=1):
    return op.quantize(x, scale, zero, axis, "uint8")


def pool(x, **options):
    return op.nn.max_pool2d(x, 2, **options)


def resized(x, method):
    return op.image.resize2d(x, (5, 9), method=method)


def moved(x):
    padded = op.nn.pad(pool(x, padding=1), [0, 0, 0, 0, 1, 0, 0, 2])
    cut = op.strided_slice(op.permute_dims(padded, [0, 1, 3, 2]), [2], [1], [4])
    return op.flatten(resized(op.concat([cut, cut], 0), "nearest_neighbor"))


MOVES = ["max_pool2d", "pad", "permute_dims", "strided_slice", "concat", "resize2d", "reshape"]
KEPT = {
    "moves": (lambda x: q(moved(dq(x)), axis=0), MOVES),
    "reciprocal": (lambda x: q(pool(dq(x)) * const(1 / 0.037), const(1.0)), ["max_pool2d"]),
    "per-channel": (
        lambda x: q(op.permute_dims(pool(dq(x, SCALES, ZEROS)), [0, 2, 3, 1]), SCALES, ZEROS, -1),
        ["max_pool2d", "permute_dims"],
    ),
    "another-scale": (
        lambda x: q(pool(dq(x)), const(0.0372)),
        ["max_pool2d", "dequantize", "quantize"],
    ),
    "another-axis": (
        lambda x: q(op.strided_slice(dq(x, SCALES, ZEROS), [3], [0], [3]), SCALES, ZEROS, 3),
        ["strided_slice", "dequantize", "quantize"],
    ),
}
LEFT = {
    "negative-scale": lambda x: q(pool(dq(x, const(-0.5))), const(-0.5)),
    "zero-scale": lambda x: q(dq(x, const(0.0)), const(0.0)),
    "overflow": lambda x: q(dq(x, const(1e37)), const(1e37)),
    "only-padding": lambda x: pool(dq(x), padding=2),
    "linear": lambda x: q(resized(dq(x), "linear")),
    "padded-with-one": lambda x: q(op.nn.pad(dq(x), [0] * 7 + [1], pad_value=1.0)),
    "cut-channels": lambda x: op.strided_slice(dq(x, SCALES, ZEROS), [1], [1], [3]),
    "unlike-parts": lambda x: op.concat([dq(x), dq(x, const(0.5))], 0),
    "joined-channels": lambda x: op.concat([dq(x, SCALES, ZEROS)] * 2, 1),
    "flattened-channels": lambda x: q(op.flatten(dq(x, SCALES, ZEROS)), axis=0),
}


@pytest.mark.parametrize("name", KEPT)
def test_moves_work_on_the_integers(graph, name):
    body, expected = KEPT[name]
    assert steps_of(graph, body, IMAGE)[0] == expected


@pytest.mark.parametrize("name", LEFT)
def test_what_the_integers_would_get_wrong_is_left(graph, name):
    case = graph(LEFT[name], IMAGE, dtype="uint8")
    assert case.steps(case.after(RecognizeComposites())) == case.steps(case.mod)


def table(low, high, width=70):
    return const(RANDOM.integers(low, high, (64, width)), "int8")


def scales(*shape):
    return const(RANDOM.random(shape), "float32")


TABLES = {
    "per-tensor": lambda w: op.dequantize(w, SCALE, const(3, "int8")),
    "per-row": lambda w: op.dequantize(w, scales(64), const(np.arange(64), "int8"), 0),
    "per-column": lambda w: op.dequantize(w, scales(w.data.shape[1]), const(0, "int8"), 1),
    "blocks": lambda w: dequantize_blocks(w, scales(64, 3), const(1, "int8"), 1),
}


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize(
    ("low", "high", "width", "stored"), [(-8, 9, 70, 70), (-8, 8, 70, 35), (100, 116, 71, 36)]
)
def test_a_take_reads_the_integers(graph, name, low, high, width, stored):
    weights = TABLES[name](table(low, high, width))
    _, mod = steps_of(graph, lambda rows: op.take(weights, rows, 0), (2, 2), dtype="int64")
    takes = [call.args[0] for call in graph.calls(mod) if call.op.name == "relax.take"]
    assert all(isinstance(source, relax.Constant) for source in takes)
    assert max(source.data.array.nbytes for source in takes) == 64 * stored
