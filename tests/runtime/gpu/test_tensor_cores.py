"""Products on tensor cores, whose instructions only a GPU or its simulator can run."""

import re

import ml_dtypes
import numpy as np
import pytest
from tvm.script import relax as R

import treadle
import tvm

each_dtype = pytest.mark.parametrize("dtype", ["float16", "bfloat16"])


def checked_source(kind, dtype):
    """Of a product in both orders, which must be exact on small integers."""

    @R.function
    def main(a: R.Tensor((37, 56), dtype), b: R.Tensor((56, 40), dtype)):
        wide = R.matmul(a, b, out_dtype="float32")
        return wide, R.einsum([R.astype(wide, dtype), b], subscripts="ik,jk->ij")

    built = tvm.compile(main, f"{kind} -tensor-cores")
    source = built.imports[0].inspect_source()
    assert len(set(re.findall(r"warp_product\w+", source))) == 2
    random, element = np.random.default_rng(0), getattr(ml_dtypes, dtype, dtype)
    a, b = (random.integers(-2, 3, shape) for shape in [(37, 56), (56, 40)])
    first, second = treadle.Model(built.executable)(a.astype(element), b.astype(element))
    np.testing.assert_array_equal(first, a @ b)
    np.testing.assert_array_equal(second, (a @ b @ b.T).astype("float32").astype(element))
    return source


@each_dtype
def test_both_orders_of_a_product(gpu, dtype):
    version = float(gpu.compute_version) if gpu.type == "cuda" else None
    if version and version < 7.5:
        pytest.skip("this GPU has no such tensor cores")
    assert ("m16n8k16" in checked_source(gpu.type, dtype)) == bool(version and version >= 8)


@pytest.mark.cuda
@each_dtype
def test_a_t4_has_tensor_cores_for_float16_alone(pretend, dtype):
    pretend(arch=75)
    assert ("m16n8k8" in checked_source("cuda", dtype)) == (dtype == "float16")
