"""Every operator that has a lowering, against NumPy in float64."""

import math
from dataclasses import dataclass
from itertools import product

import numpy as np
import pytest

import treadle
from treadle import relax, te, tir
from treadle.ir.expr import Op
from treadle.ir.transform import PassContext
from treadle.relax import op
from treadle.relax.op.definition import Operator, operator_of

ROWS_PER_MODULE = 20
RANDOM = np.random.default_rng(7)
SPECIAL = np.array([0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 1.5, 89.0, -89.0, np.inf, -np.inf, np.nan])


@dataclass
class Case:
    name: str
    build: object
    reference: object
    operands: tuple


CASES = []


def case(name, build, reference, *operands):
    """An operand is an array, or a shape for random float32."""
    arrays = [x if isinstance(x, np.ndarray) else floats(*x) for x in operands]
    CASES.append(Case(name, build, reference, tuple(arrays)))


def floats(*shape):
    return RANDOM.standard_normal(shape).astype("float32")


def ints(low, high, *shape, dtype="int32"):
    return RANDOM.integers(low, high, shape).astype(dtype)


def bools(*shape):
    return ints(0, 2, *shape, dtype="bool")


def bound(function, *args, **attrs):
    return lambda *operands: function(*operands, *args, **attrs)


erf = np.vectorize(math.erf, otypes=["float64"])
WIDE = np.concatenate([SPECIAL, floats(9)]).astype("float32")


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


# Elementwise

UNARY = {"rsqrt": lambda x: 1 / np.sqrt(x), "erf": erf, "sigmoid": sigmoid}
for name in ["abs", "negative", "sign", "square", "floor", "ceil", "trunc", "round"]:
    case(f"{name}-int", getattr(op, name), getattr(np, name), ints(-9, 9, 2, 5))
    UNARY[name] = getattr(np, name)
for name in "exp log sqrt sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh".split():  # noqa: SIM905
    UNARY[name] = getattr(np, name)
for name in ["isnan", "isinf", "isfinite"]:
    UNARY[name] = getattr(np, name)
for name, reference in UNARY.items():
    case(name, getattr(op, name), reference, WIDE)
case("bitwise_not", op.bitwise_not, np.invert, ints(-9, 9, 7))
case("logical_not", op.logical_not, np.logical_not, bools(7))
case("astype-bool", bound(op.astype, "bool"), lambda x: x != 0, WIDE)
case("astype-int", bound(op.astype, "int16"), np.trunc, floats(3, 5) * 9)
case("astype-half", bound(op.astype, "float16"), np.float16, WIDE)
case("clip", bound(op.clip, -0.5, 1), bound(np.clip, -0.5, 1), WIDE)
case("clip-int", bound(op.clip, 0, 255), bound(np.clip, 0, 127), ints(-99, 99, 9, dtype="int8"))

ARITHMETIC = {"mod": np.fmod, "floor_mod": np.mod}
for name in "add subtract multiply floor_divide maximum minimum".split():  # noqa: SIM905
    ARITHMETIC[name] = getattr(np, name)
for name in ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"]:
    ARITHMETIC[name] = getattr(np, name)
for name, reference in ARITHMETIC.items():
    values = SPECIAL[2:9] if name == "floor_divide" else SPECIAL
    case(name, getattr(op, name), reference, np.float32(values[:, None]), np.float32(values))
    case(f"{name}-int", getattr(op, name), reference, ints(-9, 9, 9, 1), np.int32([3, -3, 1, -5]))
case("divide", op.divide, np.divide, WIDE[:, None], WIDE)
case("divide-int", op.divide, lambda a, b: np.trunc(a / b), ints(-9, 9, 9, 1), np.int32([3, -2]))
case("power", op.power, np.power, np.float32(SPECIAL[:, None]), np.float32([0, 2, -1, 0.5, 3]))
case("power-int", op.power, np.power, np.int64([[3], [-1], [0]]), np.int64([0, 1, 2, 39]))
case("log_add_exp", op.log_add_exp, np.logaddexp, WIDE[:, None], WIDE)
for name in ["logical_and", "logical_or", "logical_xor"]:
    case(name, getattr(op, name), getattr(np, name), bools(5, 1), bools(4))
for name in ["bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift"]:
    case(name, getattr(op, name), getattr(np, name), ints(-99, 99, 3, 4), ints(0, 9, 4))
case("add-scalars", op.add, np.add, (), ())
case("add-empty", op.add, np.add, (0, 1), (3,))
case("add-primitive", bound(op.add, 1.5), lambda x: x + 1.5, (2, 3))
case("where", op.where, np.where, bools(3, 1), (2, 1, 4), ())

