"""What the operators of `nn`, `image`, `vision` and `ccl` refuse, when built and when run."""

import numpy as np
import pytest

import treadle
from treadle import relax, tir
from treadle.relax import TensorStructInfo as Info
from treadle.relax import op


def x(*shape, dtype="float32"):
    return relax.Var("x", Info(shape, dtype))


def at(*shape):
    return x(*shape, dtype="int32")


def infer(call):
    return relax.BlockBuilder().normalize(call).struct_info


IMAGE = x(1, 4, 5, 5)
REFUSALS = {
    "conv2d: `strides` takes one size or 2": lambda: op.nn.conv2d(IMAGE, IMAGE, (1, 1, 1)),
    "transpose: .* are 4 and 3": lambda: op.nn.conv2d_transpose(IMAGE, x(3, 4, 1, 1)),
    "transpose: `output_padding` .* stride 2 .* not 2": lambda: op.nn.conv2d_transpose(
        IMAGE, x(4, 4, 1, 1), 2, 0, 2
    ),
    "transpose: `padding` leaves an extent of -1": lambda: op.nn.conv2d_transpose(
        IMAGE, x(4, 4, 1, 1), 1, 3
    ),
    "group_norm: 4 channels .* 3 groups": lambda: op.nn.group_norm(IMAGE, x(4), x(4), 3, 1, [2]),
    "instance_norm: .* not distinct": lambda: op.nn.instance_norm(IMAGE, x(4), x(4), 1, [1]),
    "attention: 5 heads .* 2 heads": lambda: op.nn.attention(IMAGE, *[x(1, 4, 2, 5)] * 2),
    "attention: `window_size` .* 2 and None": lambda: op.nn.attention(*[IMAGE] * 3, window_size=2),
    "var_len: .* `seqstart_k` must have the extent 3, not 2": lambda: op.nn.attention_var_len(
        *[IMAGE] * 3, at(3), at(), at(2)
    ),
    "nll_loss: .* `weights` must have the extent 3, not 2": lambda: op.nn.nll_loss(
        x(2, 3), at(2), x(2)
    ),
    "pixel_shuffle: 4 channels .* 3 by 3": lambda: op.nn.pixel_shuffle(IMAGE, 3),
    "prelu: .* 3 does not broadcast to 4": lambda: op.nn.prelu(IMAGE, x(3)),
    "dropout: `rate` .* not 1.5": lambda: op.nn.dropout(IMAGE, 1.5),
    "resize2d: `method` is one of": lambda: op.image.resize2d(IMAGE, 3, method="area"),
    "grid_sample: .* `grid` must have the extent 2, not 5": lambda: op.image.grid_sample(
        IMAGE, IMAGE
    ),
    "quantize: `scale` must have 1 element or 4, not 5": lambda: op.quantize(IMAGE, x(5), at(), 1),
    "dequantize: `data` .* not float32": lambda: op.dequantize(IMAGE, x(), at()),
    "uniform: .* `sample_indices` must have the extent 2, not 3": lambda: (
        op.multinomial_from_uniform(x(2, 5), x(2, 1), at(3, 1))
    ),
    "suppression: .* `boxes` must have the extent 7, not 6": lambda: (
        op.vision.all_class_non_max_suppression(x(1, 6, 4), x(1, 2, 7), at(), x(), x())
    ),
    "worker0: the extent 5 .* 2 workers": lambda: op.ccl.scatter_from_worker0(IMAGE, 2, -1),
    "allreduce: `op_type` is one of": lambda: op.ccl.allreduce(IMAGE, "mean"),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusal(message):
    with pytest.raises(treadle.Error, match=message):
        infer(REFUSALS[message]())


def test_collectives():
    n = tir.SizeVar("n", "int64")
    assert infer(op.ccl.allgather(x(n, 3), 2)) == Info([n * 2, 3])
    assert infer(op.ccl.scatter_from_worker0(x(n, 6), 2, 1)) == Info([n, 3])
    held = relax.Var("x", Info(relax.Var("shape", relax.ShapeStructInfo(ndim=2))))
    assert infer(op.ccl.allgather(held, 2)) == Info(ndim=2)


def ones(*shape):
    return np.ones(shape, "float32")


FAILURES = {
    "0 and 2, but is 3": (op.nn.nll_loss, ones(2, 3), np.int32([0, 3])),
    "0 and 1, but is -1": (op.multinomial_from_uniform, ones(2, 3), ones(1, 1), np.int32([[-1]])),
    "from 2 to 5 does not lie within 4": (
        lambda x, starts: op.nn.attention_var_len(x, x, x, starts, relax.const(3)),
        ones(1, 4, 2, 2),
        np.int32([0, 2, 5]),
    ),
    "extent 0 cannot be resized to 2": (lambda x: op.image.resize2d(x, 2), ones(1, 1, 3, 0)),
    "5 channels do not divide": (lambda x: op.nn.pixel_shuffle(x, 2), ones(5, 2, 2)),
}


@pytest.mark.parametrize("message", FAILURES)
def test_failure_at_run_time(message):
    build, *arrays = FAILURES[message]
    params = [x(*(tir.SizeVar("n", "int64") for _ in a.shape), dtype=a.dtype) for a in arrays]
    builder = relax.BlockBuilder()
    with builder.function("main", params):
        builder.emit_func_output(build(*params))
    model = treadle.compile(builder.get(), cache=False)
    with pytest.raises(treadle.Error, match=message):
        model(*arrays)
