"""Fused attention, against its definition."""

import math

import pytest
import torch

from treadle.relax import const, op
from treadle.relax.op.nn.scaled_attention import safe_attention


def defined(query, key, value, bias=0, causal=None, window=None):
    sharing = query.shape[2] // key.shape[2]
    key, value = (x.repeat_interleave(sharing, 2) for x in (key, value))
    scores = torch.einsum("bqhd,bkhd->bhqk", query, key) / math.sqrt(query.shape[3]) + bias
    queries, keys = scores.shape[2:]
    age = torch.arange(queries)[:, None] - torch.arange(keys)
    age += (keys - queries) * (causal == "BottomRight")
    if causal:
        scores = scores.masked_fill((age < 0) | (age >= (window or math.inf)), -math.inf)
    return torch.einsum("bhqk,bkhf->bqhf", scores.softmax(-1), value)


def is_fused(made):
    return len(made.model._executable.device_code[0].kernels) == 1


def test_any_lengths_with_a_bias_and_shared_heads(case):
    shapes = ("b", "q", 4, 8), ("b", "k", 2, 8), ("b", "k", 2, 13), ("b", 1, 1, "k")
    made = case(op.nn.attention, *shapes)
    sizes = [(2, 19, 150), (1, 1, 1), (1, 16, 64), (0, 3, 3), (1, 3, 0)]
    made.matches(defined, *(dict(zip("bqk", x, strict=True)) for x in sizes))
    assert is_fused(made)


@pytest.mark.parametrize(("causal", "window"), [("TopLeft", None), ("BottomRight", 20)])
def test_causal_masks(case, causal, window):
    def body(*operands):
        return op.nn.attention(*operands, causal_mask=causal, window_size=window)

    made = case(body, (1, "q", 2, 16), (1, "k", 2, 16), (1, "k", 2, 16))
    sizes = {"q": 90, "k": 90}, {"q": 21, "k": 100}, {"q": 40, "k": 21}
    made.matches(lambda *x: defined(*x, causal=causal, window=window), *sizes)


@pytest.mark.parametrize(("depth", "fused"), [(128, True), (512, False)])
def test_wide_heads_in_float16(case, depth, fused):
    made = case(op.nn.attention, *[(1, 40, 1, depth)] * 3, dtype="float16")
    made.matches(defined, tolerance=1e-3)
    assert is_fused(made) == fused


@pytest.mark.parametrize("attend", [op.nn.attention, safe_attention])
def test_a_query_that_sees_no_key(case, attend):
    bias = torch.zeros(1, 1, 8, 70).index_fill(2, torch.tensor(3), -math.inf)
    bias[..., 5, :64] = -math.inf  # a whole block of keys, and then some that count
    made = case(lambda *x: attend(*x, const(bias.numpy())), (1, 8, 1, 4), *[(1, 70, 1, 4)] * 2)
    blind = 0.0 if attend is safe_attention else math.nan
    made.matches(lambda *x: defined(*x, bias).nan_to_num(blind))
