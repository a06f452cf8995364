"""Plain products of short integers take dot products, and plain dequantising joins its product."""

import re

import numpy as np
import pytest
import torch
from compiled_cases import fenced, runs_here

import treadle
from treadle import relax, te, tir
from treadle.autoschedule.rules import ApplyDefaultSchedules
from treadle.driver.stages import Stages
from treadle.ir.module import IRModule
from treadle.ir.traversal import find
from treadle.passes.quantize_weights import with_quantization
from treadle.relax import op
from treadle.relax.op.qdq import center, dequantize_blocks
from treadle.target import Cpu, Target

PROCESSORS = ["x86-64", "x86-64-v3", "alderlake", "x86-64-v4", "cascadelake"]
USABLE = [x for x in (f"llvm -mcpu={name}" for name in PROCESSORS) if runs_here(x)] or ["cpu"]
VNNI = "llvm -mtriple=x86_64-linux-gnu -mcpu=cascadelake"


@pytest.fixture
def target(request):
    return USABLE[sum(request.node.name.encode()) % len(USABLE)]


def draw(shape, dtype):
    """Integers are often at their extremes."""
    random = np.random.default_rng(sum(shape))
    if np.dtype(dtype).kind == "f":
        return random.standard_normal(shape).astype(dtype)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = random.integers(low, high, shape, dtype, endpoint=True)
    values[:1], values[1:2] = high, low
    return values


def graph(body, *operands):
    """Of `(shape, dtype)` pairs. A string in a shape is a symbolic size."""
    sizes = {n: tir.SizeVar(n, "int64") for s, _ in operands for n in s if isinstance(n, str)}
    infos = [relax.TensorStructInfo([sizes.get(n, n) for n in s], t) for s, t in operands]
    builder, params = relax.BlockBuilder(), [relax.Var("x", info) for info in infos]
    with builder.function("main", params):
        with builder.dataflow():
            result = builder.emit_output(body(*params))
        builder.emit_func_output(result)
    return builder.finalize()


def calling(tensors):
    """A graph that calls the PrimFunc of some tensors, of which the last is its result."""
    *inputs, result = tensors
    builder = relax.BlockBuilder()
    params = [relax.Var("x", relax.TensorStructInfo(x.shape, x.dtype)) for x in inputs]
    with builder.function("main", params):
        kernel = builder.add_func(te.create_prim_func(tensors).without_attr("global_symbol"), "f")
        info = relax.TensorStructInfo(result.shape, result.dtype)
        builder.emit_func_output(builder.emit(op.call_tir(kernel, params, info)))
    return builder.finalize()


def compiled(mod, target):
    model = treadle.compile(mod, target=target, cache=False)
    return lambda *inputs: model(*map(fenced, inputs))


def text(mod, target, stage):
    return "".join(Stages(target).show(mod, {}, stage).values())


def product(sizes, dtypes, is_deep, zeros=(0, 0)):
    m, n, k = (te.size_var(x, "int64") if isinstance(x, str) else x for x in sizes)
    a, b = map(te.placeholder, [(m, k), (n, k) if is_deep else (k, n)], dtypes)
    r = te.reduce_axis((0, k))

    def element(i, j):
        factors = a[i, r], b[j, r] if is_deep else b[r, j]
        x, y = (x.astype("int32") - zero for x, zero in zip(factors, zeros, strict=True))
        return te.sum(x * y, r)

    return calling([a, b, te.compute((m, n), element)])


def check_product(run, sizes, dtypes, is_deep, zeros=(0, 0)):
    m, n, k = sizes
    a, b = draw((m, k), dtypes[0]), draw((n, k), dtypes[1])
    exact = (a.astype("int64") - zeros[0]) @ (b.astype("int64") - zeros[1]).T
    np.testing.assert_array_equal(run(a, b if is_deep else b.T), exact.astype("int32"))


@pytest.mark.parametrize("is_deep", [True, False])
@pytest.mark.parametrize(
    ("sizes", "dtypes", "zeros"),
    [
        ((53, 35, 1101), ("uint8", "int8"), (0, 0)),
        ((1, 70, 4163), ("int8", "int8"), (0, 0)),
        ((3, 17, 130), ("int8", "uint8"), (0, 0)),
        ((50, 67, 64), ("uint8", "uint8"), (3, 250)),
        ((18, 9, 7), ("int16", "int16"), (0, 0)),
        ((18, 2, 201), ("uint16", "int8"), (0, -5)),
    ],
    ids=str,
)
def test_a_product_of_short_integers_is_exact(target, sizes, dtypes, zeros, is_deep):
    run = compiled(product(sizes, dtypes, is_deep, zeros), target)
    check_product(run, sizes, dtypes, is_deep, zeros)