# Reductions

for name in ["sum", "prod", "max", "min", "mean", "variance", "std"]:
    reference = np.var if name == "variance" else getattr(np, name)
    for attrs in [{}, {"axis": (0, -1), "keepdims": True}, {"axis": 1}]:
        build = bound(getattr(op, name), **attrs)
        case(f"{name}-{len(attrs)}", build, bound(reference, **attrs), (2, 3, 5))
case("sum-empty", bound(op.sum, 1), bound(np.sum, 1), (2, 0))
case("sum-no-axis", bound(op.sum, []), np.copy, (2, 3))
case("max-special", bound(op.max, 1), bound(np.max, 1), np.float32([[-np.inf] * 2, [np.nan, 1]]))
TIES = np.float32([[1, 3, 3, 1], [0, np.nan, 9, np.nan], [-np.inf] * 4, [np.inf] * 4])
for name in ["argmax", "argmin"]:
    case(name, bound(getattr(op, name), 1), bound(getattr(np, name), 1), TIES)
    case(f"{name}-flat", getattr(op, name), getattr(np, name), ints(0, 9, 3, 4))

# Rearrangement


def extents(x):
    return x.struct_info.extents


case("reshape", lambda x: op.reshape(x, [-1, extents(x)[0]]), bound(np.reshape, [-1, 2]), (2, 3, 4))
case("reshape-uneven", bound(op.reshape, [4, -1]), bound(np.reshape, [4, -1]), (2, 3, 6))
case("reshape-scalar", bound(op.reshape, []), bound(np.reshape, []), (1, 1))
case("reshape-empty", bound(op.reshape, [3, -1]), bound(np.reshape, [3, 0]), (0, 2))
case("flatten", op.flatten, np.ravel, (2, 3, 4))
case("expand_dims", bound(op.expand_dims, [-1, 0]), bound(np.expand_dims, (-1, 0)), (2, 3))
case("squeeze", bound(op.squeeze, [2, 0]), bound(np.squeeze, (2, 0)), (1, 3, 1, 1))
case("permute_dims", bound(op.permute_dims, [1, 2, 0]), bound(np.transpose, [1, 2, 0]), (2, 3, 4))
case("permute_dims-reverse", op.permute_dims, np.transpose, (9, 17))
case("broadcast_to", bound(op.broadcast_to, [2, 3, 4]), bound(np.broadcast_to, [2, 3, 4]), (3, 1))
case("flip", bound(op.flip, -2), bound(np.flip, -2), (3, 4))
case("concat", lambda *x: op.concat(x, -1), lambda *x: np.hstack(x), (2, 3), (2, 0), (2, 1), (2, 9))
case("split", bound(op.split, 3, 1), bound(np.split, [3, 6], 1), (2, 7))
case("split-at", bound(op.split, [1, 4, 9]), bound(np.split, [1, 4, 9]), (5, 2))
for begin, end, step in [(1, 2**63 - 1, 2), (-2, -99, -1), (99, -(2**63), -3), (4, 2, 1)]:
    build = bound(op.strided_slice, [-1], [begin], [end], [step])
    case(f"slice-{begin}", build, lambda x, s=slice(begin, end, step): x[:, s], (2, 7))
case("take", bound(op.take, 1), bound(np.take, 1), (2, 5, 3), ints(-5, 5, 2, 4, dtype="int64"))
case("take-primitive", bound(op.take, -1, 0), lambda x: x[-1], (2, 5))
for mode in ["wrap", "clip"]:
    build, reference = bound(op.take, mode=mode), bound(np.take, mode=mode)
    case(f"take-{mode}", build, reference, (5,), ints(-12, 12, 9))
case(
    "take-nan", bound(op.take, mode="nan"), lambda x, _: np.r_[x[1], np.nan], (2,), np.int8([1, 2])
)

# Creation


def sized(make):
    return lambda x, *rest: make(extents(x), *rest)


case("full", sized(op.full), np.full_like, (2, 3), ())
case("full_like", op.full_like, np.full_like, (2, 3), ())
case("zeros", sized(bound(op.zeros, "int8")), np.zeros_like, (2, 3))
case("ones", sized(bound(op.ones, "bool")), np.ones_like, (2, 3))
case("zeros_like", op.zeros_like, np.zeros_like, (2, 0))
case("ones_like", op.ones_like, np.ones_like, ())
case("arange", sized(lambda n: op.arange(n[0], -1, -2)), lambda _: np.arange(7, -1, -2), (7,))
case("arange-float", lambda _: op.arange(1, 3, 0.3), lambda _: np.arange(1, 3, 0.3), ())
case("tril", bound(op.tril, -1), bound(np.tril, -1), (2, 3, 4))
case("triu", op.triu, np.triu, (4, 3))
case(
    "shape_to_tensor",
    sized(lambda n: op.shape_to_tensor(relax.ShapeExpr(n))),
    lambda x: np.array(x.shape),
    (2, 3, 5),
)

