import pytest
from tvm.script import tir as T

from treadle.target import Cpu, Target


@pytest.fixture
def cpu():
    return Cpu.of(Target("cpu"))


@pytest.fixture
def matmul():
    """Its rows are symbolic."""

    @T.prim_func(private=True)
    def matmul(a: T.handle, B: T.Buffer((T.int64(24), T.int64(40)), "float32"), c: T.handle):
        n = T.int64()
        A = T.match_buffer(a, (n, T.int64(24)), "float32")
        C = T.match_buffer(c, (n, T.int64(40)), "float32")
        for i, j, k in T.grid(n, T.int64(40), T.int64(24)):
            with T.block("C"):
                vi, vj, vk = T.axis.remap("SSR", [i, j, k])
                with T.init():
                    C[vi, vj] = T.float32(0)
                C[vi, vj] = C[vi, vj] + A[vi, vk] * B[vk, vj]

    return matmul
