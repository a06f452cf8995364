"""Each primitive has its effect on a function's text, and none on its result."""

import math

import numpy as np
import programs
import pytest
from fuzzer import KINDS, on_threads
from moves import COPIES, DOTS

from treadle import te
from treadle.errors import ScheduleError
from treadle.schedule import Schedule
from treadle.schedule.intrinsics import dot_product, tile_with_tensor_intrin
from treadle.testing.schedules import verify_trace_roundtrip

SIZES = [{"m": 1, "n": 1}, {"m": 7, "n": 10}]
MATMUL, AFFINE = programs.matmul("m", 6, 10), programs.affine("m", 6, "n")
SOFTMAX, CHAIN = programs.softmax("m", "n"), programs.chain("m", 6)
POOLING, CONVOLUTION = programs.pooling("m", 6), programs.convolution(1, "m", 5, 2, 3)
CASES = {}


def case(program, *expected):
    """Some steps, and what the function's text has after them and not before."""

    def register(steps):
        CASES[steps.__name__] = program, steps, expected

    return register


def loop(sch, block, position):
    return sch.get_loops(block)[position]


def text(sch):
    return sch.mod.script().replace("T.int64", "").replace("(", "").replace(")", "")


@case(MATMUL, "j_0, j_1", "T.wherej_0 * 4 + j_1 < 10")
def split(sch):
    sch.split(loop(sch, "C", 1), [None, 4])


@case(MATMUL, "r, i_j_fused in T.grid6, m * 10")
def fuse_and_reorder(sch):
    i, j, r = sch.get_loops("C")
    sch.reorder(r, sch.fuse(i, j))


@case(MATMUL, "T.parallelm", "T.vectorized10", "T.unroll6", "for u in range1")
def kinds_of_loop(sch):
    i, j, r = sch.get_loops("C")
    sch.reorder(r, j)
    sch.parallel(i)
    sch.unroll(r)
    sch.vectorize(j)
    sch.add_unit_loop("C")


@case(MATMUL, 'thread="blockIdx.x"')
def bind(sch):
    sch.bind(loop(sch, "C", 0), "blockIdx.x")


@case(SOFTMAX, "for i_m in rangem")
def merge(sch):
    sch.merge(loop(sch, "Max", 0), loop(sch, "Exp", 0))


@case(MATMUL, "C_r0", "T.axis.reduce6, r1 + 2")
def loop_partition(sch):
    sch.loop_partition(loop(sch, "C", 2), [2, None])


@case(CONVOLUTION, "T.grid3, 7, 2")
def compute_at(sch):
    sch.compute_at("Pad", loop(sch, "C", 1))


@case(AFFINE, "for ax0 in rangen")
def reverse_compute_at(sch):
    sch.reverse_compute_at("Out", loop(sch, "C", 0))


@case(CHAIN, "+ T.float321.0 * T.float322.0", "* T.float323.0")
def inlining(sch):
    sch.compute_inline("A")
    sch.reverse_compute_inline("D")
    assert len(sch.get_child_blocks("root")) == 3


@case(AFFINE, "= bias[v_j]")
def a_bias_starts_the_sum(sch):
    sch.fuse_reduction_epilogue("C", "Out")
    assert len(sch.get_output_blocks("root")) == len(sch.get_child_blocks("root")) == 1


@case(programs.dense(2, "m", 6, 5), "for r in range6")
def a_relu_waits_for_the_sum(sch):
    sch.fuse_reduction_epilogue("C", "Out")
    assert sch.get(loop(sch, "Out", -1)) is sch.get(loop(sch, "C", 2))


@case(POOLING, "Max = T.alloc_buffer3, 8", "i < 1 or 1 <= ax0")
def rolling_buffer(sch):
    sch.compute_at("Max", loop(sch, "Sum", 0))
    sch.rolling_buffer("Max", 0)


@case(POOLING, "Max = T.alloc_buffer5, 8", "j_0 < 1 or 2 <= ax1")
def rolling_in_two_directions(sch):
    i, j, *_ = sch.get_loops("Sum")
    (i0, i1), (j0, j1) = sch.split(i, [None, 2]), sch.split(j, [None, 4])
    sch.reorder(i0, j0, i1, j1)
    sch.compute_at("Max", j0)
    sch.rolling_buffer("Max", 0)


@case(MATMUL, "A_local[v_i, v_r]", "C_global[v_i, v_j] =")
def caches(sch):
    assert len(sch.get_consumers(sch.cache_read("C", "A", "local"))) == 1
    assert len(sch.get_producers(sch.cache_write("C", 0, "global"))) == 1


@case(MATMUL, "C_local")
def cache_inplace(sch):
    sch.decompose_reduction("C", loop(sch, "C", 2))
    assert len(sch.cache_inplace("C_update", 0, "local")) == 2


@case(POOLING, "Sum[index_var_0[v_i], v_j]", "= v0 // 2")
def cache_index(sch):
    assert len(sch.cache_index("Out", "global")) == 1


