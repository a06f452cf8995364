"""A valid model with one or two things changed compiles and runs, or raises our error."""

import os
from random import Random

import onnx
import onnx.parser
import pytest

import treadle
from treadle.cli.feeds import make_feed
from treadle.driver.sources import import_source

MUTANTS = int(os.environ.get("TREADLE_FUZZ_MUTANTS", "150"))
COMPILE_ONE_IN = 25

ORIGINALS = {
    "text": """(int64[b, n] ids, float[b, n] mask) => (float[b, n, 2] y)
        <float[3, 2] table = {1, 2, 3, 4, 5, 6}, float[2] gain = {1, 2}, int64[1] one = {1},
         int64[3] form = {0, -1, 2}> {
        rows = Gather<axis = 0>(table, ids)
        normal = LayerNormalization<axis = -1, epsilon = 1e-5>(rows, gain)
        keys = Transpose<perm = [0, 2, 1]>(normal)
        scores = MatMul(normal, keys)
        bias = Unsqueeze(mask, one)
        masked = Add(scores, bias)
        weights = Softmax<axis = -1>(masked)
        mixed = MatMul(weights, rows)
        y = Reshape(mixed, form)
    }""",
    "image": """(float[b, 1, 6, 6] x) => (float[b, 2] y)
        <float[1, 1, 2, 2] k = {1, 2, 3, 4}, float[1] c = {1}, float[4] scales = {1, 1, 2, 2},
         float[2, 1] w = {1, 2}, int64[8] pads = {0, 0, 1, 1, 0, 0, 1, 1}> {
        padded = Pad<mode = "reflect">(x, pads)
        conv = Conv<pads = [1, 1, 0, 0], strides = [1, 2], dilations = [1, 1], group = 1>(padded, k)
        normal = BatchNormalization(conv, c, c, c, c)
        pooled = MaxPool<kernel_shape = [2, 2], ceil_mode = 1, auto_pad = "NOTSET">(normal)
        large = Resize<mode = "linear">(pooled, "", scales)
        mean = GlobalAveragePool(large)
        flat = Flatten<axis = 1>(mean)
        y = Gemm<transB = 1, alpha = 2.0>(flat, w, c)
    }""",
    "shapes": """(float[n, 4] x) => (float[?, ?] y, int64[?, 1] at)
        <int64[1] zero = {0}, int64[1] one = {1}, int64[2] parts = {1, 3}, int64 unit = {1}> {
        shape = Shape<start = 0>(x)
        rows = Slice(shape, zero, one, zero, one)
        target = Concat<axis = 0>(rows, one)
        filled = ConstantOfShape<value = float[1] {2}>(target)
        left, right = Split<axis = 1>(x, parts)
        tiled = Tile(left, parts)
        wide = Expand(filled, shape)
        count = Squeeze(rows)
        steps = Range(unit, count, unit)
        sums = CumSum<reverse = 1>(wide, unit)
        most, at = TopK<axis = -1>(sums, one)
        total = ReduceSum<keepdims = 1>(tiled, one)
        product = Einsum<equation = "ij,ik->jk">(total, right)
        y = Cast<to = 1>(product)
    }""",
    "control": """(float[2] x, bool flag) => (float[2] y) <int64 times = {3}> {
        chosen = If(flag) <
            then_branch = yes () => (float[2] a) { a = local.twice<by = 2.0>(x) },
            else_branch = no () => (float[2] b) { b = Neg(x) }>
        y = Loop(times, "", chosen) <body = step (int64 i, bool on, float[2] v)
            => (bool more, float[2] next) { more = Identity(on) next = Add(v, x) }>
    }
    <domain: "local", opset_import: ["": 18]>
    twice <by> (v) => (w) { c = Constant<value_float: float = @by>() w = Mul(v, c) }""",
}
NUMBERS = [-(2**31), -3, -2, -1, 0, 0, 1, 1, 2, 3, 4, 7, 9, 10, 11, 16, 2**31 - 1, 2**40, 2**63 - 1]


def fields(message):
    """Each field that is set, at any depth, with its message."""
    for field, value in message.ListFields():
        yield message, field
        if field.message_type:
            for part in value if field.is_repeated else [value]:
                yield from fields(part)


def mutate(model, random):
    everywhere = list(fields(model))
    message, field = random.choice(everywhere)
    alike = [getattr(other, field.name) for other, same in everywhere if same is field]
    choices = [x for values in alike for x in values] if field.is_repeated else alike
    if isinstance(choices[0], int):
        choices = NUMBERS
    elif isinstance(choices[0], float):
        choices = [0, -1, 0.5, 1e30, float("inf"), float("nan")]
    elif isinstance(choices[0], str | bytes):
        choices = [*choices, "" if isinstance(choices[0], str) else b"\xff"]
    new, old, how = random.choice(choices), getattr(message, field.name), random.random()
    if how < 0.1 or (field.message_type and not field.is_repeated):
        message.ClearField(field.name)
    elif not field.is_repeated:
        setattr(message, field.name, new)
    elif how < 0.3:
        del old[random.randrange(len(old))]
    elif how < 0.5 or field.message_type:
        old.append(new)
    else:
        old[random.randrange(len(old))] = new


def mutant(original, random):
    content = bytearray(original.SerializeToString())
    if random.random() < 0.1:
        content[random.randrange(len(content))] ^= 1 << random.randrange(8)
        return content
    model = onnx.load_from_string(bytes(content))
    for _ in range(random.randint(1, 2)):
        try:
            mutate(model, random)
        except (ValueError, TypeError):  # the field cannot hold that number
            continue
    return model.SerializeToString()


def run(source):
    model = treadle.compile(source, cache=False)
    model.run(make_feed(model.inputs, [], {}))


def parsed(name):
    header = '<ir_version: 9, opset_import: ["": 18, "local": 1]> main '
    return onnx.parser.parse_model(header + ORIGINALS[name])


@pytest.mark.parametrize("name", ORIGINALS)
def test_nothing_but_our_error_comes_out(name, tmp_path):
    original, path, refused = parsed(name), tmp_path / "mutant.onnx", 0
    run(original)
    for seed in range(MUTANTS):
        path.write_bytes(mutant(original, Random(seed)))
        try:
            run(path) if seed % COMPILE_ONE_IN == 0 else import_source(path, {})
        except treadle.Error as error:
            assert not isinstance(error, treadle.errors.InternalError), seed  # noqa: PT017
            refused += 1
    assert 0.2 < refused / MUTANTS < 0.9
