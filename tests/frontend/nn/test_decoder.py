"""A small decoder that keeps its keys and values in caches, against PyTorch with none."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from treadle.frontend import nn
from treadle.frontend.nn import op, spec

VOCABULARY, WIDTH, HEADS, SHARED, DEPTH, LAYERS = 50, 32, 4, 2, 8, 2


class Block(nn.Module):
    def __init__(self):
        self.norm = nn.RMSNorm(WIDTH, -1, bias=False)
        self.qkv = nn.Linear(WIDTH, (HEADS + 2 * SHARED) * DEPTH)
        self.keys, self.values = (nn.KVCache(4, [SHARED, DEPTH]) for _ in range(2))
        self.mlp = nn.ModuleList(
            [nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 48), nn.GELU(), nn.Linear(48, WIDTH)]
        )

    def forward(self, x, total):
        count = x.shape[0]
        heads = self.qkv(self.norm(x)).reshape(count, HEADS + 2 * SHARED, DEPTH)
        q, k, v = op.split(heads, [HEADS, HEADS + SHARED], axis=1)
        self.keys.append(k)
        self.values.append(v)
        q, k, v = (op.unsqueeze(t, 0) for t in (q, self.keys.view(total), self.values.view(total)))
        positions = op.unsqueeze(op.arange(count, dtype="int64") + (total - count), 1)
        seen = op.arange(total, dtype="int64") <= positions
        x = x + op.scaled_dot_product_attention(q, k, v, seen).reshape(count, WIDTH)
        return x + self.mlp(x)


class OutlinedBlock(Block):
    define_subroutine = True


class Decoder(nn.Module):
    def __init__(self, block):
        self.embedding = nn.Embedding("vocabulary", WIDTH)
        self.blocks = nn.ModuleList(block() for _ in range(LAYERS))

    def extend(self, tokens, total):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, total)
        return x @ op.permute_dims(self.embedding.weight)


def reference(state, tokens):
    state = {name: torch.tensor(value).double() for name, value in state.items()}
    x = state["embedding.weight"][tokens]
    for n in range(LAYERS):
        own = {name.removeprefix(f"blocks.{n}."): value for name, value in state.items()}
        qkv, norm, up, down = (
            (own[f"{part}.weight"], own[f"{part}.bias"])
            for part in ("qkv", "mlp.0", "mlp.1", "mlp.3")
        )
        heads = functional.linear(functional.rms_norm(x, [WIDTH], own["norm.weight"], 1e-5), *qkv)
        q, k, v = heads.reshape(len(x), -1, DEPTH).transpose(0, 1).split([HEADS, SHARED, SHARED])
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + mixed.transpose(0, 1).reshape(x.shape)
        hidden = functional.linear(functional.layer_norm(x, [WIDTH], *norm), *up)
        x = x + functional.linear(functional.gelu(hidden), *down)
    return (x @ state["embedding.weight"].T).numpy()


def specification(mode):
    modes = {"param_mode": mode, "effect_mode": mode}
    return {"extend": {"tokens": spec.Tensor(["count"], "int64"), "total": int, "$": modes}}


@pytest.mark.parametrize(("block", "mode"), [(Block, "plain"), (OutlinedBlock, "packed")])
def test_a_prompt_and_then_single_tokens(block, mode):
    model, random = Decoder(block), np.random.default_rng(0)
    state = {
        name: np.float32(
            random.normal(0, 0.3, [n if isinstance(n, int) else VOCABULARY for n in weight.shape])
        )
        for name, weight in model.named_parameters()
    }
    model.load_state_dict(state)
    extend = model.jit(specification(mode), out_format="numpy")["extend"]
    tokens = random.integers(0, VOCABULARY, 24)
    steps = [(0, 19), (19, 20), (20, 21), (21, 24)]
    logits = np.concatenate([extend(tokens[start:end], total=end) for start, end in steps])
    np.testing.assert_allclose(logits, reference(state, tokens), atol=1e-4)


def test_equal_layers_share_one_subroutine():
    mod, _ = Decoder(OutlinedBlock).export_tvm(specification("plain"))
    names = {var.name_hint for var in mod.functions}
    assert names == {"_initialize_effect", "extend", "outlined_block"}
