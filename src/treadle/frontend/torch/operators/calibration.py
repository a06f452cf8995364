"""The operators that choose a scale and a zero point from the range of a tensor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import fx

from treadle import tir
from treadle.dtype import FLOAT32, DataType
from treadle.errors import UnsupportedError
from treadle.frontend.building.builder import Builder
from treadle.frontend.building.quantization import Chooser, choose_parameters
from treadle.frontend.building.values import Value
from treadle.frontend.torch.operators.quantization import (
    affine_blocks,
    block_counts,
    decomposed,
    integers_for,
    limits_of,
)
from treadle.frontend.torch.registry import Size, converts
from treadle.te.topi.shapes import ONE, is_constant, size
from treadle.tir import PrimExpr, Select, math
from treadle.tir.op import maximum, minimum


@dataclass(frozen=True)
class _Grid:
    """The integers from `first` to `last`. Each method maps a range that holds 0 onto them."""

    first: int
    last: int
    least_scale: float
    real: DataType
    """The dtype that each step is rounded to."""

    def _rounded(self, x: PrimExpr) -> PrimExpr:
        return x.astype(self.real).astype(FLOAT32)

    def _scale(self, span: PrimExpr, steps: float) -> PrimExpr:
        return self._rounded(maximum(self._rounded(span) / float(steps), self.least_scale))

    def _zero(self, whole: PrimExpr) -> PrimExpr:
        held = minimum(maximum(whole, float(self.first)), float(self.last))
        return held.astype(integers_for(self.first, self.last))

    def _middle(self) -> PrimExpr:
        return self._zero(tir.const(int((self.first + self.last + 1) / 2), FLOAT32))

    def asymmetric(self, low: PrimExpr, high: PrimExpr) -> list[PrimExpr]:
        scale = self._scale(high - low, self.last - self.first)
        return [scale, self._zero(self.first - math.nearbyint(self._rounded(low / scale)))]

    def symmetric(self, low: PrimExpr, high: PrimExpr) -> list[PrimExpr]:
        return [self._scale(maximum(-low, high), (self.last - self.first) / 2), self._middle()]

    def unclipped(self, low: PrimExpr, high: PrimExpr) -> list[PrimExpr]:
        return [maximum(self._scale(low, self.first), self._scale(high, self.last)), self._middle()]

    def from_nearer_end(self, low: PrimExpr, high: PrimExpr) -> list[PrimExpr]:
        scale = self._scale(high - low, self.last - self.first)
        low, high = self._rounded(low / scale), self._rounded(high / scale)
        is_low = (self.first + low) + (self.last + high) > 0
        zero = self._rounded(Select(is_low, self.first - low, self.last - high))
        return [scale, self._zero(math.nearbyint(zero))]


def _for_tensor(b: Builder, x: Value, choose: Chooser) -> list[Value]:
    return [b.reshape(v, [ONE]) for v in choose_parameters(b, x, range(x.rank), choose)]


def _for_tokens(b: Builder, x: Value, choose: Chooser) -> list[Value]:
    return [b.reshape(v, [*v.shape, ONE]) for v in choose_parameters(b, x, [x.axis(-1)], choose)]


@decomposed("choose_qparams.tensor")
def per_tensor(b: Builder, x: Value, first: int, last: int, eps: float) -> list[Value]:
    return _for_tensor(b, x, _Grid(first, last, eps, x.dtype).asymmetric)


@decomposed("choose_qparams_symmetric.tensor")
def symmetric_per_tensor(
    b: Builder, x: Value, first: int, last: int, eps: float, *, node: fx.Node
) -> list[Value]:
    is_unsigned = torch.uint8 in (*node.args, *node.kwargs.values())
    scale, _ = _for_tensor(b, x, _Grid(first, last, eps, x.dtype).symmetric)
    return [scale, Value.constant(np.array([128 * is_unsigned]))]


@decomposed("choose_qparams_per_token")
def symmetric_per_token(b: Builder, x: Value) -> list[Value]:
    real = FLOAT32 if x.dtype == "float16" else x.dtype
    return _for_tokens(b, x, _Grid(-127, 127, 1e-5 / 127, real).symmetric)


@decomposed("choose_qparams_per_token_asymmetric _choose_qparams_per_token_asymmetric_impl")
def per_token(b: Builder, x: Value) -> list[Value]:
    return _for_tokens(b, x, _Grid(-128, 127, float(FLOAT32.finfo.eps), x.dtype).from_nearer_end)


_MAPPINGS = {
    "ASYMMETRIC": _Grid.asymmetric,
    "SYMMETRIC": _Grid.symmetric,
    "SYMMETRIC_NO_CLIPPING_ERR": _Grid.unclipped,
}


@converts("torchao::choose_qparams_affine")
def per_block(
    b: Builder,
    x: Value,
    mapping: str,
    block_size: Sequence[Size],
    target_dtype: torch.dtype,
    first: int | None,
    last: int | None,
    eps: float | None,
    scale_dtype: torch.dtype | None,
    zero_point_dtype: torch.dtype | None,
    keepdim: bool,
) -> list[Value]:
    if mapping not in _MAPPINGS:
        raise UnsupportedError(f"the mapping {mapping!r} is not supported")
    least_scale = float(x.dtype.finfo.smallest_normal) if eps is None else eps
    first, last = limits_of(target_dtype, first, last)
    grid = _Grid(first, last, least_scale, x.dtype)
    blocks = affine_blocks(b, x, block_size)
    counts = block_counts(b, x, blocks)
    shape, within, kept = [], [], []
    for extent, block, count in zip(x.shape, blocks, counts, strict=True):
        if block:
            shape.append(count)
            kept.append(count)
        if block != 1:
            within.append(len(shape))
            shape.append(tir.index(block) if block else extent)
    if not within and not is_constant(size(shape), 1):
        raise UnsupportedError("a block must have more than one element")
    chosen = choose_parameters(b, b.reshape(x, shape), within, partial(_MAPPINGS[mapping], grid))
    return [b.reshape(v, counts if keepdim else kept) for v in chosen]
