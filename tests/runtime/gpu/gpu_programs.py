"""A module with each kind of function that the runtime must call."""

import numpy as np
from tvm.script import ir as I
from tvm.script import relax as R
from tvm.script import tir as T

TABLE = np.float32([10, 20, 30, 40, 50])


@I.ir_module
class Program:
    @T.prim_func
    def add(a: T.handle, b: T.handle, c: T.handle):
        n = T.int64()
        A, B, C = T.match_buffer(a, (n,)), T.match_buffer(b, (n,)), T.match_buffer(c, (n,))
        for block in T.thread_binding((n + 31) // 32, "blockIdx.x"):
            for thread in T.thread_binding(T.int64(32), "threadIdx.x"):
                if block * 32 + thread < n:
                    C[block * 32 + thread] = A[block * 32 + thread] + B[block * 32 + thread]

    @T.prim_func
    def scale(a: T.handle, factor: T.float32, term: T.int32):
        n = T.int64()
        A = T.match_buffer(a, (n,))
        for i in T.thread_binding(n, "threadIdx.x"):
            A[i] = A[i] * factor + T.Cast("float32", term)

    @T.prim_func
    def rotate(A: T.Buffer((64,)), B: T.Buffer((64,))):
        for _ in T.thread_binding(1, "blockIdx.x"):
            with T.block("tile"):
                held = T.alloc_buffer((64,), scope="shared")
                for i in T.thread_binding(16, "threadIdx.x"):
                    for lane in T.vectorized(4):
                        held[i * 4 + lane] = A[i * 4 + lane]
                for i in T.thread_binding(16, "threadIdx.x"):
                    for lane in T.vectorized(4):
                        B[i * 4 + lane] = held[(i + 1) % 16 * 4 + lane]

    @R.function
    def main(x: R.Tensor(("n",), "float32"), y: R.Tensor(("n",), "float32")):
        """2x + 3y, through two intermediates."""
        n = T.int64()
        total = R.call_tir(Program.add, (x, y), R.Tensor((n,), "float32"))
        twice = R.call_tir(Program.add, (total, total), R.Tensor((n,), "float32"))
        return R.call_tir(Program.add, (twice, y), R.Tensor((n,), "float32"))

    @R.function
    def look_up(indices: R.Tensor(("n",), "int64")):
        return R.take(R.const(TABLE), indices, axis=0)

    @R.function
    def doubled_if(flag: R.Tensor((), "bool"), x: R.Tensor((3,), "float32")):
        if flag:  # noqa: SIM108
            y = R.call_tir(Program.add, (x, x), R.Tensor((3,), "float32"))
        else:
            y = x
        return y


def pair(count, seed=0):
    """Whole numbers, whose sums are exact."""
    return np.random.default_rng(seed).integers(-99, 99, (2, count)).astype("float32")
