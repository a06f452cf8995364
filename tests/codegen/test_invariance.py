"""What the emitter hoists and shares by itself, in kernels that get only a few of LLVM's passes."""

import numpy as np
import pytest
from tvm.script import tir as T

import treadle
import tvm
from treadle.codegen.llvm.statements import emit_module
from treadle.lowering import lower
from treadle.target import Cpu, Target

SCHEDULED = {"tir.is_scheduled": True, "tir.noalias": True}


def unit_of(kernel):
    return emit_module({"main": lower(kernel)}, Cpu.of(Target("cpu")))


def run(kernel, *arguments):
    tvm.compile(tvm.IRModule({"main": kernel}))["main"](*arguments)


def test_invariant_loads_and_arithmetic_come_ahead_of_the_loop():
    @T.prim_func(private=True)
    def scaled(x: T.Buffer(9, "float32"), s: T.Buffer(1, "float32"), y: T.Buffer(9, "float32")):
        T.func_attr(SCHEDULED)
        for i in range(9):
            y[i] = x[i] * x[i] + T.sqrt(s[0])

    unit = unit_of(scaled)
    ahead, body = unit.text.split("phi i64")
    assert unit.is_tidy
    assert (ahead.count("load"), ahead.count("sqrt"), body.count("load")) == (1, 1, 1)
    run(scaled, np.arange(9, dtype="float32"), np.float32([4]), y := np.zeros(9, "float32"))
    assert y.tolist() == [i * i + 2 for i in range(9)]


@pytest.mark.parametrize("kind", [T.serial, T.parallel, T.unroll])
def test_a_load_is_repeated_after_a_store(kind):
    @T.prim_func(private=True)
    def counts(a: T.Buffer(4, "int32"), b: T.Buffer(9, "int32")):
        T.func_attr(SCHEDULED)
        b[0] = a[1]
        for i in kind(4):
            a[i] = i + 10
        b[1] = a[1]
        for i in range(3):
            b[2 + i] = a[1]
            if i == 1:
                a[i] = 20
            b[5 + i] = a[1]
        for i in T.vectorized(4):
            if i < b[0]:
                a[i] = 30
        b[8] = a[1]

    run(counts, np.int32([0, 2, 0, 0]), b := np.zeros(9, "int32"))
    assert b.tolist() == [2, 11, 11, 11, 20, 11, 20, 20, 30]


def test_a_load_stays_behind_its_guard_its_check_and_its_empty_loop():
    @T.prim_func(private=True)
    def far(a: T.Buffer(4, "int32"), at: T.int64, count: T.int64, y: T.Buffer(4, "int32")):
        T.func_attr(SCHEDULED)
        for i in range(4):
            if at + i < 4:
                y[i] = a[at]
        for i in range(count):
            y[i] = a[at] + 1
        for i in range(4):
            assert at + i < 8, "too far"
            y[i] = a[at] + 2

    with pytest.raises(treadle.Error, match="too far"):
        run(far, np.zeros(4, "int32"), 1 << 44, 0, np.zeros(4, "int32"))


def test_a_sum_in_memory_gets_the_standard_pipeline():
    @T.prim_func(private=True)
    def total(x: T.Buffer((4, 9), "int32"), y: T.Buffer(4, "int32")):
        T.func_attr(SCHEDULED)
        for i, k in T.grid(4, 9):
            y[i] = y[i] * 3 + x[i, k]

    assert not unit_of(total).is_tidy


@pytest.mark.parametrize("shift", [-7, 0, 1 << 62])
@pytest.mark.parametrize("divisor", [-3, 0, 1, 5])
def test_divisions_of_indices_are_those_of_any_integers(shift, divisor):
    @T.prim_func(private=True)
    def divide(s: T.Buffer(1, "int64"), d: T.int64, handle: T.handle):
        T.func_attr(SCHEDULED)
        n = T.int64(is_size_var=True)
        y = T.match_buffer(handle, (n, 5), "int64")
        for i in range(n):
            y[i, 0] = i // n + i % n
            y[i, 1] = (i + s[0]) // n
            y[i, 2] = i // d
            y[i, 3] = T.max(s[0], 0) * 2 // n
            y[i, 4] = (i + 1) * T.int64(1 << 62) % n

    run(divide, np.int64([shift]), divisor, y := np.zeros((3, 5), "int64"))
    i = np.arange(3)
    with np.errstate(all="ignore"):
        doubled = np.full(3, max(shift, 0)) * 2
        expected = [i, (i + shift) // 3, i // divisor, doubled // 3, (i + 1) * (1 << 62) % 3]
    assert y.T.tolist() == np.array(expected).tolist()
