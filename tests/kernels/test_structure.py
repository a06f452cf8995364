"""Each product and transpose takes its fast path: vectorised, parallel, packed and blocked."""

import ctypes
import re
from types import SimpleNamespace

import numpy as np
import pytest
from compiled_cases import module

import treadle
from treadle import tir
from treadle.autoschedule.rules import default_schedule
from treadle.driver.kernels import Kernels
from treadle.driver.stages import Stages
from treadle.ir.traversal import find
from treadle.kernels.definition import known
from treadle.kernels.plan import PLANS, Plan
from treadle.lowering import lower
from treadle.relax import op
from treadle.runtime import executable, threads
from treadle.target import Cpu, Target
from treadle.tuning.records import kernels_of

NEON = "llvm -mtriple=aarch64-linux-gnu"


def linear(x, w):
    return op.matmul(x, op.permute_dims(w))


def plans_of(made, target):
    """Those of the model's only contraction."""
    cpu = Cpu.of(Target(target))
    kernels = kernels_of(Kernels(made.mod, target).mod).values()
    blocks = find(tir.Block, *(default_schedule(x, cpu).mod["main"] for x in kernels))
    [plans] = [block.annotations[PLANS] for block in blocks if PLANS in block.annotations]
    return list(map(Plan.read, plans))


def lowered(made, target):
    return list(map(lower, kernels_of(Kernels(made.mod, target).scheduled).values()))


def accumulations(kernels):
    """The lanes of each store that adds a product to a register tile."""
    stores = (x for x in find(tir.BufferStore, *kernels) if x.buffer.name == "tile")
    return [x.value.dtype.lanes for x in stores if isinstance(getattr(x.value, "b", 0), tir.Mul)]