# Products

for a, b in [
    ((7, 19), (19, 33)),
    ((5,), (5,)),
    ((5,), (2, 5, 3)),
    ((2, 3, 5), (5,)),
    ((2, 1, 3, 5), (4, 5, 1)),
    ((2, 0), (0, 3)),
    ((0, 2), (2, 3)),
]:
    case(f"matmul-{a}-{b}", op.matmul, np.matmul, a, b)
BYTES = ints(-128, 127, 3, 9, dtype="int8"), ints(-128, 127, 9, 4, dtype="int8")
case("matmul-wider", bound(op.matmul, "int32"), lambda a, b: np.int64(a) @ b, *BYTES)
case("linear", op.linear, lambda x, w, b: x @ w.T + b, (2, 3, 9), (17, 9), (17,))

# Layers

FINITE = WIDE[np.isfinite(WIDE)]
for name, reference in {
    "relu": lambda x: np.maximum(x, 0),
    "leakyrelu": lambda x: np.where(x > 0, x, x / 100),
    "gelu": lambda x: x * (1 + erf(x / 2**0.5)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x: x * sigmoid(x),
    "selu": lambda x: 1.050700987 * np.where(x > 0, x, 1.673263242 * np.expm1(x)),
    "softplus": lambda x: np.logaddexp(x, 0),
}.items():
    case(name, getattr(op.nn, name), reference, np.append(FINITE, np.float32("nan")))
case("prelu", op.nn.prelu, lambda x, a: np.where(x > 0, x, x * a[:, None]), (2, 3, 4), (3,))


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


case("softmax", op.nn.softmax, softmax, floats(3, 21) * 50)
case("softmax-masked", op.nn.softmax, softmax, np.float32([[-np.inf, 0, 1], [-3e38] * 3]))
case("softmax-inner", bound(op.nn.softmax, 1), bound(softmax, 1), (2, 3, 4))
case("log_softmax", op.nn.log_softmax, lambda x: np.log(softmax(x)), floats(3, 11) * 50)
for x, axes in [(floats(2, 3, 11), (1, 2)), (np.float32([[80000, 80001, 80002, 80003]]), (1,))]:
    reference = bound(lambda x, g, b, axes: standardised(x, axes) * g + b, axes)
    case(
        f"layer_norm-{axes}", bound(op.nn.layer_norm, axes), reference, x, x.shape[1:], x.shape[1:]
    )
case(
    "rms_norm",
    op.nn.rms_norm,
    lambda x, w: x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * w,
    (3, 11),
    (11,),
)
for training in [False, True]:
    build, reference = bound(op.nn.batch_norm, -1, training=training), bound(batch_norm, training)
    case(f"batch_norm-{training}", build, reference, (2, 4, 3), (3,), (3,), (3,), floats(3) ** 2)
HEADS = (2, 3, 4, 8), (2, 5, 2, 8), (2, 5, 2, 6)
case("attention", op.nn.attention, attention, *HEADS, (2, 1, 1, 5))
for attrs in [
    {"causal_mask": "TopLeft", "scale": 0.5},
    {"causal_mask": "BottomRight", "window_size": 2},
]:
    build, reference = bound(op.nn.attention, **attrs), bound(attention, **attrs)
    case(f"attention-{attrs['causal_mask']}", build, reference, *HEADS)
MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}
for mode, theirs in MODES.items():
    reference = bound(np.pad, [(0, 1), (5, 2)], theirs)
    case(f"pad-{mode}", bound(op.nn.pad, [0, 1, 5, 2], mode), reference, (2, 3))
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
    case(f"conv-{label}", build, bound(convolution, **attrs), x, w)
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
        case(f"{kind}_pool-{label}", build, bound(pool, size, reduce, **attrs), x)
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
    case(f"adaptive-{sizes}", build, bound(adaptive, sizes), (2, 3, *(6, 7, 3)[: len(sizes)]))


# Other widths: a short float is summed as float32, and a long one keeps its digits.

