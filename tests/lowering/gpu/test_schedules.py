"""Schedules that users write for GPUs: their barriers, memories and limits."""

import numpy as np
import pytest
from tvm.script import tir as T

import treadle
import tvm
from tvm import te, tir


def product(rows=70, depth=45, columns=50):
    a, b = te.placeholder((rows, depth), name="A"), te.placeholder((depth, columns), name="B")
    k = te.reduce_axis((0, depth), "k")
    c = te.compute((rows, columns), lambda i, j: te.sum(a[i, k] * b[k, j], k), "C")
    return tir.Schedule(te.create_prim_func([a, b, c]))


def run(program, gpu, *shapes):
    """Small whole numbers, so that any order of a sum is exact. The result starts as NaN."""
    random = np.random.default_rng(0)
    arrays = [random.integers(-3, 4, shape).astype("float32") for shape in shapes[:-1]]
    tensors = [tvm.runtime.tensor(x, gpu) for x in (*arrays, np.full(shapes[-1], np.nan, "f"))]
    tvm.compile(getattr(program, "mod", program), gpu.type)(*tensors)
    return *arrays, tensors[-1].numpy()


def check_product(sch, gpu):
    a, b, c = run(sch, gpu, (70, 45), (45, 50), (70, 50))
    np.testing.assert_array_equal(c, a @ b)


def fetch_together(sch, block, operand, loop, vector):
    copy = sch.cache_read(block, operand, "shared")
    sch.compute_at(copy, loop)
    _, y, x, lanes = sch.split(sch.fuse(*sch.get_loops(copy)[-2:]), [None, 4, 8, vector])
    sch.bind(y, "threadIdx.y")
    sch.bind(x, "threadIdx.x")
    sch.vectorize(lanes)
    return copy


@pytest.mark.parametrize(("virtual", "vector", "aligned"), [(1, 1, False), (2, 2, True)])
def test_tiles_in_shared_memory(gpu, virtual, vector, aligned):
    sch = product()
    block = sch.get_block("C")
    result = sch.cache_write(block, 0, "local")
    i, j, k = sch.get_loops(block)
    rows, columns = sch.split(i, [None, virtual, 4, 2]), sch.split(j, [None, virtual, 8, 2])
    steps, within = sch.split(k, [None, 8])
    outer = [loop for pair in zip(rows[:3], columns[:3], strict=True) for loop in pair]
    sch.reorder(*outer, steps, within, rows[3], columns[3])
    sch.reverse_compute_at(result, columns[2])
    tags = (f"{level}.{axis}" for level in ("blockIdx", "vthread", "threadIdx") for axis in "yx")
    for loop, tag in zip(outer, tags, strict=True):
        sch.bind(loop, tag)
    for operand in 0, 1:
        copy = fetch_together(sch, block, operand, steps, vector)
        if aligned:
            sch.storage_align(copy, 0, -2, 16, 4)
    sch.decompose_reduction(block, steps)
    check_product(sch, gpu)


@pytest.mark.parametrize("threads", [7, 32, 64])
@pytest.mark.parametrize("is_innermost", [False, True])
def test_threads_share_a_sum(gpu, threads, is_innermost):
    sch = product()
    i, j, k = sch.get_loops("C")
    blocks, rows = sch.split(sch.fuse(i, j), [None, 3])
    steps, lanes = sch.split(k, [None, threads])
    if not is_innermost:
        sch.reorder(lanes, steps)
    for loop, tag in (blocks, "blockIdx.x"), (rows, "threadIdx.y"), (lanes, "threadIdx.x"):
        sch.bind(loop, tag)
    check_product(sch, gpu)


def test_threads_that_a_program_launches_itself(gpu):
    @T.prim_func
    def reverse(A: T.Buffer((3, 50), "float32"), B: T.Buffer((3, 50), "float32")):
        row = T.launch_thread("blockIdx.x", 3)
        line = T.decl_buffer((50,), "float32", scope="shared")
        i = T.launch_thread("threadIdx.x", 64)
        if i < 50:
            line[i] = A[row, i]
            B[row, i] = line[49 - i]

    a, b = run(reverse, gpu, (3, 50), (3, 50))
    np.testing.assert_array_equal(b, a[:, ::-1])


def test_an_extern_that_launches_its_own_threads_keeps_them(gpu):
    def negate(inputs, outputs):
        code, thread = tir.ir_builder.create(), te.thread_axis("blockIdx.x")
        code.scope_attr(thread, "thread_extent", 9)
        code.emit(outputs[0].vstore(thread.var, -inputs[0][thread.var]))
        return code.get()

    a = te.placeholder((9,))
    given, result = run(te.create_prim_func([a, te.extern(a.shape, [a], negate)]), gpu, (9,), (9,))
    np.testing.assert_array_equal(result, -given)


