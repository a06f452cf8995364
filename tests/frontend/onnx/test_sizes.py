"""Symbolic sizes: shape arithmetic leaves no kernels, and what cannot be proved is checked."""

import numpy as np
import pytest

import treadle
from treadle import relax, tir
from treadle.frontend.onnx import from_onnx

HEADS = """(float[b, s, 12] x) => (float[] y) <int64[2] rows = {0, 1}, int64[2] heads = {-1, 4}> {
    shape = Shape(x)
    front = Gather(shape, rows)
    wanted = Concat<axis = 0>(front, heads)
    y = Reshape(x, wanted)
}"""

POSITIONS = """(float[n] x) => (float[] y) <float[4] table = {1, 2, 3, 4}, int64[1] zero = {0}> {
    length = Shape(x)
    part = Slice(table, zero, length)
    [join] y = Add(x, part)
}"""


def ramp(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def called(func):
    return [b.value.op.name for b in func.body.bindings if isinstance(b.value, relax.Call)]


def test_shape_arithmetic_becomes_extents(parse, assert_matches):
    main = from_onnx(parse(HEADS))["main"]
    b, s, _ = main.params[0].struct_info.extents
    assert isinstance(b, tir.SizeVar)
    assert called(main) == ["relax.reshape"]
    assert list(main.ret_struct_info.extents) == [b, s, 3, 4]
    assert_matches(parse(HEADS), {"x": ramp(2, 5, 12)}, {"x": ramp(1, 1, 12)})


def test_expand_to_a_shape_with_wildcards(parse, assert_matches):
    model = parse("""(float[1, n] x, float[m] z) => (float[] y)
        <int64[1] any = {-1}, int64[1] one = {1}> {
        rows = Shape(z)
        wanted = Concat<axis = 0>(rows, any)
        wild = Equal(wanted, any)
        shape = Where(wild, one, wanted)
        y = Expand(x, shape)
    }""")
    assert called(from_onnx(model)["main"]) == ["relax.broadcast_to"]
    assert_matches(model, {"x": ramp(1, 3), "z": ramp(5)}, {"x": ramp(1, 1), "z": ramp(0)})


def test_sizes_as_data(parse, assert_matches):
    model = parse("""(float[m, n] x) => (int64[] less, float[] scaled, int64[] steps) {
        k = Constant<value_int = 3>()
        shape = Shape(x)
        less = Sub(shape, k)
        size = Size(x)
        count = Cast<to = 1>(size)
        scaled = Div(x, count)
        steps = Range(k, size, k)
    }""")
    assert_matches(model, {"x": ramp(2, 7)}, {"x": ramp(1, 1)})


@pytest.mark.parametrize("step", [1, 2, -1, -3])
@pytest.mark.parametrize(("start", "end"), [(1, -1), (-3, 2**63 - 1), (4, -(2**63) + 1), (-2, 1)])
def test_slice_of_a_symbolic_axis(parse, start, end, step):
    model = parse(f"""(float[n] x) => (float[] y)
        <int64[1] a = {{{start}}}, int64[1] b = {{{end}}},
         int64[1] c = {{0}}, int64[1] d = {{{step}}}>
        {{ y = Slice(x, a, b, c, d) }}""")
    compiled = treadle.compile(model, cache=False)
    for n in (0, 3, 4, 9):
        np.testing.assert_array_equal(compiled(ramp(n)), ramp(n)[start:end:step], strict=True)


def test_a_slice_that_runs_out_is_an_error(parse):
    model = treadle.compile(parse(POSITIONS), cache=False)
    with pytest.raises(treadle.Error, match=r"(?s)join.*(5.*4|4.*5)"):
        model(ramp(5))
    np.testing.assert_array_equal(model(ramp(3)), [1, 3, 5])


@pytest.mark.parametrize(
    ("nodes", "good", "bad"),
    [
        ("y = Add(x, z)", (3, 3), (3, 4)),
        ("y = MatMul(x, z)", (3, 3), (4, 3)),
        ("s = Shape(z) [bad] y = Reshape(x, s)", (2, 2), (2, 3)),
        ("s = Shape(z) [bad] y = Expand(x, s)", (2, 2), (2, 3)),
        ("s = Constant<value_ints = [-1, 2]>() [bad] y = Reshape(x, s)", (6, 1), (5, 1)),
        ("a = Constant<value_ints = [0]>() [bad] y = Squeeze(x, a)", (1, 1), (2, 1)),
        ("a = Constant<value_ints = [1, 2]>() [bad] y, w = Split(x, a)", (3, 1), (2, 1)),
        ("a = Shape(x) b = Shape(z) s = Sub(a, b) [bad] y = ConstantOfShape(s)", (3, 1), (1, 3)),
    ],
)
def test_what_cannot_be_proved_is_checked(parse, assert_matches, nodes, good, bad):
    named = nodes if "[bad]" in nodes else f"[bad] {nodes}"
    model = parse(f"(float[m] x, float[n] z) => (float[] y) {{ {named} }}")
    assert_matches(model, {"x": ramp(good[0]), "z": ramp(good[1])})
    with pytest.raises(treadle.Error, match="bad"):
        treadle.compile(model, cache=False)(*map(ramp, bad))


def test_a_window_over_symbolic_sizes(parse, assert_matches):
    model = parse("""(float[n, 2, h, w] x, float[3, 2, 3, 3] k) => (float[] y) {
        [first] c = Conv<strides = [2, 1]>(x, k)
        y = MaxPool<kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1>(c)
    }""")
    kernel = ramp(3, 2, 3, 3) / 50
    assert_matches(model, *({"x": ramp(2, 2, h, w), "k": kernel} for h, w in [(9, 7), (5, 4)]))
    with pytest.raises(treadle.Error, match="first"):
        treadle.compile(model, cache=False)(ramp(1, 2, 5, 1), kernel)


def test_dims_pin_sizes(parse):
    main = from_onnx(parse(HEADS), dims={"b": 2})["main"]
    assert [str(n) for n in main.ret_struct_info.extents][1] == "s"
    assert main.ret_struct_info.extents[0] == 2
    with pytest.raises(treadle.Error, match="no size named 'batch'; it has b, s"):
        from_onnx(parse(HEADS), dims={"batch": 2})
    with pytest.raises(treadle.Error, match="must be a count"):
        from_onnx(parse(HEADS), dims={"b": -1})


def test_unnamed_sizes_are_distinct(parse):
    model = parse("(float[?, ?] x, float[x_dim0] z) => (float[] y) { y = Relu(x) }")
    params = from_onnx(model)["main"].params
    assert len({n for param in params for n in param.struct_info.extents}) == 3


@pytest.mark.parametrize("unknown", [{"dim_value": -1}, {"dim_param": "-1"}, {"dim_param": "?"}])
def test_unknown_sizes_may_differ(parse, unknown):
    model = parse("(float[1, 1] x) => (float[] y) { y = Relu(x) }")
    for dim in model.graph.input[0].type.tensor_type.shape.dim:
        dim.CopyFrom(type(dim)(**unknown))
    assert treadle.compile(model, cache=False)(ramp(2, 3)).shape == (2, 3)


def test_a_symbolic_extent_of_one_broadcasts(parse, assert_matches):
    model = parse("(float[m] x, float[n] z) => (float[] y) { y = Sub(x, z) }")
    assert_matches(model, *({"x": ramp(m), "z": ramp(n)} for m, n in [(1, 3), (3, 1), (1, 0)]))


def test_a_size_divides_a_size(parse, assert_matches):
    model = parse("""(float[m] x, float[n] z) => (float[] y) {
        total = Shape(x)
        columns = Shape(z)
        [share] rows = Div(total, columns)
        shape = Concat<axis = 0>(rows, columns)
        y = Reshape(x, shape)
    }""")
    assert called(from_onnx(model)["main"]) == ["relax.reshape"]
    assert_matches(model, {"x": ramp(6), "z": ramp(2)})
    with pytest.raises(treadle.Error, match=r"share.*6 cannot be divided by a size of 0"):
        treadle.compile(model, cache=False)(ramp(6), ramp(0))


@pytest.mark.parametrize(
    "length",
    [
        "n = Shape<start = 2>(c)",
        "t = Shape<start = 2>(x) a = Sub(t, three) q = Div(a, two) n = Add(q, one)",
    ],
)
def test_the_extent_after_a_window_stays_a_formula(parse, assert_matches, length):
    """TorchScript's exporter measures the result, and torch.export's works it out."""
    model = parse(f"""(float[1, 1, t] x) => (float[] y)
        <float[1, 1, 3] k = {{1, 2, 3}},
         int64[1] one = {{1}}, int64[1] two = {{2}}, int64[1] three = {{3}}> {{
        c = Conv<strides = [2]>(x, k)
        {length}
        flat = Reshape(c, n)
        y = Add(flat, c)
    }}""")
    assert called(from_onnx(model)["main"]) == ["relax.nn.conv1d", "relax.reshape", "relax.add"]
    assert_matches(model, {"x": ramp(1, 1, 8)}, {"x": ramp(1, 1, 3)})