@pytest.mark.parametrize(
    ("body", "shapes", "weights", "readings"),
    [
        (op.matmul, [("m", 384)], [(384, 384)], ["panels"]),
        (op.matmul, [(1, 384)], [(384, 384)], ["panels"]),
        (op.matmul, [("m", 384)], [(384, 2)], ["dot"]),
        (op.matmul, [(1, 384), (384, 384)], [], ["in place"]),
        (op.matmul, [(64, 384), (384, 384)], [], ["packed"]),
        (op.matmul, [("m", "k"), ("k", "n")], [], ["in place", "in place", "packed"]),
        (op.matmul, [("m", 384), (384,)], [], ["dot"]),
        (linear, [(4, 384), (384, 384)], [], ["dot"]),
        (linear, [("b", "m", 384), (384, 384)], [], ["dot", "dot", "packed"]),
        (op.nn.conv2d, [("n", 32, 64, 1)], [(96, 32, 5, 1)], ["panels"]),
        (op.nn.conv1d, [("n", 96, "t"), (96, 96, 3)], [], ["panels"]),
        (op.nn.conv1d_transpose, [("n", 96, "t")], [(96, 96, 3)], ["panels"]),
    ],
)
def test_a_contraction_has_its_variants_in_vectors_and_in_parallel(
    case, target, body, shapes, weights, readings
):
    made = case(body, *shapes, weights=weights)
    assert [plan.reading for plan in plans_of(made, target)] == readings
    kernels = lowered(made, target)
    assert set(accumulations(kernels)) == {Cpu.of(Target(target)).vector_bytes // 4}
    assert any(loop.kind == tir.ForKind.PARALLEL for loop in find(tir.For, *kernels))


@pytest.mark.parametrize(
    ("target", "fma", "accumulators"),
    [
        ("llvm -mtriple=x86_64-linux-gnu -mcpu=x86-64-v3", r"vfmadd\w+.*%ymm(\d+)$", 12),
        ("llvm -mtriple=x86_64-linux-gnu -mcpu=x86-64-v4", r"vfmadd\w+.*%zmm(\d+)$", 24),
        (NEON, r"fmla\s+v(\d+)\.4s", 24),
    ],
)
def test_the_tile_stays_in_registers(target, fma, accumulators):
    mod = module(op.matmul, [(128, 768)], [np.ones((768, 96), "float32")])
    [text] = Stages(target).show(mod, {}, "asm").values()
    loop = max(re.split(r"^\.LBB.*", text, flags=re.M), key=lambda x: len(re.findall(fma, x, re.M)))
    steps = loop[: [*re.finditer(fma, loop, re.M)][-1].end()]
    assert len(set(re.findall(fma, steps, re.M))) == accumulators
    assert not re.search(r"vmov\w+\s+%[yz]mm\d+, .*\(|st[rp]\s+q", steps)
    assert re.search("prefetch|prfm", loop)


def test_a_deep_sum_is_taken_in_k_blocks(case, target):
    [kernel] = lowered(case(op.matmul, (48, 3072), weights=[(3072, 96)]), target)
    loops = [x for x in find(tir.For, kernel) if x.kind == tir.ForKind.SERIAL]
    extents = [known(x.extent) for x in loops if accumulations([x]) and known(x.extent)]
    assert extents == [3072 // 256, 256 // 2]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("is_widened", [False, True])
def test_narrow_weights_are_widened_in_the_kernel(case, target, dtype, is_widened):
    def body(x, w):
        return linear(x.astype("float32"), w.astype("float32")) if is_widened else linear(x, w)

    shapes = [("m", 256), (96, 256)]
    made = case(body, *shapes[: 1 + is_widened], weights=shapes[1 + is_widened :], dtype=dtype)
    [kernel] = kernels_of(Kernels(made.mod, target).mod).values()
    assert [x.dtype for x in kernel.buffer_map.values()][:2] == [dtype, dtype]
    assert set(accumulations(lowered(made, target))) == {Cpu.of(Target(target)).vector_bytes // 4}
    tolerance = 1e-5 if is_widened else 1e-2
    made.matches(lambda x, w: x @ w.T, {"m": 1}, {"m": 7}, {"m": 70}, tolerance=tolerance)


@pytest.mark.parametrize("shape", [(2, 40, 9, 9), ("n", 40, "h", "w"), ("n", "c", "h", "w")])
def test_a_transpose_shuffles_and_never_gathers(case, target, shape):
    made = case(lambda x: op.permute_dims(x, [0, 2, 3, 1]), shape)
    [text] = Stages(target).show(made.mod, {}, "llvm").values()
    assert "shufflevector" in text
    assert "gather" not in text
    assert "load float," not in text


@pytest.fixture
def pool(monkeypatch):
    """Stands in for a pool of `threads.value`. It runs tasks backwards, and keeps `counts`."""
    made = SimpleNamespace(counts=[], threads=ctypes.c_int64(16))
    task = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)

    @ctypes.CFUNCTYPE(ctypes.c_int32, task, ctypes.c_void_p, ctypes.c_int64)
    def backwards(run, closure, count):
        made.counts.append(count)
        return max(run(closure, k, k + 1) for k in reversed(range(count)))

    def symbols(code, size):
        entry = ctypes.cast(backwards, ctypes.c_void_p).value
        return {threads.PARALLEL_FOR: entry, threads.THREAD_COUNT: ctypes.addressof(made.threads)}

    monkeypatch.setattr(executable, "pool_symbols", symbols)
    return made


@pytest.mark.parametrize(
    ("shapes", "weights", "least"),
    [
        ([(128, 384)], [(384, 384)], 64),
        ([(49, 2048)], [(2048, 512)], 48),
        ([(1, 16384), (16384, 96)], [], 32),
    ],
)
def test_there_are_tasks_for_sixteen_threads(case, pool, shapes, weights, least):
    made = case(op.matmul, *shapes, weights=weights)
    model, inputs = made.model, list(map(made.draw, shapes))
    pool.counts.clear()
    result = model(*inputs)
    assert max(pool.counts) >= least
    for pool.threads.value in 1, 2, 3, 64:
        np.testing.assert_array_equal(model(*inputs), result)


def test_only_enough_work_goes_to_the_pool(pool):
    model = treadle.compile(module(op.exp, [("m", "n")], []), cache=False)
    model(np.ones((30, 70), "float32"))
    assert not pool.counts
    model(np.ones((300, 70), "float32"))
    assert pool.counts
