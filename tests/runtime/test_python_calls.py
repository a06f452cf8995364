"""Programs that call Python, and Python that drives the machine."""

import numpy as np
import pytest
from tvm.script import ir as I
from tvm.script import relax as R
from tvm.script import tir as T

import treadle
import tvm
from treadle.runtime import registry
from tvm import relax


@pytest.fixture
def register(monkeypatch):
    return lambda name, function: monkeypatch.setitem(registry._FUNCTIONS, name, function)


def machine(mod):
    return relax.VirtualMachine(tvm.compile(mod), tvm.cpu())


@I.ir_module
class Calls:
    @R.function(pure=False)
    def main(x: R.Tensor(("n",), "float32")):
        n = T.int64()
        y = R.call_packed("test.f", x * x, sinfo_args=R.Tensor((n,), "float32"))
        return y + x

    @R.function
    def filled(x: R.Tensor(("n",), "float32")):
        n = T.int64()
        return R.call_dps_packed("test.f", (x,), [R.Tensor((n + 1,), "int8"), R.Tensor((), "bool")])

    @R.function(pure=False)
    def literals():
        _ = R.call_packed("test.f", 1, 2.5, "a", R.dtype("int8"), R.shape([2]), (R.const(3),))
        return R.null_value()

    @R.function
    def unused(x: R.Tensor, callback: R.Callable([R.Tensor], R.Object)):
        _ = callback(x)
        _ = R.call_pure_packed("test.f", x)
        return x


@pytest.fixture(scope="module")
def vm():
    return machine(Calls)


X = np.float32([1, 2, 3])


def test_a_function_is_found_when_it_is_called(vm, register):
    with pytest.raises(treadle.Error, match=r"no function is registered as 'test\.f'"):
        vm["main"](X)
    register("test.f", lambda squares: -squares.numpy())
    assert vm["main"](X).numpy().tolist() == [0, -2, -6]


def test_an_exception_reaches_the_caller_as_it_was_raised(vm, register):
    error = ZeroDivisionError("mine")

    def fail(squares):
        raise error

    register("test.f", fail)
    with pytest.raises(ZeroDivisionError) as caught:
        vm["main"](X)
    assert caught.value is error


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (None, "'y': expected an array, got NoneType"),
        (X[:2], "axis 0 of 'y' must be 3"),
        (X.astype("int8"), "'y' must be float32, but is int8"),
        (X[None], "'y' must have rank 1"),
    ],
)
def test_no_kernel_trusts_what_python_returns(vm, register, result, message):
    register("test.f", lambda squares: result)
    with pytest.raises(treadle.Error, match=message):
        vm["main"](X)


def test_a_callback_may_enter_the_machine_again(vm, register):
    register("test.f", lambda y: y if y.numpy()[0] > 4 else vm["main"](y))
    assert vm["main"](np.float32([2])).numpy() == 16 + 4 + 2


def test_a_model_does_not_hand_out_what_python_has_kept(register):
    @R.function(pure=False)
    def main():
        return R.call_packed("test.f", sinfo_args=R.Tensor((3,), "float32"))

    kept = X.copy()
    register("test.f", lambda: kept)
    treadle.compile(main)()[:] = 0
    assert kept.tolist() == [1, 2, 3]


def test_outputs_are_allocated_and_passed_last(vm, register):
    def fill(x, counts, flag):
        counts.copyfrom(np.arange(4))
        flag.copyfrom(x.numpy().sum() == 6)

    register("test.f", fill)
    assert [y.numpy().tolist() for y in vm["filled"](X)] == [[0, 1, 2, 3], True]


def test_literals_arrive_as_python_values_and_constants_as_copies(vm, register):
    seen = []

    def spoil(*values):
        *plain, (constant,) = values
        seen.append([*plain, constant.numpy()])
        constant.copyfrom(0)

    register("test.f", spoil)
    assert [vm["literals"](), vm["literals"]()] == [None, None]
    assert seen == [[1, 2.5, "a", "int8", (2,), 3]] * 2


def test_a_call_whose_result_is_unused_still_runs(vm, register):
    seen = []
    register("test.f", lambda x: seen.append("registered"))
    vm["unused"](X, lambda x: seen.append("callback"))
    assert seen == ["callback", "registered"]


def test_dlpack_goes_in_and_out_without_a_copy(vm, register):
    register("test.f", lambda x: None)
    assert np.shares_memory(np.from_dlpack(vm["unused"](tvm.runtime.from_dlpack(X), id)), X)


def test_print_and_assert_run_in_order(capsys):
    @R.function(pure=False)
    def main(x: R.Tensor(("n",), "int32")):
        n = T.int64()
        R.print(x + x, R.shape([n]), format="{} in {}")
        R.assert_op(R.prim_value(n < 2), [x], format="too long: {}")
        R.print(R.str("done"))
        return x

    with pytest.raises(AssertionError, match=r"too long: \[1 2\]"):
        machine(main)(np.int32([1, 2]))
    assert capsys.readouterr().out == "[2 4] in (2,)\n"


def test_stateful_calls(register, tmp_path):
    register("test.f", lambda squares: squares)
    tvm.compile(Calls).export_library(tmp_path / "calls.so")
    vm = relax.VirtualMachine(tvm.runtime.load_module(tmp_path / "calls.so"), tvm.cpu())
    for step, message in (vm.invoke_stateful, "call set_input"), (vm.get_outputs, "call invoke"):
        with pytest.raises(treadle.Error, match=message):
            step("main")
    with pytest.raises(treadle.Error, match="main has no parameter 'y'"):
        vm.set_input("main", y=X)
    with pytest.raises(treadle.Error, match=r"main takes the arguments \(x\), but 2 were given"):
        vm.set_input("main", X, x=X)
    vm.set_input("main", x=X)
    vm["invoke_stateful"]("main")
    vm.save_function("main", "again", X)
    vm.save_function("main", "silent", X, include_return=False)
    assert vm.get_outputs("main").numpy().tolist() == vm["again"]().numpy().tolist() == [2, 6, 12]
    assert vm["silent"]() is None


def test_equal_results_are_still_separate_objects():
    @R.function
    def main(shape: R.Shape(["n"])):
        n = T.int64()
        with R.dataflow():
            a = R.zeros((n,), "float32")
            b = R.zeros((n,), "float32")
            keys = R.call_pure_packed("vm.builtin.attention_kv_cache_create", a, shape, 0)
            values = R.call_pure_packed("vm.builtin.attention_kv_cache_create", a, shape, 0)
            R.output(a, b, keys, values)
        return a, b, keys, values

    a, b, keys, values = machine(main)((2,))
    assert not np.shares_memory(a.array, b.array)
    assert keys is not values
