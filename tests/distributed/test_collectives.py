"""Every redistribution and reduction, on threads, against the parts cut straight from the whole."""

import itertools
import math

import ml_dtypes
import numpy as np
import pytest

from treadle.runtime.distributed import collectives
from treadle.runtime.distributed.partition import Partition, within
from treadle.runtime.distributed.session import ThreadedSession


def part(whole, partition, rank):
    return whole[within([(0, n) for n in whole.shape], partition.box(rank, whole.shape))]


def partitions(mesh):
    """Axis 1 is cut anywhere, and also only between three blocks."""
    for axes in itertools.product([None, 0, 1], repeat=len(mesh)):
        for blocks in [0, 3] if 1 in axes else [0]:
            yield Partition(mesh, axes, tuple(blocks * (axis == 1) for axis in axes))


def on_each_rank(mesh, function):
    ThreadedSession(math.prod(mesh)).call_packed(lambda: function(collectives.current_group().rank))


def test_parts_differ_by_one_block_at_most():
    nine_heads = Partition((2,), (0,), (3,))
    assert [nine_heads.box(rank, [576]) for rank in range(2)] == [[(0, 384)], [(384, 192)]]
    nested = Partition((2, 2), (0, 0), (0, 0))
    assert [nested.box(rank, [7])[0] for rank in range(4)] == [(0, 2), (2, 2), (4, 2), (6, 1)]


@pytest.mark.parametrize("mesh", [(1,), (3,), (2, 2), (3, 2)])
@pytest.mark.parametrize("shape", [(5, 6), (1, 3), (0, 3)])
def test_any_partition_becomes_any_other(mesh, shape):
    whole = np.arange(math.prod(shape)).reshape(shape)

    def run(rank):
        for source, target in itertools.product(partitions(mesh), repeat=2):
            given = part(whole, source, rank)
            moved = collectives.redistribute(given, shape, source.text(), target.text())
            np.testing.assert_array_equal(moved.array, part(whole, target, rank), strict=True)

    on_each_rank(mesh, run)


@pytest.mark.parametrize("dtype", ["float32", "int8", ml_dtypes.bfloat16])
@pytest.mark.parametrize("axes", [(0, None), (0, 1), (0, 0)])
def test_reductions_act_along_one_axis_of_the_mesh(dtype, axes):
    terms = np.random.default_rng(0).integers(-4, 5, (3, 5, 4)).astype(dtype)
    source, target = Partition((2, 3), (0, None), (0, 0)), Partition((2, 3), axes, (0, 0))

    def run(rank):
        for how in "sum", "prod", "min", "max":
            given, sides = part(terms[rank % 3], source, rank), (source.text(), target.text())
            total = collectives.reduce(given, (5, 4), *sides, how, [1]).array
            expected = getattr(terms.astype("float64"), how)(0).astype(dtype)
            np.testing.assert_array_equal(total, part(expected, target, rank), strict=True)

    on_each_rank((2, 3), run)
