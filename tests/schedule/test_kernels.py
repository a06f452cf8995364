"""Whole schedules of the kind that the default rules make, run against NumPy."""

import programs
import pytest

from treadle import tir
from treadle.schedule import Schedule
from treadle.testing.schedules import verify_trace_roundtrip


def extents(sch, loops):
    return [sch.get(loop).extent for loop in loops]


def flatten_rows(sch, rank):
    """Make one axis of all the leading axes of C, and of the blocks that write and read it."""
    shape = sch.get(sch.get_block("C")).writes[0].buffer.shape

    def flat(*indices):
        row = indices[0]
        for index, size in zip(indices[1 : rank - 1], shape[1:-1], strict=True):
            row = row * size + index
        return [row, *indices[rank - 1 :]]

    sch.transform_layout("C", ("write", 0), flat)
    sch.transform_block_layout("C", flat)
    sch.transform_block_layout("Out", flat)


def tile(sch, block, epilogue):
    m, n, *reduction = sch.get_loops(block)
    mo, mi = sch.split(m, [None, 6])
    no, ni = sch.split(n, [None, 16])
    mc, mo = sch.split(mo, [None, 3])
    sch.reorder(mc, no, mo, *reduction, mi, ni)
    ko, ki = sch.split(reduction[-1], [None, 4])
    sch.reverse_compute_at(epilogue, mo)
    rows, lanes = sch.get_loops(epilogue)[-2:]
    sch.parallel(sch.fuse(mc, no))
    for loop in ki, mi, rows:
        sch.unroll(loop)
    for loop in ni, lanes:
        sch.vectorize(loop)
    sch.decompose_reduction(block, [*reduction[:-1], ko][0])
    return extents(sch, [rows, lanes])


CASES = [
    {"b": 1, "s": 1, "k": 1, "n": 1},
    {"b": 3, "s": 37, "k": 10, "n": 35},
    {"b": 2, "s": 18, "k": 8, "n": 32},
]


@pytest.mark.parametrize(
    "sizes",
    [("b", "s", 8, 32), ("b", "s", 10, 35), ("b", "s", "k", "n"), (1, 37, 7, 48), (2, 9, 4, 20)],
)
def test_dense_layer(sizes):
    program = programs.dense(*sizes)
    sch = Schedule(program.func)
    flatten_rows(sch, 3)
    assert tile(sch, "C", "Out") == [6, 16]
    program.check(sch, *CASES)
    verify_trace_roundtrip(sch, program.func, text_format="python")


@pytest.mark.parametrize("sizes", [("s", "k", "n"), (13, 7, 37)])
def test_matmul_through_a_cache_with_a_packed_operand(sizes):
    program = programs.matmul(*sizes)
    sch = Schedule(program.func)
    packed = sch.cache_read("C", 1, "global")
    sch.transform_layout(packed, ("write", 0), lambda k, n: (n // 16, k, n % 16), pad_value=0.0)
    assert tile(sch, sch.get_block("C"), sch.cache_write("C", 0, "local")) == [6, 16]
    sch.compute_at(packed, sch.get_loops("C_update")[0])
    sch.vectorize(sch.get_loops(packed)[-1])
    program.check(sch, *CASES)
    verify_trace_roundtrip(sch, program.func)


@pytest.mark.parametrize("sizes", [("b", 7, 5, 3, 32), ("b", "s", "k", 4, 20)])
def test_convolution(sizes):
    program = programs.convolution(*sizes)
    sch = Schedule(program.func)
    flatten_rows(sch, 4)
    assert tile(sch, "C", "Out") == [6, 16]
    sch.parallel(sch.fuse(*sch.get_loops("Pad")[:3]))
    program.check(sch, *CASES)


@pytest.mark.parametrize("rows_at_once", [False, True])
def test_attention_a_few_rows_at_a_time(rows_at_once):
    program = programs.attention("b", "s", 16)
    sch = Schedule(program.func)
    b, i, _ = sch.get_loops("Out")
    if rows_at_once:
        outer = row = sch.fuse(b, sch.split(i, [None, 6])[0])
    else:
        outer, row = sch.split(sch.fuse(b, i), [None, 4])
    sch.parallel(outer)
    keys = sch.cache_read("Score", 1, "global")
    sch.transform_layout(keys, ("write", 0), lambda n, j, d: (n, d, j))
    for name in "Mix", "Sum", "Exp", "Max", "Score":
        sch.compute_at(name, row)
    for name in "Score", "Mix":
        *_, j, r = sch.get_loops(name)
        _, lanes = sch.split(j, [None, 8])
        sch.reorder(r, lanes)
        sch.vectorize(lanes)
        sch.decompose_reduction(name, r)
    sch.vectorize(sch.split(sch.get_loops("Exp")[-1], [None, 8])[1])
    assert not isinstance(sch.mod["main"].body.block.body[1], tir.SeqStmt)
    assert len(sch.get_child_blocks(outer)) == 8
    program.check(sch, *CASES)


def test_elementwise_blocks_in_one_flat_loop():
    program = programs.chain("s", "n")
    sch = Schedule(program.func)
    for name in "ABC":
        sch.compute_inline(name)
    for name in "DE":
        outer, _, lanes = sch.split(sch.fuse(*sch.get_loops(name)), [None, 4, 8])
        sch.parallel(outer)
        sch.vectorize(lanes)
    program.check(sch, *CASES)
