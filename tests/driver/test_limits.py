"""Within each limit a program compiles. Beyond it the refusal comes before the work."""

import sys

import numpy as np
import onnx.parser
import pytest
from tvm.script import relax as R

import treadle
import tvm
from treadle.driver.sources import import_source
from treadle.ir import limits
from treadle.ir.traversal import find
from tvm import relax, tir

X = np.float32([1, -2])


def from_text(text):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18, "f": 1]> main {text}')


def function(wrap, depth):
    x, flag = relax.Var("x", R.Tensor((2,), "float32")), relax.Var("flag", R.Tensor((), "bool"))
    result, builder = x + x, relax.BlockBuilder()
    with builder.function("main", [x, flag]):
        for _ in range(depth):
            result = wrap(result, x, flag)
        builder.emit_func_output(result)
    return builder.get()


@pytest.mark.parametrize(
    "wrap",
    [lambda inner, x, flag: relax.If(flag, inner, x), lambda inner, x, flag: relax.Tuple([inner])],
    ids=["branches", "tuples"],
)
def test_nesting(wrap):
    model = treadle.compile(function(wrap, limits.NESTING.most - 2))
    assert model(X, np.True_).tolist() == [2, -4]
    with pytest.raises(treadle.Error, match="65 levels of nesting, and Treadle's limit is 64"):
        function(wrap, 5000)


def test_a_module_that_no_builder_made_is_checked_too():
    flag = relax.Var("flag", R.Tensor((), "bool"))
    result = flag
    for _ in range(5000):
        result = relax.If(flag, result, flag)
    with pytest.raises(treadle.Error, match="'main' has 5,001 levels of nesting"):
        tvm.compile(relax.Function([flag], result, flag.struct_info))


def test_loop_nesting():
    def kernel(depth):
        counter = tir.decl_buffer((2,), "float32")
        body = tir.BufferStore(counter, counter[0] + 1, [0])
        for level in range(depth):
            body = tir.For(tir.Var("i", "int32"), 0, 1 + (level < 3), tir.ForKind.SERIAL, body)
        return tvm.compile(tir.PrimFunc([counter], body))

    kernel(limits.LOOP_NESTING.most)(x := X.copy())
    assert x[0] == 9
    with pytest.raises(treadle.Error, match="5,000 levels of loops"):
        kernel(5000)


def test_rank():
    def reversal(shape):
        builder, x = relax.BlockBuilder(), relax.Var("x", R.Tensor(shape, "float32"))
        with builder.function("main", [x]):
            builder.emit_func_output(R.permute_dims(x))
        return treadle.compile(builder.get())

    x = np.arange(6, dtype="float32").reshape(2, *[1] * (limits.RANK.most - 2), 3)
    np.testing.assert_array_equal(reversal(x.shape)(x), x.T)
    with pytest.raises(treadle.Error, match="33 axes, and Treadle's limit is 32"):
        reversal((1, *x.shape))


def test_the_nodes_of_a_module_are_counted(monkeypatch):
    monkeypatch.setattr(limits, "NODES", limits.Limit(10, "nodes"))
    with pytest.raises(treadle.Error, match="the module has 21 nodes"):
        treadle.compile(function(lambda inner, x, flag: inner + x, 20))


def doubling_calls(levels):
    body = '<domain: "f", opset_import: ["": 18, "f": 1]> f{} (a) => (c) {{ {} }}'
    bodies = [body.format(i, f"b = f.f{i + 1}(a) c = f.f{i + 1}(b)") for i in range(levels)]
    last = body.format(levels, "c = Neg(a)")
    return "(float[2] x) => (float y) { y = f.f0(x) }" + "".join(bodies) + last


VAST = {
    "the model has 3,221,225,471 nodes": doubling_calls(30),
    "1,000 axes": f"(float[{','.join('1' * 1000)}] x) => (float y) {{ y = Neg(x) }}",
    "100,000,000 entries": "(int64[100000000] s) => (float y) { y = ConstantOfShape(s) }",
    "200,000,000 entries": "(float[200000000] x) => (float y) { y = SplitToSequence(x) }",
}


@pytest.mark.skipif(sys.platform != "linux", reason="reads the size of the process in /proc")
def test_a_small_file_that_stands_for_a_vast_model_is_refused_in_little_memory(python, tmp_path):
    script = """
import resource, sys, treadle, treadle.driver.model, treadle.frontend.onnx
cap = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + (256 << 20)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for path in sys.argv[1:]:
    try:
        treadle.compile(path)
    except treadle.Error as error:
        print(error)
"""
    paths = [tmp_path / f"{number}.onnx" for number in range(len(VAST))]
    for text, path in zip(VAST.values(), paths, strict=True):
        onnx.save(from_text(text), path)
    for expected, message in zip(VAST, python(script, *paths).splitlines(), strict=True):
        assert expected in message


@pytest.mark.parametrize(
    ("side", "nodes", "is_folded"),
    [
        (100, "a = ConstantOfShape(s) y = MatMul(a, a)", True),
        (2000, "a = ConstantOfShape(s) y = MatMul(a, a)", False),
        (10**6, "y = ConstantOfShape(s)", False),
        (10**6, "a = ConstantOfShape(s) y = ReduceMax(a)", False),
    ],
)
def test_folding_leaves_what_is_vast_to_run_time(side, nodes, is_folded):
    source = from_text(f"() => (float y) <int64[2] s = {{{side}, {side}}}> {{ {nodes} }}")
    folded = relax.transform.FoldConstant()(import_source(source, {}))["main"]
    assert (not find(relax.Call, folded)) == is_folded


@pytest.mark.parametrize(("start", "kind"), [("Shape", "float[n, m]"), ("Identity", "int64[2]")])
def test_repeated_squaring_is_not_multiplied_out(start, kind):
    steps = " ".join(f"b{i} = Add(a{i}, one) a{i + 1} = Mul(a{i}, b{i})" for i in range(14))
    text = f"({kind} x) => (int64[2] a14) <int64 one = {{1}}> {{ a0 = {start}(x) {steps} }}"
    expected = np.int64([2, 3])
    result = treadle.compile(from_text(text))(np.ones((2, 3), "f") if "n, m" in kind else expected)
    for _ in range(14):
        expected = expected * (expected + 1)
    assert result.tolist() == expected.tolist()
