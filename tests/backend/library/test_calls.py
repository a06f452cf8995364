"""What an exported library computes, and how it fails."""

import ctypes
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from tvm.script import ir as I
from tvm.script import relax as R
from tvm.script import tir as T

import treadle
from treadle.backend import link
from treadle.passes import LegalizeOps
from treadle.target import Cpu, Target

RANDOM = np.random.default_rng(0)
TABLE, WEIGHT = (RANDOM.standard_normal(shape, "float32") for shape in [(11, 64), (64, 96)])


@pytest.fixture(scope="module")
def encoder(parse, export):
    model = parse("""(int64[b, n] ids, float[b, n, 1] mask) => (float[b, n, 96] y) {
        [lookup] rows = Gather(table, ids)  hidden = MatMul(rows, weight)  y = Mul(hidden, mask)
    }""")
    for name, array in ("table", TABLE), ("weight", WEIGHT):
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return export(model)


def inputs(batch=2, length=5):
    return RANDOM.integers(0, 11, (batch, length)), RANDOM.random((batch, length, 1), "float32")


def assert_encodes(encoder, ids, mask):
    expected = TABLE[ids].astype("float64") @ WEIGHT * mask
    np.testing.assert_allclose(encoder(ids, mask)[0], expected, atol=1e-4)


def test_one_library_serves_every_size_and_any_strides(encoder):
    assert (encoder.inputs, encoder.outputs) == (["ids", "mask"], ["y"])
    for batch, length in (1, 1), (3, 200), (0, 4), (2, 7):
        assert_encodes(encoder, *inputs(batch, length))
    ids, mask = inputs(4, 4)
    assert_encodes(encoder, ids.T, mask[::-1])
    assert_encodes(encoder, np.broadcast_to(ids[0, ::2], (4, 2)), mask[:, 1:3])


def test_threads_call_at_once(encoder):
    encoder.call("set_num_threads", 3)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda x: assert_encodes(encoder, *x), [inputs(3, n) for n in range(200)]))
    with pytest.raises(RuntimeError, match="from 1 to 256"):
        encoder.call("set_num_threads", 0)


def extents(*numbers):
    return (ctypes.c_int64 * len(numbers))(*numbers)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bits": 32}, "input 'ids' must be int64, but is int32"),
        ({"lanes": 4}, "input 'ids' must be int64, but is int64x4"),
        ({"code": 200}, "but is DLPack's type 200 of 64 bits"),
        ({"ndim": -1}, "input 'ids' must have 2 axes, but has -1"),
        ({"device_type": 2}, "input 'ids' must be on the CPU"),
        ({"data": 0}, "the data of input 'ids' is null"),
        ({"shape": None}, "the shape of input 'ids' is null"),
        ({"shape": extents(2, -5)}, "axis 1 of input 'ids' has the negative extent -5"),
        ({"shape": extents(2**40, 2**40)}, "input 'ids' is too large"),
        ({"shape": extents(2**22, 2**22), "strides": extents(0, 0)}, "not enough memory"),
        ({"shape": extents(2, 4)}, "axis 1 of input 'mask'"),
    ],
)
def test_a_bad_input_is_a_message(encoder, changes, message):
    ids, mask = inputs()
    tensor = encoder.describe(ids)
    for name, value in changes.items():
        setattr(tensor, name, value)
    with pytest.raises(RuntimeError, match=re.escape(message)):
        encoder(tensor, mask)
    assert_encodes(encoder, ids, mask)


def test_a_kernel_s_failure_names_its_node_and_value(encoder):
    ids, mask = inputs()
    with pytest.raises(RuntimeError, match=r"'lookup'.*between -11 and 10, but is 99"):
        encoder(ids * 0 + 99, mask)
    with pytest.raises(RuntimeError, match="null"):
        encoder.call("run", None, None)


@pytest.fixture(scope="module")
def winding(parse, export):
    return export(
        parse("""(float[n] x, bool flag, int64 times) => (
            float[n] total, float[?, n] steps, int64[1, ?] at, float[n] same, float[n] again,
            float[2] fixed, bool[n] signs) {
        start = If(flag) <then_branch = yes () => (float[n] a) { a = Neg(x) },
                          else_branch = no () => (float[n] b) { b = Identity(x) }>
        total, steps = Loop(times, "", start) <body = step (int64 i, bool on, float[n] v)
            => (bool more, float[n] next, float[n] seen) {
            more = Identity(on)  next = Add(v, x)  seen = Identity(v) }>
        at = NonZero(x)  same = Identity(x)  again = Identity(total)
        fixed = Constant<value = float[2] {2, 3}>()  signs = Cast<to = 9>(x)
    }""")
    )