for dtype in ["float16", "float64"]:
    long = (floats(2, 3000) + 40).astype(dtype)
    case(f"mean-{dtype}", bound(op.mean, 1), bound(np.mean, 1), long)
    case(f"softmax-{dtype}", op.nn.softmax, softmax, long[:, :50])
    case(f"gelu-{dtype}", op.nn.gelu, lambda x: x * (1 + erf(x / 2**0.5)) / 2, FINITE.astype(dtype))


def expected_of(row):
    widened = [x.astype("float64") if x.dtype.kind == "f" else x for x in row.operands]
    with np.errstate(all="ignore"):
        result = row.reference(*widened)
    return list(map(np.asarray, result if isinstance(result, list | tuple) else [result]))


def build_function(builder, name, rows, mode):
    """A function with the results of all rows. A symbolic extent stands for one value, never 1."""
    sizes, params, fed = {}, [], []

    def operand(array):
        if mode == "constant":
            return relax.const(array)
        shape = array.shape
        if mode == "symbolic":
            shape = [
                n if n == 1 else sizes.setdefault(n, tir.SizeVar(f"n{n}", "int64")) for n in shape
            ]
        params.append(relax.Var(f"x{len(params)}", relax.TensorStructInfo(shape, array.dtype)))
        fed.append(array)
        return params[-1]

    operands = [list(map(operand, row.operands)) for row in rows]
    with builder.function(name, params):
        with builder.dataflow():
            results = []
            for row, given in zip(rows, operands, strict=True):
                value = builder.emit(row.build(*given))
                fields = getattr(value.struct_info, "fields", None)
                results += [value[n] for n in range(len(fields))] if fields else [value]
            output = builder.emit_output(relax.Tuple(results))
        builder.emit_func_output(output)
    return fed


def calls_of(row, mode):
    builder = relax.BlockBuilder()
    build_function(builder, "main", [row], mode)
    values = [binding.value for binding in builder.get()["main"].body.bindings]
    return [value for value in values if operator_of(value) is not None]


def test_every_lowering_has_a_row():
    classes = {Op.get(name).get_attr("definition") for name in Op.list_op_names()} - {None}
    ours = {cls for cls in classes if cls.__module__.startswith(op.__name__)}
    tested = {type(operator_of(call)) for row in CASES for call in calls_of(row, "static")}
    assert {cls for cls in ours if cls.lower is not Operator.lower} - tested == set()


def as_operand(info):
    if isinstance(info, relax.TensorStructInfo):
        return te.placeholder(info.extents, info.dtype)
    if isinstance(info, relax.TupleStructInfo):
        return list(map(as_operand, info.fields))
    return info.values if isinstance(info, relax.ShapeStructInfo) else info.value


@pytest.mark.parametrize("mode", ["static", "symbolic"])
@pytest.mark.parametrize("row", CASES, ids=lambda row: row.name)
def test_the_rule_and_the_lowering_agree(row, mode):
    for call in calls_of(row, mode):
        result = operator_of(call).lower(*(as_operand(arg.struct_info) for arg in call.args))
        tensors = result if isinstance(result, list) else [result]
        infos = [relax.TensorStructInfo(x.shape, x.dtype) for x in tensors]
        assert infos == list(getattr(call.struct_info, "fields", [call.struct_info]))
    if mode == "static":
        assert [tuple(x.shape) for x in tensors] == [x.shape for x in expected_of(row)]


def run(rows, mode):
    builder = relax.BlockBuilder()
    fed = build_function(builder, "main", rows, mode)
    # Scheduling kernels whose every extent is symbolic would double the time of this file.
    with PassContext(config={"treadle.default_schedules": mode != "symbolic"}):
        results = treadle.compile(builder.get(), cache=False)(*fed)
    return results if isinstance(results, tuple) else (results,)


@pytest.mark.parametrize("mode", ["static", "symbolic", "constant"])
@pytest.mark.parametrize("first", range(0, len(CASES), ROWS_PER_MODULE))
def test_values(first, mode):
    rows = CASES[first : first + ROWS_PER_MODULE]
    expected = [(row.name, value) for row in rows for value in expected_of(row)]
    for actual, (name, value) in zip(run(rows, mode), expected, strict=True):
        assert actual.shape == value.shape, name
        if actual.dtype.kind != "f":
            np.testing.assert_array_equal(actual, value, err_msg=name)
            continue
        with np.errstate(over="ignore"):
            rounded = value.astype(actual.dtype)
        slack = {"float16": 1e-3, "float32": 1e-5, "float64": 1e-13}[actual.dtype.name]
        np.testing.assert_allclose(actual, rounded, rtol=2 * slack, atol=slack, err_msg=name)
