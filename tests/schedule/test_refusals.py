"""A step that would change the result is refused, says why, and leaves no mark."""

import itertools

import numpy as np
import programs
import pytest
from moves import DOTS
from tvm.script import tir as T

import treadle
import tvm
from treadle import te, tir
from treadle.errors import ScheduleError
from treadle.schedule import Schedule

MATMUL, SOFTMAX = programs.matmul(5, 6, 10).func, programs.softmax("m", "n").func
CHAIN, POOLING = programs.chain(4, 6).func, programs.pooling(4, 6).func
CONVOLUTION = programs.convolution(1, 4, 5, 2, 3).func


def reducing(term, reducer=te.sum, dtype="float32"):
    a, b = te.placeholder((5, 7), dtype, "A"), te.placeholder((5,), dtype, "B")
    r = te.reduce_axis((0, 7), "r")
    c = te.compute((5,), lambda i: reducer(term(a[i, r], b[i]), r), "C")
    return te.create_prim_func([a, b, c])


@T.prim_func
def scatter(A: T.Buffer((4, 4)), At: T.Buffer((4, 4), "int32"), B: T.Buffer(8)):
    for i, j in T.grid(4, 4):
        with T.block("B"):
            vi, vj = T.axis.remap("SS", [i, j])
            T.writes(B[0:8])
            B[At[vi, vj]] = A[vi, vj]


@T.prim_func
def half_written(A: T.Buffer(8), C: T.Buffer(8)):
    B = T.alloc_buffer(8)
    for i in range(4):
        with T.block("B"):
            vi = T.axis.remap("S", [i])
            B[vi] = A[vi]
    for i in range(8):
        with T.block("C"):
            vi = T.axis.remap("S", [i])
            C[vi] = B[vi]


