"""Devices, the tensors on them, and the pool that those come from."""

import pickle

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from tvm.runtime import empty, tensor

import treadle
import tvm


def test_a_device_describes_itself(gpu):
    assert gpu.device_name
    assert gpu.max_threads_per_block >= 256
    assert gpu.max_shared_memory_per_block >= 32 << 10
    assert len(gpu.max_thread_dimensions) == 3
    assert float(gpu.compute_version) >= 1
    assert gpu.warp_size == {"cuda": 32, "opencl": 1}[gpu.type]


def test_a_device_that_is_not_there_says_so(gpu):
    absent = tvm.device(gpu.type, 99)
    assert (absent.exist, absent.device_name) == (False, None)
    with pytest.raises(treadle.Error, match=f"there is no {absent}"):
        empty([1], device=absent)


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", ml_dtypes.bfloat16, "float64"])
@pytest.mark.parametrize("shape", [(), (0, 2), (3, 5)])
def test_values_survive_each_kind_of_copy(gpu, dtype, shape):
    array = np.random.default_rng(0).integers(0, 9, shape).astype(dtype).T
    there = tensor(array, gpu)
    assert (there.device, there.shape, there.dtype) == (gpu, array.shape, np.dtype(dtype).name)
    twin = there.copyto(empty(there.shape, there.dtype, gpu))
    there.copyfrom(np.zeros_like(array))
    for copy in twin, twin.copyto(gpu), twin.copyto(tvm.cpu()), pickle.loads(pickle.dumps(twin)):
        assert_array_equal(copy.numpy(), array, strict=True)


def test_views_share_memory_and_may_overlap(gpu):
    whole = tensor(np.arange(6, dtype="int32"), gpu)
    whole._create_view([4], None, 8).copyfrom(whole._create_view([4]))
    assert whole.numpy().tolist() == [0, 1, 0, 1, 2, 3]


def test_a_bad_copy_is_refused(gpu):
    there = empty([2, 3], device=gpu)
    with pytest.raises(treadle.Error, match=r"shape \(3, 2\) into shape \(2, 3\)"):
        there.copyfrom(empty([3, 2], device=gpu))
    with pytest.raises(treadle.Error, match="without a copy"):
        np.asarray(there, copy=False)


def test_the_pool_reuses_memory_only_when_no_view_is_left(gpu):
    first = empty([70_001], device=gpu)
    handle, view = first.pointer.block.handle, first._create_view([1])
    del first
    second = empty([70_002], device=gpu)
    assert second.pointer.block.handle is not handle
    del view
    assert empty([70_003], device=gpu).pointer.block.handle is handle


def test_too_much_memory_is_an_error_that_leaves_the_device_usable(gpu):
    with pytest.raises(treadle.Error, match=f"not enough memory on {gpu}"):
        empty([gpu.total_global_memory + 1], "int8", gpu)
    assert tensor(np.int8(7), gpu).numpy() == 7
