"""Buffers: offsets agree with NumPy's, and accesses are checked."""

import numpy as np
import pytest

import treadle
from treadle import tir
from treadle.ir.structural import assert_structural_equal


@pytest.mark.parametrize("separators", [[], [1], [2], [1, 2]])
def test_offsets_index_the_flattened_buffer(separators):
    buffer = tir.decl_buffer([2, 3, 4], axis_separators=separators)
    logical = np.arange(24).reshape(2, 3, 4)
    physical = logical.reshape([int(extent) for extent in buffer.get_flattened_buffer().shape])
    assert physical.ndim == len(separators) + 1
    for at in np.ndindex(logical.shape):
        assert physical[tuple(map(int, buffer.offset_of(at)))] == logical[at]


def test_strides_and_the_offset_count():
    buffer = tir.decl_buffer([2, 3], strides=[10, 2], elem_offset=5)
    assert buffer.offset_of([1, 2]) == [19]
    element, _, start, extent, mask = buffer.access_ptr("w", offset=3).args
    assert (element.dtype, start, extent, mask) == ("float32", 8, 17, tir.Buffer.WRITE)


def test_a_vector_access_starts_at_the_index():
    buffer = tir.decl_buffer([4, 8], "int8")
    load = buffer.vload([1, 2], "int8x4")
    assert_structural_equal(load.indices[1], tir.Ramp(2, 1, 4))
    assert_structural_equal(buffer.vstore([1, 2], load).indices, load.indices)


def test_a_slice_has_its_extent():
    i = tir.Var("i", "int32")
    first, second = tir.decl_buffer([64, 64])[i * 4 : i * 4 + 4, i - 1 : i + 2].region
    assert (first.extent, second.extent) == (4, 3)


@pytest.mark.parametrize(
    ("misuse", "reason"),
    [
        (lambda b: b.offset_of([0]), "2 axes"),
        (lambda b: b.vload([0, 0], "int32"), "holds float32"),
        (lambda b: b.access_ptr("x"), "'r', 'w' or 'rw'"),
        (lambda b: b.replace(axis_separators=[3]), "separators"),
        (lambda b: b[0, 0.5], "must be an integer"),
    ],
)
def test_misuse_is_refused(misuse, reason):
    with pytest.raises(treadle.Error, match=reason):
        misuse(tir.decl_buffer([4, 4]))
