"""Compiles a graph by the default rules, for each width of vector, and checks it in float64."""

import ctypes
import logging
import mmap

import ml_dtypes  # noqa: F401 - which names bfloat16
import numpy as np
import pytest
import torch

import treadle
from treadle import relax, tir
from treadle.runtime import host
from treadle.target import Cpu, Target

_TARGETS = ["llvm -mcpu=x86-64-v2", "llvm -mcpu=x86-64-v3", "llvm -mcpu=x86-64-v4"]


def runs_here(target):
    """For a target that names an x86."""
    is_x86 = host.triple().startswith("x86")
    return is_x86 and all(host.features().get(name) for name in Cpu.of(Target(target)).features)


def fenced(array):
    """A copy that ends where an unreadable page begins, so that reading past its end is fatal."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    fence = ctypes.c_void_p(pages.ctypes.data + size)
    assert ctypes.CDLL(None).mprotect(fence, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    copy = pages[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def module(body, shapes, weights, dtype="float32"):
    sizes = {n: tir.SizeVar(n, "int64") for s in shapes for n in s if isinstance(n, str)}
    params = [
        relax.Var(f"x{i}", relax.TensorStructInfo([sizes.get(n, n) for n in shape], dtype))
        for i, shape in enumerate(shapes)
    ]
    builder = relax.BlockBuilder()
    with builder.function("main", params):
        with builder.dataflow():
            result = builder.emit_output(body(*params, *map(relax.const, weights)))
        builder.emit_func_output(result)
    return builder.finalize()


class Case:
    """`body` of inputs and then constant `weights`. A string in a shape is a symbolic size."""

    def __init__(self, target, body, *shapes, weights=(), dtype="float32"):
        self.shapes, self.dtype, self.random = shapes, dtype, np.random.default_rng(0)
        self.weights = [self.draw(shape) for shape in weights]
        self.mod = module(body, shapes, self.weights, dtype)
        self.model = treadle.compile(self.mod, target=target, cache=False)

    def draw(self, shape):
        spread = 3 if self.dtype.startswith("int") else 1
        return np.asarray(spread * self.random.standard_normal(shape)).astype(self.dtype)

    def matches(self, reference, *sizes, tolerance=1e-5):
        """Compare with `reference`, a function of float64 tensors, at each dict of sizes."""
        for values in sizes or [{}]:
            inputs = [self.draw([values.get(n, n) for n in shape]) for shape in self.shapes]
            exact = (torch.from_numpy(x.astype("float64")) for x in (*inputs, *self.weights))
            expected, got = reference(*exact).numpy(), self.model(*map(fenced, inputs))
            got = got.astype("float64")
            assert got.shape == expected.shape
            limit = tolerance * np.abs(expected[np.isfinite(expected)]).max(initial=1)
            np.testing.assert_allclose(got, expected, rtol=0, atol=limit, err_msg=str(values))


@pytest.fixture
def target(request):
    """The x86 levels that this machine can run take turns, so that each meets many shapes."""
    usable = [t for t in _TARGETS if runs_here(t)] or ["cpu"]
    return usable[sum(request.node.name.encode()) % len(usable)]


@pytest.fixture
def case(target, caplog):
    """Makes a `Case`. The test fails if a rule was refused, since the result would be slow."""
    with caplog.at_level(logging.INFO, "treadle.autoschedule"):
        yield lambda *args, flags="", **options: Case(f"{target} {flags}", *args, **options)
    assert [record.getMessage() for record in caplog.get_records("call")] == []
