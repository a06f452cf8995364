"""Slices, and reads at positions that come from data."""

from __future__ import annotations

from collections.abc import Sequence
from math import nan

from treadle import tir
from treadle.dtype import INT64
from treadle.errors import BadTypeError, BadValueError, UnsupportedError
from treadle.te.operation import tabulate
from treadle.te.tensor import Tensor
from treadle.te.topi import shapes
from treadle.te.topi.shapes import ONE, ZERO, Checks, Index, Shape
from treadle.te.topi.transform import reshape
from treadle.tir import ExprLike, IntImm, PrimExpr, op
from treadle.tir.builtin import checked_index

_BEYOND = 2**62
"""No axis is this long, so such a bound means "to the end", and is kept out of arithmetic."""

TAKE_MODES = ("fast", "wrap", "clip", "nan")


class Slice:
    """Python's `begin:end:stride` on some axes of a shape: where each starts, and its length.

    With `inbound`, the bounds are not clamped: `checks` holds them to the axis.
    """

    def __init__(
        self,
        shape: Shape,
        axes: Sequence[int],
        begin: Sequence[ExprLike],
        end: Sequence[ExprLike],
        strides: Sequence[ExprLike] | None,
        inbound: bool,
    ) -> None:
        steps = [1] * len(axes) if strides is None else strides
        require_one_for_each_axis(axes, begin, end, steps)
        self._facts, self._inbound = shapes.facts_of(shape), inbound
        self.shape, self.strides = list(shape), [ONE] * len(shape)
        self.starts: list[PrimExpr] = [ZERO] * len(shape)
        self.checks: Checks = []
        bounds = zip(*map(shapes.wide, (begin, end, steps)), strict=True)
        for axis, cut in zip(shapes.normalize_axes(axes, len(shape)), bounds, strict=True):
            self._cut(axis, *cut)

    def _cut(self, axis: int, begin: PrimExpr, end: PrimExpr, stride: PrimExpr) -> None:
        if not isinstance(stride, IntImm):
            raise UnsupportedError(f"the stride of a slice must be a constant, not {stride}")
        if not stride:
            raise BadValueError("the stride of a slice cannot be 0")
        extent, step = self.shape[axis], max(min(stride.value, _BEYOND), -_BEYOND)
        limits = (ZERO, extent) if step > 0 else (tir.index(-1), extent - 1)
        first, last = (self._position(bound, extent, *limits) for bound in (begin, end))
        span = last - first if step > 0 else first - last
        if self._inbound:
            low, high = (first, last) if step > 0 else (last + 1, first + 1)
            within = op.all(low >= 0, low <= high, high <= extent)
            message = "the slice from %d to %d must lie within an axis of extent %d"
            self.checks += shapes.require(within, message, first, last, extent, given=self.shape)
        length = op.ceildiv(span if self._inbound else op.maximum(span, 0), abs(step))
        self.shape[axis] = self._facts.simplify(length)
        self.starts[axis], self.strides[axis] = first, IntImm(INT64, step)

    def _position(self, at: PrimExpr, extent: PrimExpr, low: PrimExpr, high: PrimExpr) -> PrimExpr:
        if isinstance(at, IntImm) and abs(at.value) >= _BEYOND:
            return high if at.value > 0 else low
        if self._facts.prove(at < 0):
            at = at + extent
        elif not (self._inbound or self._facts.prove(at >= 0)):
            at = tir.Select(at < 0, at + extent, at)
        clamped = at if self._inbound else op.minimum(op.maximum(at, low), high)
        return self._facts.simplify(clamped)  # type: ignore[no-any-return]

    def source(self, index: Index) -> list[PrimExpr]:
        triples = zip(index, self.strides, self.starts, strict=True)
        return [position * stride + start for position, stride, start in triples]


def require_one_for_each_axis(axes: Sequence[object], *bounds: Sequence[object]) -> None:
    if any(len(given) != len(axes) for given in bounds):
        raise BadValueError(
            f"a slice of {len(axes)} axes needs as many values in each of `begin`, `end` and "
            f"`strides`, but they have {[len(given) for given in bounds]}"
        )


def strided_slice(
    a: Tensor,
    begin: Sequence[ExprLike],
    end: Sequence[ExprLike],
    strides: Sequence[ExprLike] | None = None,
    axes: Sequence[int] | None = None,
    slice_mode: str = "end",
    assume_inbound: bool = False,
) -> Tensor:
    if slice_mode != "end":
        raise UnsupportedError(f"`slice_mode` must be 'end', not {slice_mode!r}")
    named = range(len(begin)) if axes is None else axes
    cut = Slice(a.shape, named, begin, end, strides, assume_inbound)
    return tabulate(cut.shape, lambda i: a(*cut.source(i)), "T_strided_slice", cut.checks)


def take(
    a: Tensor,
    indices: Tensor | ExprLike,
    axis: int | None = None,
    batch_dims: int = 0,
    mode: str = "fast",
) -> Tensor:
    """NumPy's `take`. In the mode "fast", an index outside `[-n, n)` is an error at run time."""
    if batch_dims != 0 or mode not in TAKE_MODES:
        raise UnsupportedError(f"take has the modes {TAKE_MODES}, and no batch axes")
    if mode == "nan" and not a.dtype.is_float:
        raise BadTypeError(f"the mode 'nan' needs floats, not {a.dtype}")
    data = reshape(a, [-1]) if axis is None and a.ndim != 1 else a
    at = shapes.normalize_axis(axis or 0, data.ndim)
    extent = data.shape[at]
    picked = indices.shape if isinstance(indices, Tensor) else ()
    after = at + len(picked)

    def element(i: Index) -> PrimExpr:
        given = indices(*i[at:after]) if isinstance(indices, Tensor) else tir.index(indices)
        position = given.astype(INT64)
        if mode == "wrap":
            position = position % op.maximum(extent, 1)
        elif mode == "clip":
            position = op.maximum(op.minimum(position, extent - 1), 0)
        value = data(*i[:at], checked_index(position, extent, given.dtype.is_signed), *i[after:])
        if mode == "nan":
            inside = op.all(position >= 0, position < extent)
            return op.if_then_else(inside, value, tir.const(nan, a.dtype))
        return value

    return tabulate(shapes.replaced(data.shape, at, *picked), element, "T_take")
