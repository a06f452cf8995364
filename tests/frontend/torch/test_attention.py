"""`scaled_dot_product_attention` with a mask, which must stay one kernel."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import treadle
from treadle.frontend.torch import from_exported_program
from treadle.passes import FoldConstant, RecognizeComposites


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_masked_row_is_zero_and_nan_is_kept(dtype, export, assert_same):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 2, 2, 70, 8, dtype=dtype)
    mask = torch.rand(2, 1, 70, 70) > 0.5
    mask[0, 0, 3] = mask[1, 0, 5, :66] = False
    q[1, 0, 9, 0] = torch.nan
    result = treadle.compile(export(F.scaled_dot_product_attention, q, k, v, mask))(q, k, v, mask)
    weights = (q @ k.mT / 8**0.5).masked_fill(~mask, -torch.inf).softmax(-1)
    weights[0, :, 3] = 0
    assert_same(result, weights @ v)


@pytest.mark.parametrize("shown", [[True, True, True], [True, False, True]])
def test_a_mask_is_not_broadcast(shown, export, assert_same):
    def attend(x):
        mask = torch.tensor(shown).expand(x.shape[0], 1, 3, 3)
        return F.scaled_dot_product_attention(x, x, x, mask)

    x = torch.randn(2, 2, 3, 4)
    mod = from_exported_program(export(attend, x, varying=[{0: Dim("batch")}]))
    text = RecognizeComposites()(FoldConstant()(mod)).script()
    assert "broadcast_to" not in text
    assert ("R.where" in text) != all(shown)
    assert_same(treadle.compile(mod)(x), attend(x))


@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn"])
def test_the_operators_that_pytorch_chooses_on_cuda(export, kernel):
    """They cannot run on the CPU, but they can be traced there."""
    q, (k, v), bias = torch.randn(1, 2, 3, 8), torch.randn(2, 1, 2, 8, 8), torch.randn(1, 2, 3, 8)
    operator = getattr(torch.ops.aten, f"_scaled_dot_product_{kernel}_attention")

    def attend(q, k, v, bias):
        extra = () if kernel == "flash" else (bias, False)
        return operator(q, k, v, *extra, is_causal=True, scale=0.5)[0]

    seen = torch.ones(3, 8, dtype=torch.bool).tril(5 if kernel == "flash" else 0)
    mask = torch.where(seen, 0 if kernel == "flash" else bias, -torch.inf)
    result = treadle.compile(export(attend, q, k, v, bias))(q, k, v, bias)
    expected = F.scaled_dot_product_attention(q, k, v, mask, scale=0.5)
    torch.testing.assert_close(torch.from_numpy(result), expected)


@torch.no_grad()
def test_the_fused_layers_of_an_encoder(export, assert_same):
    """A mask of floats hides wherever it is not zero, and a query that sees nothing gives NaN."""
    torch.manual_seed(0)
    x, (qkv, out, up) = torch.randn(2, 3, 8), torch.randn(40, 8).split([24, 8, 8])
    projections, norm = (qkv, qkv[:, 0], out, out[0]), (up[1], up[2])
    projections = [weight.contiguous() for weight in projections]
    keys = torch.tensor([[0, 0, 0.5], [1, 1, 1]])

    def fused(x, keys, pairs):
        attend = partial(torch._native_multi_head_attention, x, x * 2, x + 1, 8, 2, *projections)
        rest = True, True, 1e-3, *norm, *norm[::-1], up, up[0], out, out[1]
        layer = torch._transformer_encoder_layer_fwd(x, 8, 2, *projections, *rest, pairs, 2)
        return attend(keys, True, True, 1), attend(pairs[0, 0], True, False, 0), layer

    args = x, keys, torch.eye(3, dtype=torch.bool).repeat(2, 2, 1, 1)
    assert_same(treadle.compile(export(fused, *args))(*args), fused(*args))
