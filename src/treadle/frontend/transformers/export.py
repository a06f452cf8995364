"""Exports a decoder as one step, which takes the new tokens of any number of sequences in a row.

That is right only if tokens meet nowhere but in attention, and know their places only from their
positions. No list of architectures says so: a trial with shuffled tokens shows it.
"""

from __future__ import annotations

import copy
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from functools import partial
from typing import Any

import torch

from treadle.errors import UnsupportedError
from treadle.frontend.torch import from_exported_program
from treadle.frontend.transformers.attention import HANDLERS, NAME, Handlers, Layer, Mask, mask_of
from treadle.ir.module import IRModule
from treadle.relax.state import state_of
from treadle.runtime.paging import Tile

_TRIAL_LENGTHS = 7, 4
_TOLERANCE = 1e-3
"""Of the largest logit, between two runs in float32 that sum in different orders."""
_LONGEST_CONTEXT = 1 << 17
"""That of a model which states none."""
_CAUSE_SHOWN = 300


@dataclass(frozen=True)
class Exported:
    mod: IRModule
    """Its `main` takes `tokens`, `positions`, the tokens whose logits are `wanted`, and tables."""
    context: int
    vocabulary: int


def from_decoder(model: Any, cache_dtype: str) -> Exported:
    name, config = type(model).__name__, model.config.get_text_config()
    context = getattr(config, "max_position_embeddings", None) or _LONGEST_CONTEXT
    try:
        if model.config.is_encoder_decoder or model.get_output_embeddings() is None:
            raise UnsupportedError("it is not a decoder that gives logits")
        with torch.no_grad():
            context = _with_fixed_frequencies(model := _private(model), context)
            layers, vocabulary = _tried(model, context)
            program = _exported(model, layers, cache_dtype)
        mod = from_exported_program(program, unwrap_unit_return_tuple=True)
        for kept in state_of(mod["main"]).values():
            raise UnsupportedError(f"it changes {kept['name']!r} as it runs")
    except Exception as error:  # a model's own code may raise anything at what it is given
        cause = textwrap.shorten(str(error), _CAUSE_SHOWN)
        raise UnsupportedError(f"cannot serve {name}: {cause}") from error
    return Exported(mod, context, min(vocabulary, model.get_input_embeddings().weight.shape[0]))


def _private(model: Any) -> Any:
    """A copy to change, in float32. It shares the memory of weights that are that already."""
    weights = {id(x): torch.nn.Parameter(x.detach().cpu(), False) for x in model.parameters()}
    return copy.deepcopy(model, weights).cpu().float().eval()


def _with_fixed_frequencies(model: Any, context: int) -> int:
    """Some rotary embeddings change with a text's length. The context ends where they would."""
    for module in model.modules():
        if (kind := getattr(module, "rope_type", None)) in ("dynamic", "longrope"):
            module.rope_type, module.inv_freq = "default", module.original_inv_freq
            if kind == "longrope":
                first = module.config.rope_parameters["original_max_position_embeddings"]
                context = min(context, first)
    return context


def _logits(model: Any, tokens: Any, positions: Any) -> Any:
    """A mask of ones keeps transformers from looking for packed sequences itself."""
    inputs = {"input_ids": tokens[None], "attention_mask": torch.ones_like(tokens)[None]}
    return model(**inputs, position_ids=positions[None], use_cache=False).logits[0]


@contextmanager
def _handled(handlers: Handlers) -> Iterator[None]:
    token = HANDLERS.set(handlers)
    try:
        yield
    finally:
        HANDLERS.reset(token)


def _tried(model: Any, context: int) -> tuple[list[Layer], int]:
    """Compare two short texts, shuffled together, with each alone. Give the layers and logits."""
    random, words = torch.Generator().manual_seed(0), model.get_input_embeddings().weight.shape[0]
    texts = [torch.randint(words, [min(n, context)], generator=random) for n in _TRIAL_LENGTHS]
    model.set_attn_implementation("eager")
    expected = torch.cat([_logits(model, text, torch.arange(len(text))) for text in texts])
    order = torch.randperm(len(expected), generator=random)
    positions = torch.cat([torch.arange(len(text)) for text in texts])[order]
    owners = order < len(texts[0])
    layers, shapes = [], set()

    def attend(query: Any, key: Any, value: Any, layer: Layer) -> Any:
        layers.append(layer)
        shapes.add((key.shape, value.shape))
        key, value = (x.repeat_interleave(query.shape[1] // key.shape[1], 1) for x in (key, value))
        scores = torch.einsum("qhd,khd->hqk", query, key) * layer.scale
        scores = layer.cap * torch.tanh(scores / layer.cap) if layer.cap else scores
        back = positions[:, None] - positions
        seen = (owners[:, None] == owners) & (back >= 0) & (back < (layer.window or context))
        return torch.einsum("hqk,khd->qhd", scores.where(seen, -torch.inf).softmax(-1), value)

    model.set_attn_implementation(NAME)
    with _handled(Handlers(attend, partial(mask_of, context))):
        got = _logits(model, torch.cat(texts)[order], positions)
    if not layers:
        raise UnsupportedError("it has no attention that goes through `AttentionInterface`")
    if len(shapes) > 1:
        raise UnsupportedError("its layers' keys and values differ in shape")
    if not (got - expected[order]).abs().max() <= _TOLERANCE * expected.abs().max():
        raise UnsupportedError(
            "its tokens affect each other outside attention, or it does not place them by "
            "`position_ids`, or its logits are not finite"
        )
    return layers, expected.shape[-1]


class _Step(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any, layers: list[Layer], cache_dtype: str) -> None:
        super().__init__()
        self.model, self.layers, self.cache_dtype = model, layers, cache_dtype

    def forward(self, tokens: Any, positions: Any, wanted: Any, tiles: Any, pages: Any) -> Any:
        layers = enumerate(self.layers)

        def attend(*operands: Any) -> Any:
            number, layer = next(layers)
            options = number, *astuple(layer), self.cache_dtype
            return torch.ops.treadle.paged_attention(*operands[:3], tiles, pages, *options)

        head = self.model.get_output_embeddings()
        with (
            head.register_forward_pre_hook(lambda _, given: given[0].index_select(-2, wanted)),
            _handled(Handlers(attend, lambda sees: Mask(0))),
        ):
            return _logits(self.model, tokens, positions)


def _exported(model: Any, layers: list[Layer], cache_dtype: str) -> Any:
    sizes = {"tokens": [5], "positions": [5], "wanted": [2], "tiles": [3, len(Tile._fields)]}
    examples = {x: torch.zeros(n, dtype=torch.int64) for x, n in (sizes | {"pages": [4]}).items()}
    varying = [{0: torch.export.Dim.DYNAMIC} for _ in examples]
    step = _Step(model, layers, cache_dtype)
    return torch.export.export(step, tuple(examples.values()), dynamic_shapes=varying)