@pytest.mark.parametrize(("rows", "is_deep"), [(2, True), (2, False), (56, True)])
def test_any_depth_and_columns_are_exact(rows, is_deep):
    options = ("int8", "uint8"), is_deep, (-7, 100)
    run = compiled(product((rows, "n", "k"), *options), USABLE[-1])
    for sizes in (70, 66), (64, 1027), (3, 1), (5, 0), (0, 8):
        check_product(run, (rows, *sizes), *options)


@pytest.mark.parametrize(
    ("target", "dtypes", "instruction"),
    [
        (VNNI, ("int8", "int8"), "vpdpbusd"),
        (VNNI, ("int16", "uint8"), "vpdpwssd"),
        ("llvm -mtriple=x86_64-linux-gnu -mcpu=x86-64-v3", ("uint8", "int8"), "vpmaddwd"),
        ("llvm -mtriple=aarch64-linux-gnu -mcpu=neoverse-n1", ("uint8", "uint8"), "sdot"),
    ],
)
def test_the_fastest_exact_instruction_is_used(target, dtypes, instruction):
    code = text(product((64, 96, 512), dtypes, is_deep=True), target, "asm")
    assert code.count(instruction) >= 12
    assert not re.search("pinsrb|pmaddubsw|gather", code)


@pytest.mark.parametrize("weights", ["constant", "fed", "int4"])
@pytest.mark.parametrize(
    ("processor", "instruction", "sums"),
    [("neoverse-n1", "sdot", 24), ("neoverse-v1", "smmla", 18)],
)
def test_a_tile_of_words_stays_in_arm_s_registers(processor, instruction, sums, weights):
    dtype = "float32" if weights == "int4" else "int8"
    matrix, data = relax.const(draw((512, 96), dtype)), ((96, 512), dtype)
    if weights == "constant":
        mod = graph(lambda x: op.matmul(x, matrix, "int32"), data)
    elif weights == "fed":
        mod = product((96, 96, 512), ("int8", "int8"), is_deep=True)
    else:
        mod = with_quantization(graph(lambda x: op.matmul(x, matrix), data), weights)
    code = text(mod, f"llvm -mtriple=aarch64-linux-gnu -mcpu={processor}", "asm")
    loop = max(
        re.split(r"^\.LBB.*|^\s+b\..*", code, flags=re.M), key=lambda x: x.count(instruction)
    )
    assert len(set(re.findall(rf"{instruction}\s+(v\d+)", loop))) == sums
    assert not re.search(r"(st|ld)[rp]\s+q.*\[sp", loop)


def test_integers_that_may_not_fit_take_no_dot_product(target):
    options = (20, 20, 40), ("int16", "int32"), True
    assert "dot_" not in text(product(*options), target, "scheduled")
    check_product(compiled(product(*options), target), *options)


@pytest.mark.parametrize("rows", [2, 30])
def test_constant_weights_of_16_bits(target, rows):
    x, weights = draw((rows, 91), "int16"), draw((91, 50), "int16")
    mod = graph(lambda x: op.matmul(x, relax.const(weights), "int32"), (x.shape, "int16"))
    assert "dot_s16_s16" in text(mod, VNNI, "scheduled")
    np.testing.assert_array_equal(compiled(mod, target)(x), x.astype("int32") @ weights)


def test_fed_operands_with_fed_zero_points():
    def body(a, b, a0, b0):
        return op.matmul(center(a, a0), center(b, b0))

    shapes = (2, 21, 70), (2, 70, 33), (2, 21, 1), (33,)
    mod = graph(body, *((shape, "uint8") for shape in shapes))
    assert "dot_u8_s8" in text(mod, VNNI, "scheduled")
    a, b, a0, b0 = inputs = [draw(shape, "uint8") for shape in shapes]
    expected = (a.astype("int64") - a0) @ (b.astype("int64") - b0)
    np.testing.assert_array_equal(compiled(mod, USABLE[-1])(*inputs), expected)


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_a_convolution_of_bytes(layout):
    x, w = draw((2, 38, 9, 20), "int8"), draw((24, 38, 3, 3), "int8")
    expected = torch.conv2d(*(torch.from_numpy(each.astype("float64")) for each in (x, w))).numpy()
    if layout == "NHWC":
        x, w, expected = (each.transpose(0, 2, 3, 1) for each in (x, w, expected))
    image, filters = (te.placeholder(each.shape, "int8") for each in (x, w))
    c, r, s = (te.reduce_axis((0, n)) for n in (38, 3, 3))

    def first(n, f, y, z):
        return te.sum(image[n, c, y + r, z + s].astype("int32") * filters[f, c, r, s], [c, r, s])

    def last(n, y, z, f):
        return te.sum(image[n, y + r, z + s, c].astype("int32") * filters[f, r, s, c], [r, s, c])

    mod = calling([image, filters, te.compute(expected.shape, last if layout == "NHWC" else first)])
    assert "dot_u8_s8" in text(mod, VNNI, "scheduled")
    np.testing.assert_array_equal(compiled(mod, USABLE[-1])(x, w), expected)


