"""Tensors cross DLPack without a copy, also as bare capsules and in types that NumPy lacks."""

import gc

import ml_dtypes
import numpy as np
import pytest

import treadle
import tvm


@pytest.mark.parametrize("dtype", [np.float32, np.bool_, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2])
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_a_capsule_shares_its_tensor_and_keeps_it_alive(dtype, shape):
    source = tvm.runtime.tensor(np.zeros(shape, dtype))
    shared = tvm.runtime.from_dlpack(source.__dlpack__())
    source.copyfrom(np.ones(shape, dtype))
    del source
    gc.collect()
    np.testing.assert_array_equal(shared.numpy(), np.ones(shape, dtype), strict=True)


def test_a_capsule_that_was_taken_is_refused():
    capsule = np.zeros(3).__dlpack__()

    class Holder:
        def __dlpack__(self, **options):
            return capsule

    np.from_dlpack(Holder())
    with pytest.raises(treadle.Error, match="not used up"):
        tvm.runtime.from_dlpack(capsule)
