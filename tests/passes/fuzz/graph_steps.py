"""The steps of random graphs. Each takes the pool, a tensor and its shape, and may give None.

Every step is continuous in the floats that were rounded before it, and keeps values near one, so
that two right programs agree closely. Only a parameter is compared, rounded or sorted by index.
"""

import math

import numpy as np
from graph_pool import dtype_of, is_static, shape_of

from treadle.relax import ShapeExpr, const, op

STEPS = []


def step(weight, rank=0, floats=True):
    """Register a step that needs at least this rank, and perhaps a tensor of floats."""

    def register(function):
        STEPS.append((function, weight, rank, floats))
        return function

    return register


def number(value, like):
    return const(value, dtype_of(like))


def swapped(x):
    rank = len(shape_of(x))
    return op.permute_dims(x, [*range(rank - 2), rank - 1, rank - 2])


@step(8)
def unary(pool, x, shape):
    nn, one = op.nn, number(1, x)
    return pool.pick(
        *(op.tanh, op.sigmoid, op.negative, op.erf, op.abs, op.sin, op.cos, nn.relu, nn.relu),
        *(nn.gelu, nn.gelu_tanh, nn.silu, nn.leakyrelu, nn.softplus, nn.relu6, nn.selu),
        lambda x: op.clip(x, -0.5, 0.75),
        lambda x: op.exp(op.tanh(x)),
        lambda x: op.log(op.square(x) + one),
        lambda x: op.rsqrt(op.abs(x) + one),
        lambda x: op.tanh(x) ** number(pool.pick(1, 2, 3, 4), x),
    )(x)


@step(12, floats=False)
def binary(pool, x, shape):
    other = pool.operand(shape, dtype_of(x))
    combine = pool.pick(op.add, op.add, op.subtract, op.multiply, op.maximum, op.minimum)
    if dtype_of(x).startswith("float") and pool.chance(0.15):
        return x / (op.abs(other) + number(1, x))
    return combine(*pool.shuffled([x, other]))


@step(2, floats=False)
def select(pool, x, shape):
    dtype = dtype_of(x)
    mask = pool.fed([n if pool.chance(0.7) else 1 for n in shape], pool.pick("float32", "int32"))
    condition = pool.pick(op.greater, op.less_equal, op.not_equal)(mask, number(0, mask))
    return op.where(condition, *pool.shuffled([x, pool.operand(shape, dtype)]))


@step(2, floats=False)
def cast(pool, x, shape):
    if dtype_of(x).startswith("float"):
        return op.astype(x, pool.pick("float32", "float32", "float64", "float16"))
    if pool.chance(0.4):
        return op.astype(x, pool.pick("int32", "int64", "int8", "uint8"))
    return op.astype(op.floor_mod(x, number(7, x)), "float32") * const(0.25)


@step(6, rank=2, floats=False)
def permute(pool, x, shape):
    return op.permute_dims(x, None if pool.chance(0.2) else pool.shuffled(range(len(shape))))


