"""Losses, the remaining normalisations and quantisation, against PyTorch."""

from itertools import product

import numpy as np
import torch
from torch.nn import functional

from table import bound, case, floats, in_torch, ints, sweep
from treadle.relax import op
from treadle.relax.op import qdq


def nll(x, targets, weights=None, reduction="mean"):
    given = [None if a is None else torch.tensor(a) for a in (x, targets.astype("int64"), weights)]
    return functional.nll_loss(*given, reduction=reduction, ignore_index=-1).numpy()


for reduction, weighted in product(["mean", "sum", "none"], [False, True]):
    case(
        f"nll_loss-{reduction}-{weighted}",
        bound(op.nn.nll_loss, reduction=reduction, ignore_index=-1),
        bound(nll, reduction=reduction),
        (3, 5, 4),
        ints(-1, 5, 3, 4),
        *[floats(5) ** 2] * weighted,
    )
case("nll_loss-sample", op.nn.nll_loss, nll, (5,), np.array(3, "uint8"))
sweep("nll_loss", op.nn.nll_loss, nll, lambda n: [(n, 3), ints(0, 3, n)])
case(
    "nll_loss-impossible-class",
    bound(op.nn.nll_loss, ignore_index=-1),
    nll,
    np.float32([[-np.inf, -2], [-np.inf, np.nan]]),
    np.int64([1, -1]),
)
for shape in [(7,), (3, 7)]:
    reference = bound(lambda x, y: -(x * y).sum() / np.prod(x.shape[:-1]))
    case(
        f"cross_entropy-{shape}",
        op.nn.cross_entropy_with_logits,
        reference,
        shape,
        shape,
        batched=2,
    )
case("dropout", op.nn.dropout, lambda x: (x, np.ones_like(x)), (2, 3), batched=1)


def group_norm(x, gamma, beta, groups):
    return in_torch(lambda x, *affine: functional.group_norm(x, groups, *affine))(x, gamma, beta)


sweep(
    "group_norm",
    bound(op.nn.group_norm, 3, 1, [2, 3]),
    bound(group_norm, 3),
    lambda n: [(n, 6, 4, 9), (6,), (6,)],
)
case(
    "group_norm-channels-last",
    bound(op.nn.group_norm, 2, -1, [1]),
    lambda x, gamma, beta: group_norm(x.mT, gamma, beta, 2).mT,
    (2, 5, 8),
    (8,),
    (8,),
)
case(
    "group_norm-far-from-zero",
    bound(op.nn.group_norm, 1, 1, [2], center=False, scale=False),
    lambda x, *_: group_norm(x, np.ones(2), np.zeros(2), 1),
    np.float32([[[80000, 80001], [80002, 80003]]]),
    (2,),
    (2,),
)
case(
    "instance_norm",
    bound(op.nn.instance_norm, 1, [2, 3]),
    bound(group_norm, 3),
    (2, 3, 4, 5),
    (3,),
    (3,),
    batched=1,
)
case(
    "pixel_shuffle",
    bound(op.nn.pixel_shuffle, 2),
    in_torch(functional.pixel_shuffle, 2),
    (2, 8, 3, 5),
    batched=1,
)
sweep("batch_flatten", op.nn.batch_flatten, lambda x: x.reshape(len(x), 6), lambda n: [(n, 2, 3)])

STEPS = np.float32([0.5, 1.5, 2.5, -0.5, -1.5, 126.7, 300, -300, 1e30, np.inf, -np.inf, 0])
for dtype in ["int8", "uint8", "int16", "int32"]:
    limits = np.iinfo(dtype).min, np.iinfo(dtype).max
    case(
        f"quantize-{dtype}",
        bound(op.quantize, out_dtype=dtype),
        bound(lambda x, scale, zero, limits: np.clip(np.rint(x / scale) + zero, *limits), limits),
        STEPS / 4,
        np.array(0.25, "float32"),
        np.array(3, dtype),
    )
    case(
        f"dequantize-{dtype}",
        bound(op.dequantize, 0),
        lambda x, scale, zero: (x.astype("int64") - zero) * scale[:, None],
        np.array([limits, [0, 1], limits], dtype),
        (3,),
        np.array([limits[1]], dtype),
    )
case(
    "center",
    qdq.center,
    lambda x, zero: x.astype("int32") - zero,
    ints(0, 255, 2, 3, dtype="uint8"),
    np.uint8([0, 128, 255]),
    batched=1,
)
case(
    "quantization-range",
    bound(qdq.quantization_range, [1, -1]),
    lambda x: np.stack([(sign * x).max((1, 2), initial=0) for sign in (-1, 1)], -1),
    floats(3, 2, 19) + np.float32([0, 9, -9])[:, None, None],
    batched=1,
)
case(
    "dequantize-blocks",
    bound(qdq.dequantize_blocks, -1, block_size=2),
    lambda x, scale, zero: (x - zero.repeat(2, -1)[:, :5]) * scale.repeat(2, -1)[:, :5],
    ints(-9, 9, 2, 5, dtype="int8"),
    (2, 3),
    ints(-3, 3, 2, 3, dtype="int8"),
    batched=3,
)
case(
    "quantize-per-channel",
    bound(op.quantize, -2),
    lambda x, scale, zero: np.clip(np.rint(x / scale[:, None]) + zero[:, None], -128, 127),
    floats(2, 3, 9) * 40,
    np.float32([1, 0.5, 4]),
    np.int8([0, -100, 7]),
    batched=1,
)
case(
    "dequantize",
    op.dequantize,
    lambda x, scale, zero: (x - zero) * scale,
    ints(-9, 9, 2, 3, dtype="int8"),
    (),
    np.array(2, "int8"),
    batched=1,
)
