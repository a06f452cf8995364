"""Treadle's attention, as `AttentionInterface` calls it, and as an exported operator."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers

from treadle.algorithms.paged_attention import paged_attention
from treadle.dtype import DataType
from treadle.errors import UnsupportedError
from treadle.frontend.building.builder import Builder
from treadle.frontend.building.values import Value
from treadle.frontend.torch.registry import converts
from treadle.relax.conversion import const

NAME = "treadle"
_UNREAD = {"position_ids", "cache_position"}


@dataclass(frozen=True)
class Layer:
    """What one call of attention does. A `window` or a `cap` of zero is none."""

    scale: float
    window: int
    cap: float


@dataclass(frozen=True)
class Mask:
    """A causal one. It stands where the model expects a tensor, which it only passes on."""

    window: int


@dataclass(frozen=True)
class Handlers:
    attend: Callable[[Any, Any, Any, Layer], Any]
    """It takes and gives tensors of (token, head, feature)."""
    mask: Callable[[Callable[..., Any]], Mask]


HANDLERS: ContextVar[Handlers] = ContextVar("handlers")


def _attention(
    module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any
) -> tuple[Any, None]:
    if not isinstance(attention_mask, Mask | None):
        raise UnsupportedError("its attention takes a mask or a bias of its own making")
    if others := [x for x, given in options.items() if torch.is_tensor(given) and x not in _UNREAD]:
        raise UnsupportedError(f"its attention takes `{others[0]}`")
    if not getattr(module, "is_causal", True):
        raise UnsupportedError("its attention is not causal")
    window = attention_mask.window if attention_mask else options.get("sliding_window")
    scale = query.shape[-1] ** -0.5 if options.get("scaling") is None else options["scaling"]
    layer = Layer(float(scale), window or 0, float(options.get("softcap") or 0))
    operands = (x.transpose(1, 2)[0] for x in (query, key, value))
    return HANDLERS.get().attend(*operands, layer)[None], None  # type: ignore[call-arg]


transformers.AttentionInterface.register(NAME, _attention)
transformers.AttentionMaskInterface.register(
    NAME, lambda *, mask_function, **_: HANDLERS.get().mask(mask_function)
)


def mask_of(context: int, sees: Callable[..., Any]) -> Mask:
    """`sees` takes the batch, the head, the query and the key. A few queries show its kind."""
    keys, first = torch.arange(context), torch.tensor(0)
    window = int(sees(first, first, keys[-1], keys).sum())
    for query in keys[np.linspace(0, context - 1, 8).astype(int)]:
        seen = sees(first, first, query, keys).expand(context)
        if not torch.equal(seen, (keys <= query) & (keys > query - window)):
            raise UnsupportedError("its attention's mask is neither causal nor a sliding window")
    return Mask(0 if window == context else window)


torch.library.define(
    "treadle::paged_attention",
    "(Tensor query, Tensor key, Tensor value, Tensor tiles, Tensor pages, int layer, float scale,"
    " int window, float cap, str cache_dtype) -> Tensor",
)
torch.library.register_fake(
    "treadle::paged_attention",
    lambda query, key, value, *_: query.new_empty((*query.shape[:2], value.shape[2])),
)


@converts("treadle::paged_attention")
def _converted(
    b: Builder,
    query: Value,
    key: Value,
    value: Value,
    tiles: Value,
    pages: Value,
    layer: int,
    scale: float,
    window: int,
    cap: float,
    cache_dtype: str,
) -> Value:
    """The layer's number is data, so that all layers share a kernel."""
    operands = query, key, value, const([layer], "int64"), tiles, pages
    return b.call(paged_attention, *operands, None, scale, window, cap, DataType(cache_dtype))
