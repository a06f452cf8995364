"""Products on tensor cores, whose instructions only a GPU or its simulator can run."""

import re

import ml_dtypes
import numpy as np
import pytest
from tvm.script import relax as R

import treadle
import tvm


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_both_orders_of_a_product_are_exact_on_small_integers(gpu, dtype):
    if gpu.type == "cuda" and float(gpu.compute_version) < 8:
        pytest.skip("this GPU has no such tensor cores")

    @R.function
    def main(a: R.Tensor((37, 56), dtype), b: R.Tensor((56, 40), dtype)):
        wide = R.matmul(a, b, out_dtype="float32")
        return wide, R.einsum([R.astype(wide, dtype), b], subscripts="ik,jk->ij")

    built = tvm.compile(main, f"{gpu.type} -tensor-cores")
    assert len(set(re.findall(r"warp_product\w+", built.imports[0].inspect_source()))) == 2
    random, element = np.random.default_rng(0), getattr(ml_dtypes, dtype, dtype)
    a, b = (random.integers(-2, 3, shape) for shape in [(37, 56), (56, 40)])
    first, second = treadle.Model(built.executable)(a.astype(element), b.astype(element))
    np.testing.assert_array_equal(first, a @ b)
    np.testing.assert_array_equal(second, (a @ b @ b.T).astype("float32").astype(element))
