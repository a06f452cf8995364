"""Kernels call each other, the C library, Python and LLVM; and a bad call is an error."""

import ctypes
import math

import numpy as np
import pytest
from tvm.contrib import clang
from tvm.script import ir as I
from tvm.script import tir as T

import treadle
import tvm


def statement(line, parameters='A: T.Buffer(4, "float32")'):
    return tvm.script.from_source(f"@T.prim_func\ndef main({parameters}):\n    {line}")


def test_kernels_pass_pointers_and_return_values():
    @I.ir_module
    class Module:
        @T.prim_func
        def main(A: T.Buffer((3, 4), "float32"), sums: T.Buffer(3, "float32")):
            for i in T.parallel(3):
                sums[i] = Module.total(T.address_of(A[i, 0]), i + 2)

        @T.prim_func(private=True)
        def total(data: T.handle("float32"), count: T.int64) -> T.float32:
            row = T.decl_buffer([count], "float32", data=data)
            result = T.decl_buffer([], "float32")
            result[()] = 0.0
            for j in range(count):
                result[()] += row[j]
            return result[()]

    a, sums = np.arange(12, dtype="f").reshape(3, 4), np.zeros(3, "f")
    tvm.compile(Module)["main"](a, sums)
    assert sums.tolist() == [1, 15, 38]


def test_a_kernel_may_call_itself_and_its_failure_comes_back():
    @I.ir_module
    class Module:
        @T.prim_func
        def factorial(n: T.int64) -> T.int64:
            assert n != 30, "100% too large"
            if n <= 1:
                return T.int64(1)
            return n * T.call_extern("int64", "factorial", n - 1)

    run = tvm.compile(Module)
    assert run(20) == math.factorial(20)
    with pytest.raises(treadle.Error, match="100% too large"):
        run(33)


def test_a_handle_is_an_array_an_address_or_none():
    @T.prim_func
    def first(data: T.handle("int32")) -> T.int32:
        if T.isnullptr(data):
            return -1
        A = T.decl_buffer([1], "int32", data=data)
        return A[0]

    run, a = tvm.compile(first), np.array([7, 8, 9], "int32")
    given = a, tvm.runtime.tensor(a), a.ctypes.data + 4, ctypes.c_void_p(a.ctypes.data + 8), None
    assert list(map(run, given)) == [7, 7, 8, 9, -1]
    with pytest.raises(treadle.Error, match="contiguous array"):
        run(a[::2])


@pytest.mark.parametrize(
    "line",
    [
        'T.call_extern("handle", "memset", A.data, 0, T.int64(16))',
        'T.call_extern("handle", "memset", A.access_ptr("w"), 0, T.int64(16))',
        'p = T.address_of(A[0]); T.call_extern("handle", "memset", p, 0, T.int64(16))',
        "with T.block(): V = T.match_buffer(A[0:4], 4); V[0:4] = T.Broadcast(0.0, 4)",
    ],
)
def test_a_write_through_a_pointer_or_a_view_never_goes_to_a_copy(line):
    run, a = tvm.compile(statement(line)), np.ones(8, "f")
    with pytest.raises(treadle.Error, match="must be contiguous and writable"):
        run(a[::2])
    run(a[:4])
    assert a.tolist() == [0] * 4 + [1] * 4


@pytest.mark.only_on("linux", "darwin")  # Windows exports no `snprintf`
def test_the_c_library_with_variable_arguments():
    @T.prim_func
    def show(text: T.Buffer(32, "uint8"), x: T.float32, k: T.int8):
        root = T.call_pure_extern("float32", "cbrtf", x)
        T.call_extern("int32", "snprintf", text.data, T.int64(32), "%.1f %d", root, k)

    text = np.zeros(32, "uint8")
    tvm.compile(show)(text, 27.0, -3)
    assert text.tobytes().rstrip(b"\0") == b"3.0 -3"


def test_python_is_called_and_its_exception_comes_back():
    @tvm.register_global_func("test.scale", override=True)
    def scale(tensor, factor):
        tensor.copyfrom(tensor.numpy() * (1 / factor))
        return 5

    run = tvm.compile(statement('A[0] = T.call_packed("test.scale", A, T.Cast("int32", A[0]))'))
    a = np.array([2, 4, 6, 8], "f")
    run(a)
    assert a.tolist() == [5, 2, 3, 4]
    with pytest.raises(ZeroDivisionError):
        run(np.zeros(4, "f"))


def test_imported_llvm_and_an_intrinsic():
    source = "define i32 @twice(i32 %x) {\n %y = shl i32 %x, 1\n ret i32 %y\n}"

    @T.prim_func
    def func(A: T.Buffer(2, "int32")):
        for i in T.serial(2, annotations={"pragma_import_llvm": source}):
            doubled = T.call_pure_extern("int32", "twice", A[i])
            A[i] = T.call_llvm_pure_intrin("int32", "llvm.bswap", doubled)

    a = np.array([1, 128], "int32")
    tvm.compile(func)(a)
    assert a.tolist() == [2 << 24, 1 << 16]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('A[0] = T.call_llvm_pure_intrin("float32", "llvm.nothing", A[1])', "LLVM refuses"),
        ('A[0] = T.call_extern("float32", "no_such_function")', "cannot be loaded"),
        ('A[0] = T.call_extern("float32", "sinf", T.float16(1))', "C has no float16"),
        ('T.call_packed("test.unregistered")', "test.unregistered"),
        ('T.tvm_storage_sync("shared")', "no CPU code for tvm_storage_sync"),
        ('for i in T.thread_binding(4, "threadIdx.x"): A[i] = 0.0', "GPU thread"),
        ('A[0] = T.Cast("float32", T.Cast("float8_e5m2", A[1]))', "float8_e5m2"),
    ],
)
def test_what_cannot_run_is_an_error(line, message):
    with pytest.raises(treadle.Error, match=message):
        tvm.compile(statement(line))(np.zeros(4, "f"))


def test_an_instruction_that_the_target_lacks_does_not_end_the_process():
    call = 'T.call_llvm_pure_intrin("int32", "llvm.x86.bmi.pext.32", A[1], A[2])'
    func = statement(f"A[0] = {call}", 'A: T.Buffer(4, "int32")')
    with pytest.raises(treadle.Error, match="has the instructions"):
        tvm.compile(func, "llvm -mtriple=x86_64-linux-gnu -mcpu=x86-64")


def test_a_call_with_the_wrong_arguments_is_refused():
    @I.ir_module
    class Module:
        @T.prim_func
        def main(A: T.Buffer(1, "float32")):
            Module.callee(A[0])

        @T.prim_func(private=True)
        def callee(data: T.handle):
            T.evaluate(0)

    with pytest.raises(treadle.Error, match="data of callee is handle, but is given float32"):
        tvm.compile(Module)


def test_clang_is_optional(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert clang.find_clang(required=False) == []
    with pytest.raises(treadle.Error, match="clang on the PATH"):
        clang.create_llvm("int f() { return 0; }")
