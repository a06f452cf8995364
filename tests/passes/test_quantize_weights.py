"""`quantize=` finds a weight however a model holds it."""

import numpy as np
import onnx.parser
import pytest
import torch
from torch import nn

import treadle
from treadle.driver.kernels import Kernels
from treadle.inspection.quantization import relative_error
from treadle.ir.traversal import find
from treadle.relax import Constant


class Formula(nn.Module):
    def __init__(self, formula, *shape):
        super().__init__()
        self.formula, self.weight = formula, nn.Parameter(torch.randn(shape) / 8)

    def forward(self, x):
        return self.formula(x, self.weight)


def floats_left(source, target="cpu"):
    """How many elements the largest constant of floats has, once it is quantised."""
    mod = Kernels(source, target, quantize="int8").mod
    tensors = [constant.data for constant in find(Constant, *mod.functions.values())]
    floats = (x.array for x in tensors if x.dtype.is_float)
    return max((x.size for x in floats if (abs(x) != 1).any()), default=0)  # not Hadamard's matrix


def linear(x, w):
    return nn.functional.linear(x, w, w[:, 0])


FORMULAS = {
    "linear": (linear, (96, 64), torch.bfloat16),
    "cast": (lambda x, w: x.float() @ w.float().T, (96, 64), torch.float16),
    "conv1d": (lambda x, w: torch.addmm(w[0], x.flatten(0, 1), w), (64, 96), torch.float32),
    "left": (lambda x, w: w @ x.mT, (96, 64), torch.float32),
    "vector": (lambda x, w: w @ x[0, 0], (96, 64), torch.float32),
    "expanded": (lambda x, w: x.bmm(w.expand(2, -1, -1)), (64, 96), torch.float32),
    "einsum": (
        lambda x, w: torch.einsum("bshd,edhf->fbes", x.unflatten(2, (4, 16)), w),
        (8, 16, 4, 12),
        torch.float32,
    ),
    "tied": (
        lambda x, w: nn.functional.embedding(x.argmax(-1), w) @ w.T,
        (96, 64),
        torch.float32,
    ),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_a_weight_from_pytorch(name):
    torch.manual_seed(0)
    formula, shape, dtype = FORMULAS[name]
    module, x = Formula(formula, *shape).to(dtype), torch.randn(2, 5, 64, dtype=dtype)
    program = torch.export.export(module, (x,))
    assert floats_left(program) < 200
    got = treadle.compile(program, quantize="int8")(x)
    assert 0.001 < relative_error(got, module.double()(x.double()).detach()) < 0.015


def test_a_weight_that_differs_along_the_batch_stays_as_it_is():
    module, x = Formula(torch.matmul, 2, 64, 32), torch.randn(2, 5, 64)
    assert relative_error(treadle.compile(module, x, quantize="int8")(x), module(x).detach()) < 1e-6


def from_text(nodes, weight):
    header = '<ir_version: 9, opset_import: ["": 18]> m (float[n, 256] x) => (float[n, 256] y)'
    model = onnx.parser.parse_model(f"{header} {{ {nodes} }}")
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    return model


WEIGHT, X = np.split(np.random.default_rng(0).standard_normal((259, 256), "float32") / 16, [256])
GEMM = "[dense] y = Gemm<transB=1>(x, w)"
NESTED = """two = Constant<value_int=2>() t = Transpose(w)
    y = Loop(two, , x) <body = outer (int64 i, bool go, float[n, 256] a) => (bool on, float[n, 256] b) {
        on = Identity(go) first = Less(i, two)
        b = If(first) <else_branch = no () => (float[n, 256] same) { same = Identity(a) },
            then_branch = yes () => (float[n, 256] c) {
                c = Loop(i, , a) <body = inner (int64 j, bool p, float[n, 256] d) => (bool q, float[n, 256] e) {
                    q = Identity(p) [dense] e = MatMul(d, t) }> }> }>"""  # noqa: E501


@pytest.mark.parametrize("nodes", [GEMM, NESTED], ids=["gemm", "nested"])
def test_a_weight_from_onnx(nodes):
    model = from_text(nodes, WEIGHT)
    assert floats_left(model) <= WEIGHT.size / 64
    assert 0.001 < relative_error(treadle.compile(model, quantize="int8")(X), X @ WEIGHT.T) < 0.015
    with pytest.raises(treadle.Error, match="dense': its weight holds a NaN or an infinity"):
        treadle.compile(from_text(nodes, np.where(WEIGHT > 0.2, np.inf, WEIGHT)), quantize="int8")


@pytest.mark.parametrize(
    ("module", "x", "node"),
    [
        (nn.Linear(32, 32), torch.ones(32), "linear"),
        (nn.Embedding(32, 32), torch.tensor([1]), "embedding"),
        (Formula(torch.matmul, 1, 32, 32), torch.ones(2, 32), "matmul"),
    ],
)
def test_a_nan_in_pytorch_s_weight_names_its_node(module, x, node):
    module.weight.data[..., 3, 4] = np.nan
    with pytest.raises(treadle.Error, match=f"cannot quantise node.*'{node}'"):
        treadle.compile(module, x, quantize="int8")


def test_each_format_has_its_own_entry_in_the_cache_and_its_own_file(tmp_path):
    model, results, sizes = from_text(GEMM, WEIGHT), [], []
    for quantize in [None, "int8", "int4"] * 2:
        treadle.compile(model, quantize=quantize).save(file := tmp_path / "model.treadle")
        results.append(relative_error(treadle.load(file)(X), X @ WEIGHT.T))
        sizes.append(file.stat().st_size)
    assert results[0] < 1e-6 < results[1] < 0.015 < results[2] < 0.12
    assert results[:3] == results[3:]
    assert sizes[0] - sizes[1] > 0.65 * WEIGHT.nbytes
    assert sizes[0] - sizes[2] > 0.75 * WEIGHT.nbytes


@pytest.mark.parametrize(("quantize", "limit"), [("int8", 0.015), ("int4", 0.12)])
def test_a_gpu_is_right(gpu, quantize, limit):
    got = treadle.compile(from_text(GEMM, WEIGHT), target=gpu.type, quantize=quantize)(X)
    assert limit / 10 < relative_error(got, X @ WEIGHT.T) < limit


def test_onnx_s_interfaces_take_the_option():
    model = from_text(GEMM, WEIGHT)
    expected = treadle.compile(model, quantize="int4")(X)
    [got] = treadle.InferenceSession(model, quantize="int4").run(None, {"x": X})
    np.testing.assert_array_equal(got, expected)
    [got] = treadle.onnx_backend.run_model(model, X, quantize="int4")
    np.testing.assert_array_equal(got, expected)
    for enter in treadle.compile, treadle.InferenceSession, treadle.onnx_backend.prepare:
        for wrong in "int3", "", True:
            with pytest.raises(ValueError, match='"int8", "int4" or None'):
                enter(model, quantize=wrong)
