"""Code is generated for other processors, and can be read, saved, loaded and timed."""

import numpy as np
import pytest

import treadle
import tvm
from treadle.runtime import host
from tvm import te, tir

X86, ARM = "llvm -mtriple=x86_64-linux-gnu", "llvm -mtriple=aarch64-linux-gnu"


def layer(dtype="float32"):
    """A product and an epilogue, with a symbolic extent and ragged tiles."""
    x, w = te.placeholder((te.size_var("m", "int64"), 19)), te.placeholder((19, 37))
    y = tvm.topi.matmul(x, w)
    z = te.compute(y.shape, lambda i, j: tir.tanh(y[i, j]).astype(dtype))
    return te.create_prim_func([x, w, z])


@pytest.mark.parametrize(
    ("target", "dtype", "present", "absent"),
    [
        (f"{X86} -mcpu=x86-64", "float16", "mulps", "ymm"),
        (f"{X86} -mcpu=haswell", "float16", "vfmadd", "zmm"),
        (f"{X86} -mcpu=haswell -mattr=-avx", "float32", "mulps", "vfmadd"),
        ({"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "znver4"}, "int8", "zmm", "fmla"),
        (f"{ARM} -mattr=+neon", "float16", "fmla", "xmm"),
        ("llvm -mtriple=arm64-apple-darwin -mcpu=apple-m1", "bfloat16", "fmla", "xmm"),
    ],
)
def test_a_target_decides_the_instructions(target, dtype, present, absent):
    assembly = tir.build(layer(dtype), target).inspect_source("s")
    assert present in assembly
    assert absent not in assembly


def test_code_for_another_architecture_is_saved_but_not_run(tmp_path):
    built = tir.build(layer(), ARM if host.triple().startswith("x86") else X86)
    built.export_library(tmp_path / "layer.so")
    with pytest.raises(treadle.Error, match=r"aarch64|x86_64"):
        tvm.runtime.load_module(tmp_path / "layer.so")(*np.zeros((3, 1, 1), "f"))


def test_a_module_is_saved_loaded_and_timed(tmp_path):
    built, rng = tir.build(layer(), "llvm -mcpu=generic"), np.random.default_rng(0)
    assert "define" in built.get_source()
    built.export_library(tmp_path / "layer.so")
    x, w, z = rng.random((7, 19), "f") - 0.5, rng.random((19, 37), "f"), np.empty((7, 37), "f")
    loaded = tvm.runtime.load_module(tmp_path / "layer.so")
    assert len(loaded.time_evaluator("main", tvm.cpu(), number=2, repeat=3)(x, w, z).results) == 3
    np.testing.assert_allclose(z, np.tanh(x.astype("d") @ w), atol=1e-6)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (f"{X86} -mattr=+avx3", "did you mean"),
        (f"{X86} -mattr=-sse2", "needs the feature"),
        (f"{X86} -mcpu=pentium", "does not know the processor"),
        ("llvm -mtriple=riscv64-linux-gnu", "x86-64 and AArch64"),
        ("llvm -mcup=haswell", "no option 'mcup'"),
        ({"kind": "llvm", "mattr": 3}, "list of strings"),
        ("vulkan", "cannot build"),
    ],
)
def test_a_bad_target_is_refused(target, message):
    with pytest.raises(treadle.Error, match=message):
        tir.build(layer(), target)
