"""The operators of `nn`."""

from itertools import product

import numpy as np

from table import FINITE, bound, case, erf, floats, sigmoid
from treadle.relax import op

for name, reference in {
    "relu": lambda x: np.maximum(x, 0),
    "leakyrelu": lambda x: np.where(x > 0, x, x / 100),
    "gelu": lambda x: x * (1 + erf(x / 2**0.5)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x: x * sigmoid(x),
    "selu": lambda x: 1.050700987 * np.where(x > 0, x, 1.673263242 * np.expm1(x)),
    "softplus": lambda x: np.logaddexp(x, 0),
}.items():
    case(name, getattr(op.nn, name), reference, np.append(FINITE, np.float32("nan")), batched=1)
case(
    "prelu",
    op.nn.prelu,
    lambda x, a: np.where(x > 0, x, x * a[:, None]),
    (2, 3, 4),
    (3,),
    batched=1,
)


def softmax(x, axis=-1):
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def standardised(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def batch_norm(x, gamma, beta, mean, var, training):
    if not training:
        return (x - mean) / np.sqrt(var + 1e-5) * gamma + beta, mean, var
    moved = 0.9 * mean + 0.1 * x.mean((0, 1)), 0.9 * var + 0.1 * x.var((0, 1))
    return standardised(x, (0, 1)) * gamma + beta, *moved


def attention(q, k, v, bias=0, scale=None, causal_mask=None, window_size=99):
    k, v = (np.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    scores = np.einsum("bqhd,bkhd->bhqk", q, k) * (scale or q.shape[3] ** -0.5) + bias
    if causal_mask:
        last = k.shape[1] - q.shape[1] if causal_mask == "BottomRight" else 0
        seen = np.triu(np.tril(np.ones(scores.shape[2:]), last), last + 1 - window_size)
        scores = np.where(seen, scores, -np.inf)
    return np.einsum("bhqk,bkhd->bqhd", softmax(scores), v)


case("softmax", op.nn.softmax, softmax, floats(3, 21) * 50, batched=1)
case("softmax-masked", op.nn.softmax, softmax, np.float32([[-np.inf, 0, 1], [-3e38] * 3]))
case("softmax-inner", bound(op.nn.softmax, 1), bound(softmax, 1), (2, 3, 4))
case("log_softmax", op.nn.log_softmax, lambda x: np.log(softmax(x)), floats(3, 11) * 50, batched=1)
for x, axes in [(floats(2, 3, 11), (1, 2)), (np.float32([[80000, 80001, 80002, 80003]]), (1,))]:
    reference = bound(lambda x, g, b, axes: standardised(x, axes) * g + b, axes)
    case(
        f"layer_norm-{axes}",
        bound(op.nn.layer_norm, axes),
        reference,
        x,
        x.shape[1:],
        x.shape[1:],
        batched=1,
    )
case(
    "rms_norm",
    op.nn.rms_norm,
    lambda x, w: x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * w,
    (3, 11),
    (11,),
    batched=1,
)
for training in [False, True]:
    build, reference = bound(op.nn.batch_norm, -1, training=training), bound(batch_norm, training)
    case(
        f"batch_norm-{training}",
        build,
        reference,
        (2, 4, 3),
        (3,),
        (3,),
        (3,),
        floats(3) ** 2,
        batched=int(not training),
    )
HEADS = (2, 3, 4, 8), (2, 5, 2, 8), (2, 5, 2, 6)
case("attention", op.nn.attention, attention, *HEADS, (2, 1, 1, 5), batched=4)
case(
    "safe_attention",
    op.nn.scaled_attention.safe_attention,
    lambda *operands: np.nan_to_num(attention(*operands)),
    *HEADS,
    np.float32([[0, -np.inf, 1, 0, 2], [-np.inf] * 5]).reshape(2, 1, 1, 5),
    batched=4,
)
for attrs in [
    {"causal_mask": "TopLeft", "scale": 0.5},
    {"causal_mask": "BottomRight", "window_size": 2},
]:
    build, reference = bound(op.nn.attention, **attrs), bound(attention, **attrs)
    case(f"attention-{attrs['causal_mask']}", build, reference, *HEADS)
MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}
for mode, theirs in MODES.items():
    reference = bound(np.pad, [(0, 1), (5, 2)], theirs)
    case(
        f"pad-{mode}",
        bound(op.nn.pad, [0, 1, 5, 2], mode),
        reference,
        (2, 3),
        batched=int(mode == "constant"),
    )
case("pad-crop", bound(op.nn.pad, [-1, 1], pad_value=7), lambda x: np.r_[x[1:], 7], (4,))


def taps(x, size, strides=1, padding=0, dilation=1, filler=0.0, extra=0):
    """Each position in the window, with the (N, C, ...) array of the elements that it meets."""
    rank = len(size)
    strides, dilation = (np.broadcast_to(v, rank) for v in (strides, dilation))
    widths = [(0, 0), (0, 0), *np.broadcast_to(padding, 2 * rank).reshape(2, rank).T]
    x = np.pad(x, widths, constant_values=filler)
    x = np.pad(x, [(0, 0), (0, 0), *[(0, extra)] * rank], constant_values=np.nan)
    room = x.shape[2:] - (np.array(size) - 1) * dilation
    for tap in product(*map(range, size)):
        starts = tap * dilation
        yield tap, x[(..., *map(slice, starts, starts + room, strides))]


def convolution(x, w, groups=1, **window):
    def part(x, w):
        terms = taps(x, w.shape[2:], **window)
        return sum(np.einsum("nc...,oc->no...", seen, w[(..., *tap)]) for tap, seen in terms)

    return np.concatenate(list(map(part, np.split(x, groups, 1), np.split(w, groups))), 1)


def pool(x, pool_size, reduce, count_include_pad=False, ceil_mode=0, **window):
    """Here `ceil_mode` is how far the last window hangs over."""
    filler = 0.0 if count_include_pad else np.nan
    return reduce([a for _, a in taps(x, pool_size, filler=filler, extra=ceil_mode, **window)], 0)


def adaptive(x, sizes):
    for axis, count in enumerate(sizes, 2):
        n = x.shape[axis]
        spans = [range(i * n // count, -(-(i + 1) * n // count)) for i in range(count)]
        x = np.stack([x.take(span, axis).mean(axis) for span in spans], axis)
    return x


EDGED = "plain", "depthwise", "1d", "3d"
for label, x, w, attrs in [
    ("plain", (2, 3, 9, 7), (5, 3, 3, 2), {}),
    ("pointwise", (1, 16, 5, 5), (32, 16, 1, 1), {"strides": 2}),
    ("padded", (1, 8, 9, 9), (16, 8, 3, 3), {"padding": 1}),
    (
        "odd",
        (1, 3, 9, 7),
        (4, 3, 3, 3),
        {"strides": (2, 1), "padding": (0, 1, 2, 3), "dilation": 2},
    ),
    ("grouped", (1, 6, 5, 5), (9, 2, 3, 3), {"groups": 3}),
    ("depthwise", (2, 4, 5, 5), (4, 1, 3, 3), {"groups": 4, "padding": 1}),
    ("1d", (2, 3, 9), (4, 3, 3), {"padding": (2, 0)}),
    ("3d", (1, 2, 4, 4, 5), (3, 2, 2, 3, 2), {"strides": 2, "padding": 1}),
]:
    build = bound(getattr(op.nn, f"conv{len(x) - 2}d"), **attrs)
    case(f"conv-{label}", build, bound(convolution, **attrs), x, w, batched=int(label in EDGED))
case(
    "conv-layouts",
    bound(op.nn.conv2d, padding=1, data_layout="NHWC", kernel_layout="HWIO", out_layout="NCHW2c"),
    lambda x, w: np.moveaxis(
        convolution(x.transpose(0, 3, 1, 2), w.transpose(3, 2, 0, 1), padding=1).reshape(
            1, 2, 2, 5, 6
        ),
        2,
        4,
    ),
    (1, 5, 6, 3),
    (3, 3, 3, 4),
)
for kind, reduce in [("max", np.nanmax), ("avg", np.nanmean)]:
    for label, x, size, attrs in [
        ("padded", (2, 3, 7, 8), (3, 2), {"strides": 2, "padding": 1, "dilation": (1, 2)}),
        ("ceil", (1, 2, 6, 6), (3, 3), {"strides": 2, "ceil_mode": 1}),
        ("1d", (1, 2, 7), (3,), {"padding": 1}),
        ("3d", (1, 2, 4, 4, 4), (2, 2, 2), {"strides": 2}),
    ]:
        build = bound(getattr(op.nn, f"{kind}_pool{len(size)}d"), size, **attrs)
        case(f"{kind}_pool-{label}", build, bound(pool, size, reduce, **attrs), x, batched=1)
EDGE = {"pool_size": (3, 3), "strides": 2, "padding": 1, "ceil_mode": 1, "count_include_pad": True}
case(
    "avg_pool-counted",
    bound(op.nn.avg_pool2d, **EDGE),
    bound(pool, reduce=np.nanmean, **EDGE),
    (1, 1, 6, 6),
)
case(
    "avg_pool-no-empty-window",
    bound(op.nn.avg_pool2d, 2, 2, 1, ceil_mode=True),
    bound(pool, (2, 2), np.nanmean, strides=2, padding=1),
    (1, 1, 17, 17),
)
case(
    "max_pool-layouts",
    bound(op.nn.max_pool2d, 2, layout="NHWC", out_layout="NCHW"),
    lambda x: pool(x.transpose(0, 3, 1, 2), (2, 2), np.max),
    (1, 4, 5, 3),
)
for sizes in [(4,), (1, 1), (3, 4), (2, 1, 5)]:
    build = bound(getattr(op.nn, f"adaptive_avg_pool{len(sizes)}d"), sizes)
    case(
        f"adaptive-{sizes}",
        build,
        bound(adaptive, sizes),
        (2, 3, *(6, 7, 3)[: len(sizes)]),
        batched=1,
    )

for dtype in ["float16", "float64"]:
    long = (floats(2, 50) + 40).astype(dtype)
    case(f"softmax-{dtype}", op.nn.softmax, softmax, long)
    case(f"gelu-{dtype}", op.nn.gelu, lambda x: x * (1 + erf(x / 2**0.5)) / 2, FINITE.astype(dtype))
