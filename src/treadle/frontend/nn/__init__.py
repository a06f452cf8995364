"""Models written as PyTorch-like modules, whose methods are traced into Relax functions."""

from treadle.frontend.nn import methods, op, spec  # noqa: F401 - `methods` sets them
from treadle.frontend.nn.diffusion import Attention, TimestepEmbedding, Timesteps
from treadle.frontend.nn.effects import Effect, IOEffect, KVCache
from treadle.frontend.nn.layers import (
    GELU,
    Conv1D,
    Conv2D,
    Conv3D,
    ConvTranspose1D,
    Embedding,
    GroupNorm,
    Identity,
    LayerNorm,
    Linear,
    ReLU,
    RMSNorm,
    SiLU,
)
from treadle.frontend.nn.module import Module, ModuleDict, ModuleList
from treadle.frontend.nn.mutator import Mutator
from treadle.frontend.nn.tensor import (
    IntExpr,
    Object,
    Parameter,
    Tensor,
    get_default_dtype,
    set_default_dtype,
    wrap_nested,
)

__all__ = [
    "GELU",
    "Attention",
    "Conv1D",
    "Conv2D",
    "Conv3D",
    "ConvTranspose1D",
    "Effect",
    "Embedding",
    "GroupNorm",
    "IOEffect",
    "Identity",
    "IntExpr",
    "KVCache",
    "LayerNorm",
    "Linear",
    "Module",
    "ModuleDict",
    "ModuleList",
    "Mutator",
    "Object",
    "Parameter",
    "RMSNorm",
    "ReLU",
    "SiLU",
    "Tensor",
    "TimestepEmbedding",
    "Timesteps",
    "get_default_dtype",
    "op",
    "set_default_dtype",
    "spec",
    "wrap_nested",
]
