"""Branches, calls, recursion, closures and data-dependent shapes."""

# ruff: noqa: SIM108 - in a script, `if` is Relax's

import sys
import tracemalloc

import numpy as np
import pytest
from tvm.script import ir as I
from tvm.script import relax as R
from tvm.script import tir as T

import treadle
import tvm
from treadle.backend import link
from treadle.passes import LegalizeOps
from treadle.runtime import interpreter
from treadle.target import Cpu, Target
from tvm import relax


def floats(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype("float32")


@pytest.fixture(params=["default pipeline", "as written"])
def build(request):
    """The pipeline inlines and lifts functions, and the back end must not depend on that."""
    if request.param == "default pipeline":
        return lambda mod: treadle.compile(mod, cache=False)
    return lambda mod: treadle.Model(link(LegalizeOps(keep_views=True)(mod), Cpu.of(Target("cpu"))))


@I.ir_module
class Branches:
    @R.function
    def main(flag: R.Tensor((), "bool"), x: R.Tensor(("n", 3), "float32")):
        n = T.int64()
        y = R.multiply(x, x)
        if flag:
            z = R.add(y, x)
        else:
            if R.prim_value(n % 2 == 0):
                w = R.negative(y)
            else:
                w = x
            z = w
        return R.add(z, y), R.shape([n * 2])


def test_branches_see_the_tensors_and_sizes_before_them(build):
    model = build(Branches)
    for flag, n in [(True, 2), (False, 2), (False, 5), (True, 0)]:
        x = floats(n, 3).astype("float64")
        z = x * x + x if flag else -x * x if n % 2 == 0 else x
        result, shape = model(np.array(flag), x.astype("float32"))
        np.testing.assert_allclose(result, z + x * x, atol=1e-5)
        assert shape == (2 * n,)


@I.ir_module
class Positives:
    @T.prim_func(private=True)
    def count(a: T.handle, total: T.Buffer((1,), "int64")):
        n = T.int64()
        x = T.match_buffer(a, (n,), "float32")
        total[0] = T.int64(0)
        for i in range(n):
            total[0] = total[0] + T.Cast("int64", x[i] > T.float32(0))

    @T.prim_func(private=True)
    def gather(a: T.handle, b: T.handle):
        n, m = T.int64(), T.int64()
        x = T.match_buffer(a, (n,), "float32")
        y = T.match_buffer(b, (m,), "float32")
        at = T.decl_buffer((1,), "int64")
        at[0] = T.int64(0)
        for i in range(n):
            if x[i] > T.float32(0):
                y[at[0]] = x[i]
                at[0] = at[0] + T.int64(1)

    @R.function
    def main(x: R.Tensor(("n",), "float32")):
        kept = T.int64()
        with R.dataflow():
            y = R.add(x, x)
            total = R.call_tir(Positives.count, (y,), R.Tensor((1,), "int64"))
            _ = R.match_cast(R.tensor_to_shape(total), R.Shape([kept]))
            z = R.call_tir(Positives.gather, (y,), R.Tensor((kept,), "float32"))
            out = R.concat([z, x])
            R.output(out)
        return out


def test_a_kernel_can_compute_an_extent(build, tmp_path):
    build(Positives).save(tmp_path / "model")
    model = treadle.load(tmp_path / "model")
    assert model.outputs[0].shape == ("kept + n",)
    for x in floats(9), -np.ones(4, "float32"), floats(0):
        np.testing.assert_array_equal(model(x), np.concatenate([2 * x[x > 0], x]))


@I.ir_module
class Loop:
    @R.function(private=True)
    def loop(left: R.Tensor((), "int64"), x: R.Tensor(("n",), "float64")) -> R.Tensor(
        ("n",), "float64"
    ):
        if R.greater(left, R.const(0, "int64")):
            out = Loop.loop(left - R.const(1, "int64"), x + R.const(1, "float64"))
        else:
            out = x
        return out

    @R.function
    def main(count: R.Tensor((), "int64"), x: R.Tensor(("n",), "float64")):
        return Loop.loop(count, x)


def test_a_tail_call_takes_no_space(build, monkeypatch):
    model, x = build(Loop), np.zeros(1000)
    monkeypatch.setattr(interpreter, "MAX_DEPTH", 3)
    model(np.int64(1), x)
    tracemalloc.start()
    result = model(np.int64(300), x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(result, x + 300)
    assert peak < 10 * x.nbytes


@I.ir_module
class Triangle:
    @R.function
    def main(n: R.Tensor((), "int64")) -> R.Tensor((), "int64"):
        if R.equal(n, R.const(0, "int64")):
            out = R.const(0, "int64")
        else:
            out = n + Triangle.main(n - R.const(1, "int64"))
        return out


def test_recursion_has_a_stack_of_its_own(build, monkeypatch):
    model, n = build(Triangle), 2 * sys.getrecursionlimit()
    assert model(np.int64(n)) == n * (n + 1) // 2
    monkeypatch.setattr(interpreter, "MAX_DEPTH", 50)
    with pytest.raises(treadle.Error, match="main is called 50 calls deep"):
        model(np.int64(-1))
    assert model(np.int64(4)) == 10


@I.ir_module
class Local:
    @R.function
    def main(x: R.Tensor(("n",), "float32"), times: R.Tensor((), "int32")):
        n = T.int64()
        step = R.multiply(x, x)

        @R.function
        def repeat(left: R.Tensor((), "int32"), total: R.Tensor((n,), "float32")) -> R.Tensor(
            (n,), "float32"
        ):
            if R.greater(left, R.const(0)):
                out = repeat(left - R.const(1), total + step)
            else:
                out = total
            return out

        return repeat(times, x)


def test_a_local_function_captures_tensors_sizes_and_itself(build):
    x = floats(5)
    np.testing.assert_allclose(build(Local)(x, np.int32(3)), x + 3 * x * x, rtol=1e-5)


def test_a_closure_outlives_its_call():
    @I.ir_module
    class Module:
        @R.function
        def minus(x: R.Tensor((2,), "float32"), y: R.Tensor((2,), "float32")):
            return x - y

        @R.function
        def make(y: R.Tensor((2,), "float32")):
            return R.make_closure(Module.minus, (R.abs(y),))

        @R.function
        def use(f: R.Object, x: R.Tensor((2,), "float32")):
            return R.invoke_pure_closure(f, (x,), sinfo_args=R.Tensor((2,), "float32"))

    vm = relax.VirtualMachine(tvm.compile(Module), tvm.cpu())
    x, y = np.float32([5, 7]), np.float32([-1, 2])
    closure = vm["make"](y)
    assert closure(x).numpy().tolist() == vm["use"](closure, x).numpy().tolist() == [4, 5]
    with pytest.raises(treadle.Error, match="must be a function, but is of type str"):
        vm["use"]("minus", x)


def test_a_size_belongs_to_its_branch(build):
    @I.ir_module
    class Module:
        @R.function
        def main(flag: R.Prim("bool"), x: R.Tensor(dtype="float32")):
            n = T.int64()
            if flag:
                _ = R.match_cast(x, R.Tensor((n,), "float32"))
                size = R.shape([n])
            else:
                _ = R.match_cast(x, R.Tensor((2, n), "float32"))
                size = R.shape([n + 100])
            return size

    model = build(Module)
    assert model.inputs[1].shape == ("...",)
    assert [model(True, floats(3)), model(False, floats(2, 4))] == [(3,), (104,)]
    with pytest.raises(ValueError, match="must have ndim 1, but has ndim 2"):
        model(True, floats(2, 4))
    with pytest.raises(ValueError, match=r"axis 0 of .* must be 2, but is 3"):
        model(False, floats(3, 4))