# In a row, `C[2]` is the third loop around the block C. All steps but the last are accepted.
REFUSALS = [
    (MATMUL, "split(C[1], [3, 3])", "may be less than the extent"),
    (MATMUL, "split(C[1], [None, None])", "at most one is None"),
    (MATMUL, "split(C[1], [None, 0])", "not positive"),
    (MATMUL, "unroll(C[1]); split(C[1], [None, 2])", "unrolled, not serial"),
    (MATMUL, "fuse(C[0], C[2])", "not the whole body"),
    (programs.matmul(5, "k", 10).func, "fuse(C[1], C[2])", "would skip its init"),
    (
        programs.affine(4, "k", 3).func,
        "fuse_reduction_epilogue('C', 'Out'); read_at(C[2], 'C', 0, 'local')",
        "reads bias, even where the loop r is empty",
    ),
    (scatter, "reorder(B[1], B[0])", "set the order in which an element of B is touched"),
    (half_written, "compute_at('B', C[0])", "reads scratch memory that no block writes"),
    (
        MATMUL,
        "read_at(C[1], 'C', 0, 'local'); parallel(C[1]); loop_partition(C[0], [2, None])",
        "two iterations of the loop j may touch one element of A_local",
    ),
    (MATMUL, "reorder(C[0], C[0])", "given twice"),
    (SOFTMAX, "reorder(Exp[0], Out[1])", "not in one nest"),
    (MATMUL, "parallel(C[2])", "two iterations of the loop r may touch one element of C"),
    (MATMUL, "vectorize(C[2])", "two iterations"),
    (MATMUL, "bind(C[2], 'blockIdx.x')", "two iterations"),
    (MATMUL, "bind(C[0], 'lane')", "not blockIdx"),
    (MATMUL, "add_unit_loop('root')", "root block"),
    (CHAIN, "merge(A[0], B[0])", "different iterations of the loops may touch one element of A"),
    (CHAIN, "merge(D[0], E[0])", "differ in extent"),
    (MATMUL, "loop_partition(C[1], [4, 6])", "leave nothing"),
    (SOFTMAX, "loop_partition(Exp[1], [4, None])", "not a constant"),
    (SOFTMAX, "compute_at('Exp', Out[0])", "and the block 'Sum' is not"),
    (CHAIN, "compute_at('D', E[0])", "output block"),
    (SOFTMAX, "reverse_compute_at('Exp', Max[1])", "Max is not finished"),
    (POOLING, "reverse_compute_at('Sum', Max[0])", "several points"),
    (CHAIN, "compute_inline('D')", "output block"),
    (SOFTMAX, "compute_inline('Max')", "it has an init"),
    (SOFTMAX, "reverse_compute_inline('Out')", "2 producers"),
    (CHAIN, "reverse_compute_inline('C')", "several elements"),
    (CHAIN, "fuse_reduction_epilogue('A', 'B')", "not a reduction"),
    (SOFTMAX, "fuse_reduction_epilogue('Max', 'Out')", "does not read the result"),
    (POOLING, "rolling_buffer('Max', 0)", "shares no loop"),
    (POOLING, "compute_at('Sum', Out[1]); rolling_buffer('Sum', 0)", "no two tiles"),
    (POOLING, "compute_at('Max', Sum[0]); parallel(Sum[0]); rolling_buffer('Max', 0)", "in order"),
    (POOLING, "compute_at('Max', Sum[0]); rolling_buffer('Max', 0); parallel(Sum[0])", "order"),
    (
        POOLING,
        "compute_at('Max', Sum[0]); rolling_buffer('Max', 0); compute_at('Sum', Out[0])",
        "a rolling buffer passes values",
    ),
    (MATMUL, "cache_read('C', 2, 'local')", "no buffer 2"),
    (MATMUL, "cache_read('C', 0, 'nowhere')", "no storage scope"),
    (MATMUL, "decompose_reduction('C', C[2]); cache_write('C_update', 0, 'local')", "both write"),
    (MATMUL, "cache_inplace('C', 0, 'local')", "does not read and write"),
    (MATMUL, "cache_index('root', 'global')", "root block"),
    (SOFTMAX, "read_at(Max[0], 'Exp', 0, 'local')", "not a loop around"),
    (MATMUL, "write_at(C[2], 'C', 0, 'local')", "not finished in one iteration"),
    (CHAIN, "reindex('C', 'B')", "several elements"),
    (CONVOLUTION, "reindex('Pad', 'X')", "may lie outside X"),
    (MATMUL, "reindex_cache_read('C', 0, 'local', lambda i, j, r: [i + r])", "one-to-one"),
    (MATMUL, "reindex_cache_write('C', 0, 'local', lambda i, j, r: [i, r])", "one-to-one"),
    (MATMUL, "reorder(C[2], C[1]); decompose_reduction('C', C[1])", "which reduces"),
    (CHAIN, "decompose_reduction('A', A[0])", "no init"),
    (MATMUL, "rfactor(C[1], 0)", "moves a spatial variable"),
    (MATMUL, "rfactor(C[2], 3)", "no place 3"),
    (SOFTMAX, "compute_at('Sum', Out[0]); blockize(Out[0])", "exactly one block"),
    (MATMUL, f"tensorize(C[2], {DOTS[2]!r})", "differ in"),
    (CHAIN, "decompose_padding('A', A[0])", "does not choose"),
    (MATMUL, "pad_einsum('C', [2, 2])", "needs 3 positive multiples"),
    (
        programs.matmul(5, 6, 1).func,
        "transform_layout('C', 'C', lambda i, j: [0, i]); pad_einsum('C', [1, 2, 1])",
        "not an index of what",
    ),
    (POOLING, "pad_einsum('Sum', [3, 1, 1, 1])", "no variable that spans it"),
    (reducing(lambda a, b: a, te.max), "pad_einsum('C', [1, 8])", "may not be zero"),
    (reducing(lambda a, b: tir.math.exp(a)), "pad_einsum('C', [1, 8])", "may not be zero"),
    (reducing(lambda a, b: a * b), "pad_einsum('C', [1, 8])", "may not be zero"),  # B may be inf
    (reducing(lambda a, b: a // b, dtype="int32"), "pad_einsum('C', [8, 1])", "divide an integer"),
    (MATMUL, "transform_layout('C', 'A', lambda i, j: [i + j])", "one-to-one"),
    (MATMUL, "transform_layout('C', 'A', lambda i, j: [i, j // 4, j % 4])", "no pad_value"),
    (MATMUL, "transform_block_layout('C', lambda i, j, r: [i, j * 6 + r])", "mixes spatial"),
    (MATMUL, "set_axis_separator('C', 'A', [3])", "no rising positions"),
    (MATMUL, "set_scope('C', 0, 'local')", "not allocated here"),
    (MATMUL, "unsafe_set_dtype('C', 0, 'float16')", "not allocated here"),
    (CHAIN, "storage_align('A', 0, 2, 8, 0)", "no axis 2"),
    (MATMUL, "reorder_block_iter_var('C', [0, 0, 1])", "no order"),
    (MATMUL, "annotate('C', 'a', 1); annotate('C', 'a', 2)", "already has"),
    (MATMUL, "unannotate('C', 'a')", "no annotation"),
    (MATMUL, "unsafe_hide_buffer_access('C', 'read', [2])", "reads 2 regions"),
    (MATMUL, "annotate_buffer_access('C', 0, 'read', lambda i, j, r: [i])", "has 2 axes"),
    (MATMUL, "sample_categorical([1, 2], [1.0])", "as many weights"),
    (MATMUL, "sample_perfect_tile(C[0], 0)", "cannot have 0 factors"),
    (MATMUL, "sample_partitioned_tile(C[1], 2, 1, 4)", "does not divide"),
    (MATMUL, "sample_compute_location('C', 3)", "no location 3"),
    (MATMUL, "get_block('D')", "Cannot find a block"),
]


def take(sch, steps, error, message):
    """Take all steps but the last, which must raise an error and change nothing."""
    names = {sch.get(b).name_hint: sch.get_loops(b) for b in sch.get_child_blocks("root")}
    *accepted, refused = (f"sch.{step}" for step in steps.split("; "))
    exec("\n".join(accepted), {"sch": sch, **names})
    func, trace = sch.mod["main"], str(sch.trace)
    with pytest.raises(error, match=message) as caught:
        exec(refused, {"sch": sch, **names})
    assert sch.mod["main"] is func
    assert str(sch.trace) == trace
    return caught.value


@pytest.mark.parametrize(("func", "steps", "message"), REFUSALS, ids=[r[1] for r in REFUSALS])
def test_an_illegal_step_is_refused(func, steps, message):
    take(Schedule(func), steps, ScheduleError, message)


@pytest.mark.parametrize(
    "step",
    [
        "split(C[0], 4)",
        "split(C[0], [None, 2.5])",
        "split('C', [None, 2])",
        "fuse(C)",
        "get_loops(C[0])",
        "bind(C[0], 0)",
        "rfactor(C[2], 'last')",
        "pad_einsum('C', 8)",
        "transform_layout('C', 'A', [1, 0])",
        "sample_categorical(['a'], [1.0])",
    ],
)
def test_an_argument_of_the_wrong_type_is_named(step):
    error = take(Schedule(MATMUL), step, TypeError, f"{step.partition('(')[0]} takes")
    assert isinstance(error, treadle.Error)


def test_a_sum_that_may_be_empty_stays_out_of_a_fused_loop():
    sch = Schedule(programs.totals(2, 3, "k").func)
    sch.fuse(*sch.get_loops("Square"))
    take(sch, "reverse_compute_at('Part', Square[0])", ScheduleError, "would skip its init")


def test_a_step_inside_a_block_does_not_judge_the_parallel_loop_around_it():
    @T.prim_func
    def ragged(A: T.Buffer(16), Starts: T.Buffer(2, "int32"), B: T.Buffer(16)):
        for p in T.parallel(2):
            with T.block("part"):
                part = T.axis.spatial(2, p)
                T.reads(A[:], Starts[part])
                T.writes(B[:])
                start: T.int32 = Starts[part]
                with T.block("tile"):
                    T.reads(A[start : start + 8])
                    T.writes(B[start : start + 8])
                    Tile = T.alloc_buffer(8)
                    for i in range(8):
                        with T.block("double"):
                            v = T.axis.spatial(8, i)
                            Tile[v] = A[start + v] * 2.0
                    for i in range(8):
                        with T.block("store"):
                            v = T.axis.spatial(8, i)
                            B[start + v] = Tile[v]

    sch = Schedule(ragged)
    sch.reverse_compute_at("store", *sch.get_loops("double"))
    a, b = np.arange(16, dtype="float32"), np.zeros(16, "float32")
    tvm.compile(sch.mod, "llvm")(a, np.array([8, 0], "int32"), b)
    np.testing.assert_array_equal(b, 2 * a)


def test_a_refusal_marks_the_loop_and_the_block():
    lines = str(take(Schedule(MATMUL), "parallel(C[2])", ScheduleError, "parallel")).splitlines()
    marked = [above.strip() for above, line in itertools.pairwise(lines) if "^^^" in line]
    assert [line.split("(")[0] for line in marked] == ["for r in range", "with T.block"]


def test_a_brief_refusal_has_no_function():
    sch = Schedule(MATMUL, error_render_level="fast")
    assert "\n" not in str(take(sch, "parallel(C[2])", ScheduleError, "two iterations"))


def test_a_handle_outlives_neither_its_loop_nor_its_schedule():
    take(Schedule(MATMUL), "fuse(C[0], C[1]); unroll(C[0])", ScheduleError, "has removed")
    with pytest.raises(treadle.Error, match="does not belong"):
        Schedule(MATMUL).unroll(Schedule(MATMUL).get_loops("C")[0])
