"""The layers of diffusion models, with the parameters' names that Diffusers gives them."""

from __future__ import annotations

from treadle.errors import BadValueError
from treadle.frontend.nn import op
from treadle.frontend.nn.layers import GELU, GroupNorm, Identity, Linear, ReLU, SiLU
from treadle.frontend.nn.module import Module, ModuleList
from treadle.frontend.nn.tensor import Tensor
from treadle.te.topi.options import require_option

_ACTIVATIONS = {None: Identity, "silu": SiLU, "relu": ReLU, "gelu": GELU}


class Timesteps(Module):
    """See `op.get_timestep_embedding`."""

    def __init__(
        self, num_channels: int, flip_sin_to_cos: bool = False, downscale_freq_shift: float = 1
    ) -> None:
        self.num_channels, self.flip_sin_to_cos = num_channels, flip_sin_to_cos
        self.downscale_freq_shift = downscale_freq_shift

    def forward(self, x: Tensor) -> Tensor:
        return op.get_timestep_embedding(
            x, self.num_channels, self.flip_sin_to_cos, self.downscale_freq_shift
        )


class TimestepEmbedding(Module):
    """Two linear layers, on a sample to which a projection of a condition may be added."""

    def __init__(
        self,
        in_channels: int,
        time_embed_dim: int,
        act_fn: str = "silu",
        out_dim: int | None = None,
        post_act_fn: str | None = None,
        cond_proj_dim: int | None = None,
    ) -> None:
        require_option("act_fn", act_fn, _ACTIVATIONS)
        require_option("post_act_fn", post_act_fn, _ACTIVATIONS)
        self.linear_1 = Linear(in_channels, time_embed_dim)
        self.cond_proj = Linear(cond_proj_dim, in_channels, bias=False) if cond_proj_dim else None
        self.linear_2 = Linear(time_embed_dim, out_dim or time_embed_dim)
        self.act, self.post_act = _ACTIVATIONS[act_fn](), _ACTIVATIONS[post_act_fn]()

    def forward(self, sample: Tensor, condition: Tensor | None = None) -> Tensor:
        if condition is not None:
            if self.cond_proj is None:
                raise BadValueError("a `condition` needs a layer made with `cond_proj_dim`")
            sample = sample + self.cond_proj(condition)
        embedding: Tensor = self.post_act(self.linear_2(self.act(self.linear_1(sample))))
        return embedding


class Attention(Module):
    """Attention of (batch, position, feature) to itself, or to the states of an encoder."""

    def __init__(
        self,
        query_dim: int,
        cross_attention_dim: int | None = None,
        heads: int = 8,
        dim_head: int = 64,
        bias: bool = False,
        norm_num_groups: int | None = None,
        out_bias: bool = True,
        scale_qk: bool = True,
    ) -> None:
        self.heads, self.dim_head, self.scale_qk = heads, dim_head, scale_qk
        self.inner_dim = heads * dim_head
        self.to_q = Linear(query_dim, self.inner_dim, bias)
        self.to_k = Linear(cross_attention_dim or query_dim, self.inner_dim, bias)
        self.to_v = Linear(cross_attention_dim or query_dim, self.inner_dim, bias)
        self.group_norm = GroupNorm(norm_num_groups, query_dim) if norm_num_groups else None
        self.to_out = ModuleList([Linear(self.inner_dim, query_dim, out_bias)])

    def forward(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
    ) -> Tensor:
        if self.group_norm is not None:
            hidden_states = self.group_norm(hidden_states, channel_axis=2, axes=[1])
        context = hidden_states if encoder_hidden_states is None else encoder_hidden_states
        projected = [self.to_q(hidden_states), self.to_k(context), self.to_v(context)]
        query, key, value = (x.reshape(*x.shape[:2], self.heads, self.dim_head) for x in projected)
        scale = None if self.scale_qk else 1.0
        mixed = op.scaled_dot_product_attention(query, key, value, attention_mask, scale=scale)
        result: Tensor = self.to_out(mixed.reshape(*mixed.shape[:2], self.inner_dim))
        return result
