"""The form of the functions that tensor expressions become."""

import pytest

from treadle import te, tir
from treadle.errors import BadIndexError, BadTypeError, BadValueError
from treadle.ir.serialization import load_json, save_json
from treadle.ir.structural import structural_equal
from treadle.ir.traversal import find, walk


def blocks(func):
    return {block.name_hint: block for block in find(tir.Block, func)}


def row_sums(length=5):
    a = te.placeholder((te.var("n"), 5), name="A")
    doubled = te.compute(a.shape, lambda i, j: a[i][j] * 2, name="B")
    k = te.reduce_axis((0, length), "k")
    return [a, te.compute(a.shape[:1], lambda i: te.sum(doubled[i, k], axis=k), name="B")]


def test_each_compute_is_a_block_and_intermediates_are_scratch():
    func = te.create_prim_func(row_sums())
    root, doubled, summed = blocks(func).values()
    assert [buffer.name for buffer in root.alloc_buffers] == ["B"]
    assert [buffer.name for buffer in func.buffer_map.values()] == ["A", "B_1"]
    assert doubled.init is None
    assert [v.iter_type for v in summed.iter_vars] == [tir.IterVar.DataPar, tir.IterVar.CommReduce]
    assert float(summed.init.value) == 0
    assert [region.buffer for region in summed.reads] == list(root.alloc_buffers)


def test_an_empty_reduction_still_writes_its_identity():
    summed = blocks(te.create_prim_func(row_sums(0)))["B_1"]
    assert len(summed.iter_vars) == 1
    assert float(summed.body.value) == 0


def test_a_range_that_varies_runs_inside_its_block():
    a = te.placeholder((8,))

    def prefix(i):
        k = te.reduce_axis((0, i))
        return te.sum(a[k], axis=k)

    block = blocks(te.create_prim_func([a, te.compute((8,), prefix)]))["compute"]
    start, loop = block.body
    assert isinstance(start, tir.BufferStore)
    assert loop.extent is block.iter_vars[0].var
    assert block.reads[0].region[0].extent == 8


def test_a_region_covers_every_read():
    a = te.placeholder((4, 9))
    steps = te.compute((4, 8), lambda i, j: a[i, j + 1] - a[i, j])
    [read] = blocks(te.create_prim_func([a, steps]))["compute"].reads
    assert [int(span.extent) for span in read.region] == [1, 9]


def test_the_index_type_can_be_overridden():
    func = te.create_prim_func(row_sums(), "int64")
    parts = [*walk(func), *(n for buffer in func.buffer_map.values() for n in buffer.shape)]
    assert {part.dtype for part in parts if isinstance(part, tir.Var)} == {"int64", "handle"}


def test_two_functions_of_one_graph_share_no_loop_variable():
    graph = row_sums()
    first, second = te.create_prim_func(graph), te.create_prim_func(graph)
    assert structural_equal(first, second)
    assert structural_equal(first, load_json(save_json(first)))
    assert set(tir.variables(first.body)) & set(tir.variables(second.body)) == {graph[0].shape[0]}


def test_an_extern_works_on_the_buffers_of_its_neighbours():
    a, sums = row_sums()
    first = te.extern((1,), [sums], lambda ins, outs: tir.BufferStore(outs[0], ins[0][0], [0]))
    func = te.create_prim_func([a, first])
    store = blocks(func)["extern"].body
    assert store.buffer is func.buffer_map[func.params[1]]
    assert store.value.buffer is blocks(func)["B_1"].writes[0].buffer


def test_a_long_chain_costs_no_stack():
    first = last = te.placeholder((2,))
    for _ in range(1500):
        last = last + 1
    assert len(te.create_prim_func([first, last]).body.block.alloc_buffers) == 1499


def test_misuse_is_refused():
    a, sums = row_sums()
    k = te.reduce_axis((0, 5))
    with pytest.raises(BadValueError, match="A is read, but is not a parameter"):
        te.create_prim_func([sums])
    with pytest.raises(BadValueError, match="distinct"):
        te.create_prim_func([a, a])
    with pytest.raises(BadValueError, match="whole of each value"):
        te.compute((1,), lambda i: te.sum(a[i, k], axis=k) + 1)
    with pytest.raises(BadValueError, match="2 axes, but `fcompute` takes 1"):
        te.compute(a.shape, lambda i: i)
    with pytest.raises(BadIndexError, match="2 axes, but 3"):
        a[0, 0, 0]
    with pytest.raises(BadTypeError, match="an extent is an integer"):
        te.placeholder((2.5,))
