import pytest
import torch
import torch.ao.quantization.fx._decomposed  # registers the operators

import treadle
from treadle import relax
from treadle.driver.pipeline import simplifying_passes
from treadle.driver.sources import import_source
from treadle.errors import BadValueError
from treadle.ir.transform import Sequential

Q = torch.ops.quantized_decomposed
RANDOM = torch.Generator().manual_seed(0)
S8, U8 = (-128, 127, torch.int8), (0, 255, torch.uint8)
X = torch.randn(3, 5, 8, generator=RANDOM)
W = torch.randint(-8, 8, (6, 8), dtype=torch.int8, generator=RANDOM)
SCALES = torch.rand(6, 2, generator=RANDOM) / 20 + 0.01
ZEROS = torch.randint(-3, 3, (6, 2), generator=RANDOM)
COLUMN, OFFSETS = SCALES[:, 0].clone(), ZEROS[:, 0].clone()
linear = torch.nn.functional.linear


def per_tensor(x):
    steps = Q.quantize_per_tensor(x, 0.02, 7, -100, 127, torch.int8)
    weight = Q.dequantize_per_channel(W, COLUMN.double(), OFFSETS, 0, *S8)
    return steps, linear(Q.dequantize_per_tensor(steps, 0.02, 7, *S8), weight)


def per_channel(x):
    parameters = COLUMN[:5].double(), OFFSETS[:5] + 300, 1, *U8
    steps = Q.quantize_per_channel(x, *parameters)
    return steps, Q.dequantize_per_channel(steps, *parameters, out_dtype=torch.float16)


def dynamic(x):
    chosen = Q.choose_qparams.tensor(x, 0, 255, 1e-7, torch.uint8)
    steps = Q.quantize_per_tensor.tensor(x, *chosen, *U8)
    symmetric = Q.choose_qparams_symmetric.tensor(x, -128, 127, 1e-7, torch.int8)
    return chosen, symmetric, steps, Q.dequantize_per_tensor.tensor(steps, *chosen, *U8)


def per_token(x):
    chosen = Q.choose_qparams_per_token_asymmetric(x, torch.int8)
    steps = Q.quantize_per_token(x, *chosen, *S8)
    weight = Q.dequantize_per_channel_group(W, SCALES, ZEROS.float(), *S8, 4, torch.float32)
    return chosen, steps, linear(Q.dequantize_per_token(steps, *chosen, *S8, torch.float32), weight)


def per_group(x):
    scales = x[0, :, :2].abs() / 50 + 0.01
    return Q.quantize_per_channel_group(x[1], scales, ZEROS[:5], -8, 7, torch.int8, 4)


def fake(x):
    weight = torch.fake_quantize_per_channel_affine(W / 99, COLUMN, OFFSETS.int(), 0, -8, 7)
    return linear(torch.fake_quantize_per_tensor_affine(x, 0.01, 100, 0, 255), weight)


def products(x):
    rows = x.flatten(0, 1)
    whole = torch._int_mm((rows * 30).to(torch.int8), W.T)
    by_hand = linear(x, W.float() * COLUMN[:, None])
    return whole, torch._weight_int8pack_mm(rows, W, COLUMN), by_hand


def weights_of_products(program):
    main = Sequential(simplifying_passes())(import_source(program, {}))["main"]
    calls = {x.var: x.value for x in main.body.bindings if isinstance(x.value, relax.Call)}

    def source(value):
        name = calls[value].op.name.rpartition(".")[2]
        return source(calls[value].args[0]) if name == "permute_dims" else name

    return [source(call.args[1]) for call in calls.values() if call.op.name == "relax.matmul"]


@pytest.mark.parametrize(
    ("function", "weights"),
    [
        (per_tensor, ["dequantize"]),
        (per_channel, []),
        (dynamic, []),
        (per_token, ["dequantize_blocks"]),
        (per_group, []),
        (fake, ["dequantize"]),
        (products, ["center", "dequantize", "dequantize"]),
    ],
)
def test_against_eager(export, assert_same, function, weights):
    varying = [{0: torch.export.Dim.AUTO}] if function is per_token else None
    program = export(function, X, varying=varying)
    assert_same(treadle.compile(program, cache=False)(X.numpy()), function(X))
    assert weights_of_products(program) == weights


def test_a_scale_that_is_not_finite_names_its_node(export):
    scales = COLUMN / 0
    program = export(lambda x: linear(x, Q.dequantize_per_channel(W, scales, None, 0, *S8)), X)
    with pytest.raises(BadValueError, match=r"node 'dequantize_per_channel' .*must be finite"):
        import_source(program, {})