@case(MATMUL, "B_local[0:6, v0 * 4:v0 * 4 + 4]", "if v0 * 4 + ax1 < 10", "C_local")
def tile_copies(sch):
    panel, _ = sch.split(loop(sch, "C", 1), [None, 4])
    sch.read_at(panel, "C", 1, "local")
    sch.write_at(panel, "C", 0, "local")


@case(MATMUL, "B_reindex[v_j, v_r]", "A_local[v_r, v_i]", "C_local[v_j // 2, v_i, v_j % 2]")
def reindexing(sch):
    sch.reindex("C", "B")
    sch.reindex_cache_read("C", 0, "local", lambda i, j, r: (r, i))
    sch.reindex_cache_write("C", 0, "local", lambda i, j, r: (j // 2, i, j % 2))


@case(SOFTMAX, "Max_rf = T.alloc_bufferm, 4", "Sum_init")
def reductions(sch):
    sch.rfactor(sch.split(loop(sch, "Max", 1), [None, 4])[1], -1)
    sch.decompose_reduction("Sum", loop(sch, "Sum", 0))


@case(MATMUL, "C_o", "v_j_o * 5 + v_j_i")
def blockize(sch):
    sch.blockize(sch.split(loop(sch, "C", 1), [None, 5])[1])


@case(SOFTMAX, "outer_Exp_Sum_")
def blockize_some_blocks(sch):
    sch.compute_at("Exp", sch.merge(loop(sch, "Sum", 0), loop(sch, "Out", 0)))
    sch.blockize([sch.get_block("Exp"), sch.get_block("Sum")])


@case(POOLING, "vi = T.axis.opaque")
def blockize_a_rolling_buffer(sch):
    sch.compute_at("Max", loop(sch, "Sum", 0))
    sch.rolling_buffer("Max", 0)
    sch.blockize([sch.get_block("Max"), sch.get_block("Sum")])


@case(AFFINE, "T.match_bufferC[", "T.match_bufferA_global[")
def tensorize(sch):
    copy = sch.cache_read("C", 0, "global")
    sch.tensorize(sch.split(loop(sch, copy, 1), [None, 2])[1], COPIES[2])
    sch.tensorize(sch.split(loop(sch, "C", 2), [None, 3])[1], DOTS[3])


@case(CONVOLUTION, "Pad_pad_const", "T.grid1, m, 5, 2")
def decompose_padding(sch):
    assert sch.can_decompose_padding("Pad", loop(sch, "Pad", 0))
    assert not sch.can_decompose_padding("Out", loop(sch, "Out", 0))
    sch.decompose_padding("Pad", loop(sch, "Pad", 0))


@case(MATMUL, "T.gridm + 3 // 4 * 4, 10, 8", "A_pad", "B_pad", "C_pad")
def pad_einsum(sch):
    sch.pad_einsum("C", [4, 5, 8])


@case(AFFINE, "C = T.alloc_buffern + 3 // 4, m, 4, axis_separators=[1]")
def transform_layout(sch):
    sch.transform_layout("C", "C", lambda i, j: (j // 4, i, j % 4), pad_value=0.0)
    sch.set_axis_separator("C", "C", [1])


@case(AFFINE, "T.gridm * n, 6")
def transform_block_layout(sch):
    n = AFFINE.sizes["n"]
    sch.transform_block_layout("C", lambda i, j, r: (i * n + j, r))


@case(AFFINE, 'scope="local"', "buffer_dim_align", '"RSS"', '"kept": 2')
def attributes(sch):
    sch.set_scope("C", 0, "local")
    sch.storage_align("C", 0, 0, 16, 1)
    sch.reorder_block_iter_var("C", [2, 0, 1])
    sch.annotate(loop(sch, "C", 0), "kept", 2)
    sch.annotate("C", "dropped", "text")
    sch.unannotate("C", "dropped")
    assert "dropped" not in text(sch)


@case(AFFINE, '"float64"', "explicit_read_region", "T.readsA[v_i, 0:6]\n")
def steps_taken_on_trust(sch):
    sch.unsafe_set_dtype("C", 0, "float64")
    sch.annotate_buffer_access("C", 0, "read", lambda i, j, r: (i, (0, 6)))
    sch.unsafe_hide_buffer_access("C", "read", [1])


@case(POOLING, "j_0, j_1, r_0, r_1, r_0_1, r_1_1", "ax0")
def sampling(sch):
    _, j, r, s = sch.get_loops("Sum")
    sch.split(j, sch.sample_perfect_tile(j, 2))
    sch.split(s, sch.sample_partitioned_tile(s, 2, 1, 3))
    sch.split(r, [None, sch.sample_categorical([2, 3], [0.5, 0.5])])
    sch.enter_postproc()
    sch.compute_at("Max", sch.sample_compute_location("Max", decision=0))


@pytest.mark.parametrize("name", CASES)
def test_steps_change_the_text_and_keep_the_result(name):
    program, steps, expected = CASES[name]
    sch = Schedule(program.func, seed=0)
    before = text(sch)
    steps(sch)
    assert [part for part in expected if part not in text(sch)] == [], text(sch)
    assert any(part not in before for part in expected)
    program.compare(programs.checking(on_threads(sch.mod["main"])), *SIZES)
    verify_trace_roundtrip(sch, program.func)


def test_every_primitive_has_a_case():
    taken = set()
    for program, steps, _ in CASES.values():
        steps(sch := Schedule(program.func))
        taken |= {inst.kind.method_name for inst in sch.trace.insts}
    assert taken == set(KINDS)


def test_sampled_factors_fit_their_constraints():
    sch = Schedule(programs.matmul(4, 4, 360).func, seed=1)
    j, drawn = loop(sch, "C", 1), set()
    for _ in range(50):
        a, b, c = map(sch.get, sch.sample_partitioned_tile(j, 3, 1, 12))
        assert (a * b * c, b * c % 12) == (360, 0)
        outer, inner = map(sch.get, sch.sample_perfect_tile(j, 2, max_innermost_factor=5))
        assert outer * inner == 360
        drawn.add(inner)
    assert drawn == {1, 2, 3, 4, 5}


def test_a_sampled_location_is_one_that_compute_at_accepts():
    decisions = set()
    for seed in range(30):
        sch = Schedule(CONVOLUTION.func, seed=seed)
        location = sch.sample_compute_location("Pad")
        decisions.add(decision := sch.trace.get_decision(sch.trace.insts[-1]))
        sch.compute_at("Pad", location)
        assert ("Pad" in text(sch)) == (decision != -2)
        if decision < 0:
            with pytest.raises(ScheduleError, match="not a loop"):
                sch.unroll(location)
    assert decisions >= {-2, -1, 1, 2}


def test_an_empty_sum_is_zero_in_fused_loops():
    program = programs.matmul(3, "k", 4)
    sch = Schedule(program.func)
    sch.decompose_reduction("C", loop(sch, "C", 0))
    sch.fuse(*sch.get_loops("C_update"))
    program.check(sch, {"k": 0}, {"k": 5})


@pytest.mark.parametrize("shape", [(2, 3, 4), (3, 7), (23,)])
def test_a_reshape_is_inlined_into_its_producer(shape):
    def element(*indices):
        position = sum(i * math.prod(shape[k + 1 :]) for k, i in enumerate(indices))
        return doubled[position // 6, position % 6]

    x = te.placeholder((4, 7))
    doubled = te.compute(x.shape, lambda i, j: x[i, j] * 2.0)
    program = programs.Program(
        [x, te.compute(shape, element, "Out")],
        lambda x: [2 * x[:, :6].flat[: math.prod(shape)].reshape(shape)],
    )
    sch = Schedule(program.func)
    sch.reverse_compute_inline("Out")
    program.check(sch)


@pytest.mark.parametrize(("n", "k"), [(32, 8), (21, 7)])
def test_an_integer_dot_product_is_exact(n, k):
    x, w = te.placeholder((3, k), "uint8"), te.placeholder((n, k), "int8")
    r = te.reduce_axis((0, k))
    c = te.compute(
        (3, n), lambda i, j: te.sum(x[i, r].astype("int32") * w[j, r].astype("int32"), r), "C"
    )
    sch = Schedule(te.create_prim_func([x, w, c]))
    block, name = sch.get_block("C"), dot_product("dot", ("uint8", "int8", "int32"), 16, 4)
    if n % 16:
        assert tile_with_tensor_intrin(sch, block, name) is None
    tile = tile_with_tensor_intrin(sch, block, name, allow_padding=True)
    sch.decompose_reduction(block, loop(sch, block, 0))
    sch.tensorize(tile, name)
    rng, got = np.random.default_rng(0), np.empty((3, n), "int32")
    a, b = rng.integers(0, 256, (3, k), "uint8"), rng.integers(-128, 128, (n, k), "int8")
    programs.checking(sch.mod["main"])(a, b, got)
    np.testing.assert_array_equal(got, a.astype("int64") @ b.T)
    assert "dot_u8_s8" in sch.get(sch.get_block("C_update_o")).script()


@pytest.mark.parametrize(
    "shape",
    [(28, 28, 192), (100, 56, 16, 56), (14, 3, 24, 96), (32, 32, 32, "d"), ("n", 16, "d", 16)],
)
def test_fused_loops_split_into_threads_whatever_their_common_factors(shape):
    a = te.placeholder([te.size_var(n) if isinstance(n, str) else n for n in shape])
    sch = Schedule(te.create_prim_func([a, te.compute(a.shape, lambda *i: a[i] + 1, "B")]))
    blocks, threads = sch.split(sch.fuse(*sch.get_loops("B")), [None, 256])
    sch.bind(blocks, "blockIdx.x")
    sch.bind(threads, "threadIdx.x")
    assert sch.mod.script().count("T.thread_binding") == 2