@step(6, rank=1, floats=False)
def view(pool, x, shape):
    cut = pool.random.randrange(len(shape))
    before, n, after = shape[:cut], shape[cut], shape[cut + 1 :]
    factors = [f for f in range(2, n) if n % f == 0] if is_static(n) else []
    if factors and len(shape) < 5 and pool.chance(0.5):
        return op.reshape(x, ShapeExpr([*before, f := pool.pick(*factors), n // f, *after]))
    if is_static(n) and n == 1:
        return op.squeeze(x, cut)
    if len(shape) < 5 and pool.chance(0.3):
        return op.expand_dims(x, cut)
    merged = ShapeExpr([*before, math.prod([n, *after[:1]]), *after[1:]])
    return op.flatten(x) if pool.chance(0.1) else op.reshape(x, merged)


@step(2, floats=False)
def broadcast(pool, x, shape):
    wider = [pool.pick(1, 2, 5, *pool.sizes) if is_static(n) and n == 1 else n for n in shape]
    return op.broadcast_to(x, ShapeExpr([2] * (len(shape) < 4 and pool.chance(0.4)) + wider))


@step(6, rank=1, floats=False)
def reduce(pool, x, shape):
    axes = pool.shuffled(range(len(shape)))[: pool.pick(1, 1, 1, 2, 3)]
    arguments = None if pool.chance(0.1) else axes, pool.chance(0.5)
    count = [shape[axis] for axis in arguments[0] or range(len(shape))]
    is_float = dtype_of(x).startswith("float")
    if any(pool.at(n, pool.least) == 0 for n in count) or pool.chance(0.3):
        total = op.sum(x, *arguments)
        return total * number(1 / pool.elements(count) ** 0.75, x) if is_float else total
    choices = [op.max, op.min, *([op.mean, op.mean, op.variance] if is_float else [])]
    return pool.pick(*choices)(x, *arguments)


@step(3, rank=1, floats=False)
def join(pool, x, shape):
    axis = pool.axis(x)
    if len(shape) < 4 and pool.chance(0.2):
        return op.stack([x, x + x], axis)
    other = [*shape]
    other[axis] = pool.extent() % 9
    parts = [x, pool.weights(other, dtype_of(x)), x * number(2, x)]
    return op.concat(pool.shuffled(parts)[: pool.pick(1, 2, 2, 3)], axis)


@step(4, rank=1, floats=False)
def part(pool, x, shape):
    axis = pool.axis(x)
    if is_static(n := shape[axis]) and n > 1 and pool.chance(0.4):
        parts = pool.emit(op.split(x, 2 if n % 2 == 0 else [pool.random.randrange(n)], axis))
        pool.tensors.append(pool.emit(parts[0]))
        return parts[1]
    begin, end, stride = pool.pick((1, 99, 1), (0, 99, 2), (0, -1, 1), (-1, -99, -1), (0, 3, 1))
    return op.strided_slice(x, [axis], [begin], [end], [stride])


@step(3, rank=1, floats=False)
def rearrange(pool, x, shape):
    axis = pool.axis(x) % len(shape)
    widths = [pool.pick(0, 0, 1, 2) for _ in range(2 * len(shape))]
    choices = [
        lambda: op.flip(x, axis),
        lambda: op.repeat(x, 2, axis),
        lambda: op.tile(x, [2 if i == axis else 1 for i in range(len(shape))]),
        lambda: op.nn.pad(x, widths, pad_value=pool.pick(0, 1)),
        lambda: pool.pick(op.tril, op.triu)(x, pool.pick(0, 1, -1)),
        lambda: op.sort(x, axis),
    ]
    return pool.pick(*choices)()


@step(2, rank=1, floats=False)
def gather(pool, x, shape):
    axis = pool.axis(x)
    if not (n := pool.at(shape[axis], pool.least)):
        return None
    layout = pool.pick([], [3], [8], [2, 5]) if len(shape) < 4 else [4]
    indices = const(pool.numbers.integers(-n, n, layout), pool.pick("int32", "int64"))
    if pool.chance(0.3):
        indices = op.argmax(pool.fed([*layout, n], "float32"), -1)
    return op.take(x, indices, axis)


@step(1, rank=1)
def scan(pool, x, shape):
    axis = pool.axis(x)
    return op.cumsum(x, axis) * number(pool.elements([shape[axis]]) ** -0.75, x)


@step(3, rank=1)
def softmax(pool, x, shape):
    return pool.pick(op.nn.softmax, op.nn.softmax, op.nn.log_softmax)(x, pool.axis(x))


@step(12, rank=1, floats=False)
def dense(pool, x, shape):
    depth, columns, dtype = shape[-1], pool.extent(), dtype_of(x)
    if pool.chance(0.1):
        return op.matmul(x, pool.weights([depth], dtype, depth))
    weight = pool.weights([depth, columns], dtype, depth)
    if pool.chance(0.3):
        weight = op.permute_dims(pool.weights([columns, depth], dtype, depth))
    wider = {"float16": "float32", "int8": "int32", "uint8": "int32"}.get(dtype, dtype)
    out_dtype = pool.pick(dtype, wider)
    is_flattened = len(shape) > 2 and pool.chance(0.3)
    product = op.matmul(pool.with_rank(x, 2) if is_flattened else x, weight, out_dtype)
    if pool.chance(0.6):
        product = product + pool.weights([columns], out_dtype)
    return op.reshape(product, ShapeExpr([*shape[:-1], columns])) if is_flattened else product


@step(5, rank=2)
def batched_product(pool, x, shape):
    *batch, rows, depth = shape
    batch = [n if pool.chance(0.7) else 1 for n in batch]
    if pool.chance(0.3):
        return op.matmul(x, swapped(x)) * number(1 / pool.elements([depth]), x)
    if pool.chance(0.3):
        return op.matmul(pool.weights([*batch, pool.extent(), rows], dtype_of(x), rows), x)
    columns = pool.pick(pool.extent(), pool.extent(), *pool.sizes)
    return op.matmul(x, pool.weights([*batch, depth, columns], dtype_of(x), depth))


def _window(pool, extents):
    """A size, strides, padding and dilation that fit these extents."""
    size = pool.pick(
        [3] * len(extents), [1] * len(extents), [pool.pick(1, 2, 3, 5) for _ in extents]
    )
    is_plain = pool.chance(0.6)
    strides, dilation = ([1 if is_plain else pool.pick(1, 1, 2) for _ in extents] for _ in "sd")
    padding = [k // 2 if is_plain else pool.random.randint(0, k // 2) for k in size * 2]
    fits = all(
        (least := pool.at(n, pool.least)) >= d and least + p + q > (k - 1) * d
        for n, k, d, p, q in zip(
            extents, size, dilation, padding, padding[len(size) :], strict=False
        )
    )
    return (size, {"strides": strides, "padding": padding, "dilation": dilation}) if fits else None


def _image(pool, x, shape):
    """`x` as an image, with its spatial axes' names, its layout, its channels and its extents."""
    rank = min(max(len(shape), 3), 5) if pool.chance(0.3) else 4
    x, names = pool.with_rank(x, rank), "DHW"[5 - rank :]
    _, *rest = shape_of(x)
    if pool.chance(0.75):
        return x, names, f"NC{names}", rest[0], rest[1:]
    return x, names, f"N{names}C", rest[-1], rest[:-1]


@step(12, rank=3)
def convolution(pool, x, shape):
    x, names, layout, channels, extents = _image(pool, x, shape)
    if not is_static(channels) or not (window := _window(pool, extents)):
        return None
    (size, options), dtype = window, dtype_of(x)
    divisors = [g for g in range(2, channels + 1) if channels % g == 0]
    groups = pool.pick(channels, *divisors) if divisors and pool.chance(0.3) else 1
    outputs = groups * pool.pick(1, 1, 2) if groups > 1 else pool.pick(pool.extent(), channels)
    kernel_layout = pool.pick(f"OI{names}", f"OI{names}", f"{names}IO", f"O{names}I")
    sizes = {"O": outputs, "I": channels // groups, **dict(zip(names, size, strict=True))}
    name = f"conv{len(names)}d"
    if groups == 1 and pool.chance(0.08):
        name, kernel_layout = f"{name}_transpose", f"IO{names}"
    weight = pool.weights([sizes[a] for a in kernel_layout], dtype, sizes["I"] * math.prod(size))
    result = getattr(op.nn, name)(
        x, weight, **options, groups=groups, data_layout=layout, kernel_layout=kernel_layout
    )
    per_channel = [outputs if axis == "C" else 1 for axis in layout]
    for _ in range(pool.pick(0, 1, 1, 2, 3)):
        combine = pool.pick(op.add, op.add, op.multiply, op.subtract)
        result = combine(result, pool.weights(per_channel[pool.pick(0, 1) :], dtype))
    if pool.chance(0.25):
        result = _batch_norm(pool, pool.emit(result), layout.index("C"))
    return op.nn.relu(result) if pool.chance(0.4) else result


@step(4, rank=4)
def residual(pool, x, shape):
    """The 3 x 3 convolution of most networks, which Winograd's algorithm may take."""
    channels, padding = shape[1], [pool.pick(1, 1, 1, 1, 0, 2) for _ in range(4)]
    if len(shape) > 4 or not is_static(channels) or min(pool.at(n, pool.least) for n in shape) < 1:
        return None
    if min(pool.at(n, pool.least) for n in shape[2:]) < 3 or pool.chance(0.6):
        padding = [1] * 4
    weight = pool.weights([channels, channels, 3, 3], dtype_of(x), 9 * channels)
    result = op.nn.conv2d(x, weight, padding=padding) + pool.weights([channels, 1, 1], dtype_of(x))
    return op.nn.relu(result + x if padding == [1] * 4 else result)


@step(5, rank=3)
def pooling(pool, x, shape):
    x, names, layout, _, extents = _image(pool, x, shape)
    if not (window := _window(pool, extents)):
        return None
    (size, options), suffix = window, f"_pool{len(names)}d"
    if pool.chance(0.25):
        target = [pool.pick(1, 1, 2, 3) for _ in names]
        return getattr(op.nn, f"adaptive_avg{suffix}")(x, target, layout)
    options |= {"ceil_mode": pool.chance(0.3), "count_include_pad": pool.chance(0.5)}
    return getattr(op.nn, pool.pick("max", "avg") + suffix)(x, size, **options, layout=layout)


def _batch_norm(pool, x, axis):
    n, dtype = shape_of(x)[axis], dtype_of(x)
    gamma, beta, mean, root = (pool.weights([n], dtype) for _ in range(4))
    flags = {"center": pool.chance(0.8), "scale": pool.chance(0.8), "training": False}
    return op.nn.batch_norm(x, gamma, beta, mean, op.abs(root), axis, 0.3, **flags)[0]


@step(5, rank=1)
def norm(pool, x, shape):
    trailing = list(range(-pool.pick(1, 1, min(2, len(shape))), 0))
    axes, dtype = pool.pick(trailing, trailing, [pool.axis(x)]), dtype_of(x)
    gamma, beta = (pool.weights([shape[axis] for axis in axes], dtype) for _ in range(2))
    if pool.chance(0.2):
        return _batch_norm(pool, x, pool.axis(x))
    if len(shape) > 2 and is_static(shape[1]) and shape[1] and pool.chance(0.3):
        groups = pool.pick(*(g for g in range(1, shape[1] + 1) if shape[1] % g == 0))
        affine = [pool.weights([shape[1]], dtype) for _ in range(2)]
        return op.nn.group_norm(x, *affine, groups, 1, list(range(2, len(shape))), 0.1)
    if pool.chance(0.4):
        return op.nn.rms_norm(x, gamma, axes, 0.1)
    return op.nn.layer_norm(x, gamma, beta, axes, 0.1, pool.chance(0.8), pool.chance(0.8))


@step(5, rank=1)
def spelled_norm(pool, x, shape):
    axes = pool.pick([-1], [-1], [len(shape) - 1], [pool.axis(x)], [-2, -1][-len(shape) :])
    centred = pool.pick(x, pool.emit(x - op.mean(x, axes, True)))
    square = pool.pick(centred ** number(2, x), centred * centred, op.square(centred))
    spread = pool.pick(op.mean(square, axes, True), op.variance(x, axes, True)) + number(0.1, x)
    result = pool.pick(centred / op.sqrt(spread), centred * op.rsqrt(spread))
    for combine in (op.multiply, op.add, op.multiply)[: pool.pick(0, 1, 2, 2, 3)]:
        own = pool.weights(shape[-len(axes) :], dtype_of(x))
        result = combine(*pool.shuffled([result, pool.pick(own, pool.operand(shape, dtype_of(x)))]))
    return result


@step(3)
def spelled_activation(pool, x, shape):
    """GELU in either form, or SiLU, at times with a constant that makes it something else."""
    half, one, root = (number(n * pool.pick(1, 1, 1, 1, 1, 0.9), x) for n in (0.5, 1, 2**0.5))
    cubic = number(math.sqrt(2 / math.pi), x) * (x + number(0.044715, x) * x ** number(3, x))
    gate = pool.pick(op.erf(x / root), op.tanh(cubic)) + one
    a, b, c = pool.shuffled([x, gate, half])
    return pool.pick(a * b * c, a * b * c, x * op.sigmoid(x * one))


@step(5, rank=2)
def spelled_attention(pool, x, shape):
    (*batch, queries, depth), dtype = shape, dtype_of(x)
    keys, query, key, value = queries, x, op.tanh(x), x
    if pool.chance(0.6):
        keys = pool.pick(pool.extent(), pool.extent(), *pool.sizes)
        batch = [n if pool.chance(0.9) else 1 for n in batch]
        key = pool.weights([*batch, keys, depth], dtype)
        value = pool.weights([*batch, keys, pool.pick(depth, pool.extent())], dtype)
    scale, place = number(pool.elements([depth]) ** -0.5, x), pool.pick("query", "key", "scores")
    key = swapped(pool.emit(key * scale if place == "key" else key))
    scores = op.matmul(query * scale if place == "query" else query, key)
    scores = scores / (number(1, x) / scale) if place == "scores" else scores
    for _ in range(pool.pick(0, 1, 1, 2)):
        scores = op.add(*pool.shuffled([scores, pool.operand([*batch, queries, keys], dtype)]))
    if is_static(queries, keys) and pool.chance(0.25):
        hidden = np.triu(np.full((queries, keys), -np.inf), 1)
        weights = pool.emit(op.nn.softmax(scores + const(hidden, dtype)))
    else:
        weights = pool.emit(op.nn.softmax(scores, pool.pick(-1, -1, -1, -1, -2)))
    if pool.chance(0.2):
        weights = op.where(op.isnan(weights), number(0, x), weights)
    return op.matmul(weights, value)


@step(2, rank=3)
def heads(pool, x, shape):
    """Attention as exporters write it: split into heads, attend, and merge them again."""
    *batch, length, width = shape
    if len(batch) > 1 or not is_static(width) or not width:
        return None
    count = pool.pick(*(n for n in (1, 2, 3, 4, 8) if width % n == 0))
    split = op.reshape(x, ShapeExpr([*batch, length, count, width // count]))
    each = pool.emit(op.permute_dims(split, [0, 2, 1, 3]))
    attended = pool.emit(spelled_attention(pool, each, shape_of(each)))
    merged = ShapeExpr([*batch, length, count * shape_of(attended)[-1]])
    return op.reshape(op.permute_dims(attended, [0, 2, 1, 3]), merged)


@step(3, rank=3)
def attention(pool, x, shape):
    x, dtype = pool.with_rank(x, 4), dtype_of(x)
    batch, queries, heads, depth = shape_of(x)
    keys = pool.pick(queries, pool.extent(), *pool.sizes)
    shared = pool.pick(heads, heads, 1)
    key = pool.weights([batch, keys, shared, depth], dtype)
    value = pool.weights([batch, keys, shared, pool.pick(depth, pool.extent())], dtype)
    spread = [n if pool.chance(0.6) else 1 for n in (batch, heads, queries, keys)]
    bias = pool.weights(spread, dtype) if pool.chance(0.5) else None
    mask = pool.pick(None, None, None, "TopLeft")
    return op.nn.attention(x, key, value, bias, pool.pick(None, 0.2), mask)
