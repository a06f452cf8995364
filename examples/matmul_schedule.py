"""Take a naive matmul to a fast one, one schedule step at a time.

    python examples/matmul_schedule.py [SIZE]

Each stage is compiled, checked against NumPy and timed. The result never changes: a step that
might change it is refused.
"""

import sys
import timeit

import numpy as np
from tvm.script import tir as T

import tvm
from treadle.target import Cpu


def matmul(m, k, n):
    """The definition. A block says what is computed; the loops around it say in which order."""

    @T.prim_func
    def main(
        A: T.Buffer((m, k), "float32"),
        B: T.Buffer((k, n), "float32"),
        C: T.Buffer((m, n), "float32"),
    ):
        T.func_attr({"tir.is_scheduled": True})  # or else the default rules would make it fast
        for i, j, r in T.grid(m, n, k):
            with T.block("C"):
                vi, vj, vr = T.axis.remap("SSR", [i, j, r])
                with T.init():
                    C[vi, vj] = 0.0
                C[vi, vj] += A[vi, vr] * B[vr, vj]

    return main


def register_tile(target):
    """The lanes of a vector, and the rows and vectors of a tile that fills the registers.

    Beside the tile there must be room for one row of B and one element of A: AVX2 has 16
    registers, for 6×2 vectors, and AVX-512 has 32, for 6×4.
    """
    cpu = Cpu.of(tvm.target.Target(target))
    return cpu.vector_bytes // 4, 6, cpu.vector_registers // 8


def stages(sch, lanes, rows, vectors):
    """Take the steps, and yield the name of each stage as it is reached."""
    yield "naive"

    # Compute C a small tile at a time, with the sum outside the tile. Each element of A or B that
    # is loaded then serves a whole row or column of it. The extents need not divide.
    block = sch.get_block("C")
    i, j, r = sch.get_loops(block)
    tiles, row = sch.split(i, [None, rows])
    panels, vector, lane = sch.split(j, [None, vectors, lanes])
    sch.reorder(panels, tiles, r, row, vector, lane)
    yield "tiled"

    # Sum into a buffer of the tile's size, and copy that to C when it is finished. Once its loops
    # are unrolled and vectorised, each vector of that buffer is a register.
    write_back = sch.cache_write(block, 0, "local")
    sch.reverse_compute_at(write_back, tiles)
    *_, written_row, written_column = sch.get_loops(write_back)
    clear = sch.decompose_reduction(block, r)  # so the inner loop need not ask if it is the first
    for *unrolled, vectorised in (
        sch.get_loops(clear)[2:],
        [row, vector, lane],
        [written_row, *sch.split(written_column, [None, lanes])],
    ):
        for loop in unrolled:
            sch.unroll(loop)
        sch.vectorize(vectorised)
    sch.unroll(sch.split(r, [None, 4])[1])
    yield "in registers"

    # All the tiles of a panel read the same columns of B, whose rows lie far apart and so evict
    # each other from the cache. Copy them side by side, once for each panel.
    panel = sch.cache_read(block, "B", "local")
    sch.compute_at(panel, panels)
    sch.vectorize(sch.split(sch.get_loops(panel)[-1], [None, lanes])[1])
    yield "packed"

    # Panels write different columns of C, and each has its own copy of B: they can run at once.
    sch.parallel(panels)
    yield "parallel"


def main(size=512):
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((2, size, size), np.float32)
    c, expected = np.empty_like(a), a.astype(np.float64) @ b
    sch = tvm.tir.Schedule(matmul(size, size, size))
    for stage in stages(sch, *register_tile("cpu")):
        kernel = tvm.compile(sch.mod)
        c.fill(np.nan)
        seconds = min(timeit.repeat(lambda run=kernel: run(a, b, c), number=1, repeat=3))
        np.testing.assert_allclose(c, expected, atol=1e-3)
        print(f"{stage:14}{2 * size**3 / seconds / 1e9:8.1f} GFLOP/s")
    print(f"\n{sch.trace}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
