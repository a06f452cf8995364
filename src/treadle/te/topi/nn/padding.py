"""Padding: with a constant, or with elements of the tensor itself."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from treadle import tir
from treadle.errors import BadValueError
from treadle.te.operation import tabulate
from treadle.te.tensor import Tensor
from treadle.te.topi import shapes
from treadle.te.topi.shapes import Index, Shape
from treadle.tir import ExprLike, IntImm, PrimExpr, op


def _reflected(position: PrimExpr, extent: PrimExpr) -> PrimExpr:
    last = extent - 1
    return last - tir.math.abs(position % op.maximum(last * 2, 1) - last)


EDGE_MODES: dict[str, Callable[[PrimExpr, PrimExpr], PrimExpr]] = {
    "reflect": _reflected,
    "replicate": lambda position, extent: op.minimum(op.maximum(position, 0), extent - 1),
    "circular": lambda position, extent: position % extent,
}
"""Which element stands at a position that may lie outside an axis of some extent."""


def padded_shape(
    shape: Shape, before: Sequence[ExprLike], after: Sequence[ExprLike]
) -> list[PrimExpr]:
    if not len(before) == len(after) == len(shape):
        raise BadValueError(
            f"a tensor of rank {len(shape)} takes {2 * len(shape)} widths of padding, "
            f"not {len(before) + len(after)}"
        )
    padded = [shapes.simplified(n + a + b) for n, a, b in zip(shape, before, after, strict=True)]
    if any(isinstance(extent, IntImm) and extent.value < 0 for extent in padded):
        raise BadValueError(f"the padding crops more than the shape {shapes.shown(shape)} has")
    return padded


def _pads(width: ExprLike) -> bool:
    given = tir.convert(width)
    return not isinstance(given, IntImm) or given.value > 0


def pad(
    data: Tensor,
    pad_before: Sequence[ExprLike],
    pad_after: Sequence[ExprLike] | None = None,
    pad_value: ExprLike = 0.0,
    name: str = "PadInput",
) -> Tensor:
    """Surround a tensor with a constant. A negative width crops."""
    after = pad_before if pad_after is None else pad_after

    def element(i: Index) -> PrimExpr:
        inside = []
        for position, extent, first, last in zip(i, data.shape, pad_before, after, strict=True):
            inside += [tir.index(first, position.dtype) <= position] if _pads(first) else []
            inside += [position < extent + first] if _pads(last) else []
        value = data(*map(op.subtract, i, pad_before))
        return op.if_then_else(op.all(*inside), value, op.cast(pad_value, data.dtype))

    return tabulate(padded_shape(data.shape, pad_before, after), element, name)


def dilate(
    data: Tensor, strides: Sequence[int], dilation_value: ExprLike = 0.0, name: str = "DilatedInput"
) -> Tensor:
    """Move the elements `strides` apart, and fill the gaps with a constant."""
    if len(strides) != data.ndim or any(stride < 1 for stride in strides):
        raise BadValueError(f"`strides` takes {data.ndim} positive sizes, not {strides}")

    def element(i: Index) -> PrimExpr:
        hits = op.all(*(at % stride == 0 for at, stride in zip(i, strides, strict=True)))
        value = data(*map(op.floordiv, i, strides))
        return op.if_then_else(hits, value, op.cast(dilation_value, data.dtype))

    pairs = zip(data.shape, strides, strict=True)
    return tabulate(
        [shapes.simplified(op.maximum((n - 1) * s + 1, 0)) for n, s in pairs], element, name
    )


def edge_pad(
    data: Tensor, before: Sequence[ExprLike], after: Sequence[ExprLike], mode: str
) -> Tensor:
    """Pad in one of `EDGE_MODES`."""
    shape = padded_shape(data.shape, before, after)
    grown = [axis for axis in range(data.ndim) if _pads(before[axis]) or _pads(after[axis])]
    message = f"an axis of extent %d cannot be padded in the mode {mode}"
    extents = [data.shape[axis] for axis in grown]
    checks = [check for n in extents for check in shapes.require(n > 0, message, n)]

    def element(i: Index) -> PrimExpr:
        source = list(map(op.subtract, i, before))
        for axis in grown:
            source[axis] = EDGE_MODES[mode](source[axis], data.shape[axis])
        return data(*source)

    return tabulate(shape, element, f"{mode}_pad", checks)


def _in_mode(mode: str) -> Callable[..., Tensor]:
    def apply(
        data: Tensor, pad_before: Sequence[int], pad_after: Sequence[int] | None = None
    ) -> Tensor:
        return edge_pad(data, pad_before, pad_before if pad_after is None else pad_after, mode)

    apply.__name__ = apply.__qualname__ = f"{mode}_pad"
    return apply


reflect_pad, replicate_pad, circular_pad = map(_in_mode, ["reflect", "replicate", "circular"])