def dequantizing(rows, depth, bits, dtype, is_deep):
    """In two stages, as MLC-LLM writes it, for 40 columns and with a scale for each 32 weights."""

    def order(column, k):
        return (column, k) if is_deep else (k, column)

    x, r = te.placeholder((rows, depth), dtype), te.reduce_axis((0, depth))
    words = te.placeholder(order(40, depth // 8), "uint32")
    steps = words if bits == 4 else te.placeholder(order(40, depth), "int8")
    scales = te.placeholder(order(40, depth // 32), dtype)

    def widened(*at):
        j, k = order(*at)
        if bits == 8:
            return steps[at].astype(dtype)
        return (words[order(j, k // 8)] >> (k % 8 * 4).astype("uint32") & 15).astype(dtype)

    def scaled(*at):
        j, k = order(*at)
        return (wide[at] - 7) * scales[order(j, k // 32)]

    wide = te.compute(order(40, depth), widened, "wide")
    decoded = te.compute(wide.shape, scaled, "decoded")
    result = te.compute(
        (rows, 40), lambda i, j: te.sum(x[i, r].astype("float32") * decoded[order(j, r)], r)
    )
    return [x, steps, scales, result]


@pytest.mark.parametrize("is_deep", [True, False])
@pytest.mark.parametrize(
    ("rows", "bits", "dtype"),
    [(1, 4, "float16"), (3, 4, "float32"), (50, 4, "float16"), (1, 8, "float32")],
)
def test_weights_are_dequantized_as_they_are_read(rows, bits, dtype, is_deep):
    depth, target = 1696, USABLE[-1]
    tensors = dequantizing(rows, depth, bits, dtype, is_deep)
    scheduling = ApplyDefaultSchedules(Cpu.of(Target(target)))
    kernel = scheduling(IRModule({"main": te.create_prim_func(tensors)}))["main"]
    assert {"wide", "decoded"}.isdisjoint(buffer.name for buffer in find(tir.Buffer, kernel))
    if rows == 1:
        assert not re.search(
            "gather|insertelement.* i32 [1-9]", text(calling(tensors), VNNI, "llvm")
        )

    x, *packed = inputs = [draw(list(map(int, x.shape)), str(x.dtype)) for x in tensors[:-1]]
    steps, scales = (each if is_deep else each.T for each in packed)
    if bits == 4:
        steps = (steps[..., None] >> np.arange(0, 32, 4) & 15).reshape(40, depth)
    weights = ((steps.astype(dtype) - 7) * scales.repeat(32, 1)).astype("float64")
    got = compiled(calling(tensors), target)(*inputs)
    np.testing.assert_allclose(got, x @ weights.T, atol=1e-6 * np.abs(weights).sum(1).max())


@pytest.mark.parametrize("in_blocks", [False, True])
def test_a_graph_dequantizes_fed_weights_in_its_product(target, in_blocks):
    def body(x, steps, scales, zero):
        dequantize = dequantize_blocks if in_blocks else op.dequantize
        return op.matmul(x, op.permute_dims(dequantize(steps, scales, zero, int(in_blocks))))

    scale_shape = (37, 5) if in_blocks else (37,)
    parameters = ((37, 150), "int8"), (scale_shape, "float32"), ((), "int8")
    mod = graph(body, ((2, 150), "float32"), *parameters)
    assert text(mod, target, "kernels").count("@T.prim_func") == 1
    assert "dequantized" not in text(mod, target, "lowered")
    x, (steps, scales) = draw((2, 150), "float32"), (draw(*each) for each in parameters[:2])
    weights = (steps - 3.0) * (scales.repeat(32, 1)[:, :150] if in_blocks else scales[:, None])
    got = compiled(mod, target)(x, steps, scales, np.array(3, "int8"))
    np.testing.assert_allclose(got, x @ weights.T, atol=1e-6 * np.abs(weights).sum(1).max())