@pytest.mark.parametrize(("flag", "times"), [(True, 5), (False, 0), (False, 1000), (True, 1)])
def test_branches_loops_and_computed_shapes(winding, flag, times):
    x = np.float32([1, 0, -2])
    steps = (-x if flag else x) + np.arange(times + 1, dtype="float32")[:, None] * x
    expected = steps[-1], steps[:-1], [[0, 2]], x, steps[-1], np.float32([2, 3]), x != 0
    for actual, wanted in zip(winding(x, np.array(flag), np.array(times)), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted, strict=True)
    assert x.tolist() == [1, 0, -2]


def test_memory_stays_flat_and_a_fork_works(winding, encoder, python):
    script = """
import ctypes, os, runpy, sys, warnings, numpy as np
warnings.simplefilter("ignore", DeprecationWarning)
winding, encoder = (runpy.run_path(sys.argv[1])["Library"](path, "model") for path in sys.argv[2:])
def resident():
    return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE")
def calls(count):
    for n in range(count):
        winding(np.ones(1000 + n, "f"), np.array(True), np.array(9))
        try:
            encoder(np.full((4, 64), 99), np.ones((4, 64, 1), "f"))
        except RuntimeError:
            pass
    return resident()
before = calls(20)
print(calls(200) - before < 2 << 20)
feed = np.ones((4, 64), "int64"), np.ones((4, 64, 1), "f")
expected = encoder(*feed)
if not os.fork():
    is_right = np.array_equal(encoder(*feed), expected)
    os._exit(len(os.listdir("/proc/self/task")) if is_right else 0)
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    conftest = __file__.replace("test_calls", "conftest")
    printed = python(script, conftest, winding.path, encoder.path, TREADLE_NUM_THREADS="2")
    assert printed.split() == ["True", "2"]


@I.ir_module
class Recursive:
    @R.function(private=True)
    def count(left: R.Prim(value="n"), x: R.Tensor((), "int64")) -> R.Tensor((), "int64"):
        n = T.int64()
        if R.prim_value(n == 0):
            y = x
        else:
            z = Recursive.count(R.prim_value(n - 1), x)
            y = R.add(z, R.const(1, "int64"))
        return y

    @R.function
    def main(pair: R.Tuple(R.Tensor((1,), "int64"), R.Tensor((), "int64"))):
        n = T.int64()
        _ = R.match_cast(R.tensor_to_shape(pair[0]), R.Shape([n]))
        base = pair[1]

        @R.function
        def scaled(v: R.Tensor((), "int64")) -> R.Tensor((), "int64"):
            return R.multiply(v, base)

        total = Recursive.count(R.prim_value(n), base)
        return (total, (scaled(total), Recursive.count(R.prim_value(2), base)))


def test_recursion_closures_and_nested_tuples(export):
    as_written = link(LegalizeOps(keep_views=True)(Recursive), Cpu.of(Target("cpu")))
    library = export(treadle.Model(as_written))
    assert library.inputs == ["pair[0]", "pair[1]"]
    assert library(np.array([100_000]), np.array(3)) == [100_003, 300_009, 5]
    with pytest.raises(RuntimeError, match="1048576 calls deep"):
        library(np.array([2**21]), np.array(3))
    with pytest.raises(RuntimeError, match="negative extent -1"):
        library(np.array([-1]), np.array(3))


def test_a_seeded_draw_goes_on_from_call_to_call(parse, export):
    model = treadle.compile(
        parse("(float[n] x) => (float[n] y) { y = RandomUniformLike<seed = 1.0>(x) }")
    )
    library, x = export(model), np.zeros(5, np.float32)
    first, second = library(x)[0], library(x)[0]
    assert not np.array_equal(first, second)
    np.testing.assert_array_equal([first, second], [model(x), model(x)])


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_quantised_weights(parse, export, quantize):
    source = parse("(float[n, 64] x) => (float[n, 96] y) { y = MatMul(x, weight) }")
    source.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHT, "weight"))
    model = treadle.compile(source, quantize=quantize)
    np.testing.assert_array_equal(export(model)(TABLE)[0], model(TABLE))


def test_bytes_are_viewed_as_words(parse, export):
    source = parse("(uint8[n, 64] x) => (int32[n, 96] y) { y = MatMulInteger(x, weight) }")
    weight, x = RANDOM.integers(-128, 128, (64, 96), "int8"), RANDOM.integers(0, 256, 321, "uint8")
    source.graph.initializer.append(onnx.numpy_helper.from_array(weight, "weight"))
    library = export(source)
    for rows in x[:320].reshape(5, 64), x[1:].reshape(5, 64), x[:320].reshape(64, 5).T:
        np.testing.assert_array_equal(library(rows)[0], rows.astype("int64") @ weight)