def test_two_types_in_one_memory(gpu):
    @T.prim_func
    def bits(A: T.Buffer((8,), "float32"), B: T.Buffer((8,), "float32")):
        same = T.decl_buffer((8,), "int32", data=B.data)
        for i in T.thread_binding(8, "threadIdx.x"):
            B[i] = A[i]
            same[i] = same[i] & 0x7FFFFFFF
            B[i] = B[i] + 1.0

    a, b = run(bits, gpu, (8,), (8,))
    np.testing.assert_array_equal(b, abs(a) + 1)


def test_a_texture_is_an_image_in_opencl(gpu):
    @T.prim_func
    def doubled(a: T.handle, B: T.Buffer((6, 5, 4), "float32")):
        A = T.match_buffer(a, (6, 5, 4), "float32", scope="global.texture", axis_separators=[1])
        S = T.alloc_buffer((6, 5, 4), "float32", scope="global.texture", axis_separators=[2])
        for i in T.thread_binding(6, "blockIdx.x"):
            for j, k in T.grid(5, 4):
                S[i, j, k] = A[i, j, k] * 2.0
        for i in T.thread_binding(6, "threadIdx.x"):
            for j, k in T.grid(5, 4):
                B[i, j, k] = S[5 - i, j, k] + A[i, j, k]

    a, b = run(doubled, gpu, (6, 5, 4), (6, 5, 4))
    np.testing.assert_array_equal(b, 2 * a[::-1] + a)
    source = tvm.compile(doubled, gpu.type).mod.imports[0].inspect_source()
    assert ("image2d_t" in source) == (gpu.type == "opencl")


def unbound(sch):
    sch.split(sch.get_loops("C")[0], [None, 2])


def too_many_threads(sch):
    sch.bind(sch.fuse(*sch.get_loops("C")[:2]), "threadIdx.x")


def too_much_shared_memory(sch):
    sch.bind(i := sch.get_loops("C")[0], "blockIdx.x")
    sch.compute_at(sch.cache_read("C", 1, "shared"), i)


def shared_between_launches(sch):
    sch.bind(sch.get_loops("C")[0], "blockIdx.x")
    sch.bind(sch.get_loops(sch.cache_read("C", 1, "shared"))[0], "blockIdx.x")


def an_unknown_scope(sch):
    sch.bind(i := sch.get_loops("C")[0], "blockIdx.x")
    sch.compute_at(sch.cache_read("C", 0, "wmma.matrix_a"), i)


@pytest.mark.parametrize("target", ["cuda", "opencl"])
@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (unbound, "outside any loop that is bound to a thread.*sch.bind"),
        (too_many_threads, "needs 14000 threads in a block.*max_num_threads"),
        (too_much_shared_memory, "needs 80000 bytes of shared memory"),
        (shared_between_launches, "lasts for one launch"),
        (an_unknown_scope, "has the scope 'wmma.matrix_a'"),
    ],
)
def test_a_mistake_is_named(mistake, message, target):
    mistake(sch := product(70, 100, 200))
    with pytest.raises(treadle.Error, match=message):
        tvm.compile(sch.mod, target)


def test_a_limit_on_a_symbolic_size_is_checked_at_the_call(gpu):
    a = te.placeholder((te.size_var("n"),))
    sch = tir.Schedule(te.create_prim_func([a, te.compute(a.shape, lambda i: -a[i], "B")]))
    sch.bind(*sch.get_loops("B"), "threadIdx.x")
    given, result = run(sch, gpu, (100,), (100,))
    np.testing.assert_array_equal(result, -given)
    with pytest.raises(treadle.Error, match="needs 5000 threads in a block"):
        run(sch, gpu, (5000,), (5000,))


def test_the_host_is_not_given_a_gpus_memory():
    @T.prim_func
    def clear(A: T.Buffer((8,), "float32")):
        T.call_extern("handle", "memset", A.data, 0, 32)

    with pytest.raises(treadle.Error, match="passes a GPU's memory to memset"):
        tvm.compile(clear, "opencl")


def test_an_index_out_of_range_stops_threads_that_others_wait_for(gpu):
    @T.prim_func
    def shifted(A: T.Buffer((8,), "float32"), B: T.Buffer((8,), "float32")):
        line = T.alloc_buffer((8,), "float32", scope="shared")
        for i in T.thread_binding(8, "threadIdx.x"):
            line[i] = A[i + 1]
            B[i] = line[7 - i]

    checking = tvm.transform.PassContext(config={"tir.instrument_bound_checkers": True})
    with checking, pytest.raises(treadle.Error, match="A"):
        run(shifted, gpu, (8,), (8,))
