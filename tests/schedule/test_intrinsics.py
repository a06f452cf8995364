"""TVM's tensor intrinsics are the processor's own dot products, and are right on every target."""

import re

import numpy as np
import pytest
from tvm.tir.tensor_intrin import arm_cpu, hexagon, x86

import tvm
from treadle import te, tir
from treadle.codegen.llvm.machine import rendered
from treadle.codegen.llvm.statements import emit_module
from treadle.lowering import lower
from treadle.schedule import Schedule
from treadle.target import Cpu, Target
from treadle.testing.interpreter import interpret
from treadle.tir.dots import Dot

X86, ARM = "llvm -mtriple=x86_64-linux-gnu -mcpu=", "llvm -mtriple=aarch64-linux-gnu -mcpu="
DP4A = [
    (arm_cpu.DP4A_S8S8S32_INTRIN, ("int8", "int8", "int32")),
    (arm_cpu.DP4A_U8S8S32_INTRIN, ("uint8", "int8", "int32")),
    (arm_cpu.DP4A_S8U8S32_INTRIN, ("int8", "uint8", "int32")),
    (arm_cpu.DP4A_U8U8U32_INTRIN, ("uint8", "uint8", "uint32")),
]


def matmul(dtypes, lanes):
    """Of 3 rows and 32 columns, with weights in tiles of a word for each lane."""
    depth = 4 // np.dtype(dtypes[0]).itemsize
    x = te.placeholder((3, 24), dtypes[0])
    w, k = (
        te.placeholder((32 // lanes, 24 // depth, lanes, depth), dtypes[1]),
        te.reduce_axis((0, 24)),
    )

    def element(i, j):
        weight = w[j // lanes, k // depth, j % lanes, k % depth]
        return te.sum(x[i, k].astype(dtypes[2]) * weight.astype(dtypes[2]), k)

    return Schedule(te.create_prim_func([x, w, te.compute((3, 32), element, "C")])), depth


def tensorized(name, dtypes, lanes):
    sch, depth = matmul(dtypes, lanes)
    _, j, k = sch.get_loops("C")
    (_, columns), (outer, inner) = sch.split(j, [None, lanes]), sch.split(k, [None, depth])
    sch.reorder(outer, columns, inner)
    sch.decompose_reduction("C", outer)
    sch.tensorize(columns, name)
    return sch.mod["main"]


def built(func, target="llvm", device=tvm.cpu()):
    def run(*arrays):
        tensors = [tvm.runtime.tensor(array, device) for array in arrays]
        tvm.compile(func, target=target)(*tensors)
        arrays[-1][...] = tensors[-1].numpy()

    return run


def check(func, *runners):
    random, buffers = np.random.default_rng(0), list(func.buffer_map.values())
    x, w, _ = arrays = [np.empty(list(map(int, b.shape)), str(b.dtype)) for b in buffers]
    for array in x, w:
        low, high = np.iinfo(array.dtype).min, np.iinfo(array.dtype).max
        limit = 4096 if array.itemsize > 1 else 256
        array[...] = random.integers(max(low, -limit), min(high, limit), array.shape)
        array[0] = max(low, -limit) or high
    expected = x.astype("int64") @ w.transpose(0, 2, 1, 3).reshape(32, -1).T
    for run in runners:
        arrays[-1][...] = 1
        run(*arrays)
        np.testing.assert_array_equal(arrays[-1], expected)


@pytest.mark.parametrize(
    ("name", "dtype", "lanes", "target", "instruction"),
    [
        (x86.VNNI_DOT_16x4_INTRIN, "uint8", 16, f"{X86}cascadelake", r"vpdpbusd.*zmm"),
        (x86.VNNI_DOT_16x4_INTRIN, "uint8", 16, f"{X86}alderlake", r"vpdpbusd.*ymm"),
        (x86.AVX512_DOT_16x4_INTRIN, "uint8", 16, f"{X86}skylake-avx512", r"vpmaddwd.*zmm"),
        (arm_cpu.ARM_DOT_4x4_i8_SDOT_INTRIN, "int8", 4, f"{ARM}neoverse-n1", "sdot"),
        (arm_cpu.ARM_DOT_4x4_i8_NEON_INTRIN, "int8", 4, f"{ARM}cortex-a53", r"mla.*4s"),
    ],
)
def test_an_intrinsic_is_its_instruction(name, dtype, lanes, target, instruction):
    func, cpu = tensorized(name, (dtype, "int8", "int32"), lanes), Cpu.of(Target(target))
    code = rendered([emit_module({"main": lower(func)}, cpu)], cpu, "s").decode()
    assert re.search(instruction, code)
    assert not re.search(r"pinsr|movzbl|ldrs?b|ld1\s", code)
    check(func, built(func), lambda *arrays: interpret(func, *arrays))


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(hexagon.VRMPY_u8u8i32_INTRIN, "uint8"), (hexagon.VDMPY_i16i16i32_INTRIN, "int16")],
)
def test_another_processor_s_intrinsic_is_right_here(name, dtype):
    func = tensorized(name, (dtype, dtype, "int32"), 32)
    check(func, built(func), built(func, f"{X86}x86-64"))


def with_dp4a(name, dtypes, threads):
    sch, _ = matmul(dtypes, 1)
    i, _, k = sch.get_loops("C")
    outer, inner = sch.split(k, [None, 4])
    if threads:
        sch.bind(i, threads)
    sch.reverse_compute_at(sch.cache_write("C", 0, "local"), i)
    for operand in range(2):
        sch.compute_at(sch.cache_read("C", operand, "shared"), i)
    sch.decompose_reduction("C", outer)
    sch.tensorize(inner, name)
    return sch.mod["main"]


@pytest.mark.parametrize(("name", "dtypes"), DP4A)
def test_dp4a_is_right(name, dtypes):
    func = with_dp4a(name, dtypes, None)
    check(func, built(func), lambda *arrays: interpret(func, *arrays))


@pytest.mark.parametrize(("name", "dtypes"), DP4A[2:])
def test_dp4a_is_right_on_a_gpu(gpu, name, dtypes):
    func = with_dp4a(name, dtypes, "blockIdx.x")
    check(func, built(func, gpu.type, gpu))


@pytest.mark.parametrize("dot", Dot)
def test_each_dot_product_has_the_value_of_its_formula(dot):
    words = [te.placeholder((32,), "int32") for _ in range(3)]
    sch = Schedule(
        te.create_prim_func([*words, te.compute((32,), lambda i: dot(*(x[i] for x in words)), "C")])
    )
    sch.vectorize(*sch.get_loops("C"))
    total, a, b = np.random.default_rng(0).integers(-(2**31), 2**31, (3, 32), "int32")
    a &= 0x0F0F0F0F if dot in (Dot.PAIRS, Dot.NIBBLES, Dot.HALVES) else -1
    formulas = (
        dot.formula(*(tir.const(int(x), "int32") for x in each))
        for each in zip(total, a, b, strict=True)
    )
    got = np.empty(32, "int32")
    built(sch.mod["main"])(total, a, b, got)
    assert got.tolist() == [x.value for x in formulas]
