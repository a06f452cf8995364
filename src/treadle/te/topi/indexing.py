"""Slices, and reads at positions that come from data."""

from __future__ import annotations

from collections.abc import Sequence
from math import nan

from treadle import tir
from treadle.dtype import INT64
from treadle.errors import BadTypeError, BadValueError, UnsupportedError
from treadle.te.operation import tabulate
from treadle.te.procedure import Procedure
from treadle.te.tensor import Tensor
from treadle.te.topi import shapes
from treadle.te.topi.shapes import ONE, ZERO, Checks, Index, Shape
from treadle.te.topi.transform import along
from treadle.tir import ExprLike, IntImm, PrimExpr, op
from treadle.tir.builtin import checked_index

_BEYOND = 2**62
"""No axis is this long, so such a bound means "to the end", and is kept out of arithmetic."""

TAKE_MODES = ("fast", "wrap", "clip", "nan", "strict")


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
        self.shape = list(shape)
        self.strides: list[PrimExpr] = [ONE] * len(shape)
        self.starts: list[PrimExpr] = [ZERO] * len(shape)
        self.checks: Checks = []
        bounds = zip(*map(shapes.wide, (begin, end, steps)), strict=True)
        for axis, cut in zip(shapes.normalize_axes(axes, len(shape)), bounds, strict=True):
            self._cut(axis, *cut)

    def _cut(self, axis: int, begin: PrimExpr, end: PrimExpr, stride: PrimExpr) -> None:
        extent = self.shape[axis]
        self.checks += shapes.require(stride != 0, "the stride of a slice cannot be %d", stride)
        if isinstance(stride, IntImm):
            stride = IntImm(INT64, max(min(stride.value, _BEYOND), -_BEYOND))
        if self._facts.prove(stride < 0):
            first, length = self._walk(extent, begin, end, 0 - stride, rises=False)
        elif self._facts.prove(stride >= 0):
            first, length = self._walk(extent, begin, end, stride, rises=True)
        elif self._inbound:
            first, length = self._walk(extent, begin, end, stride, rises=True)
            message = "with `assume_inbound`, a symbolic stride must be positive, not %d"
            self.checks += shapes.require(stride > 0, message, stride)
        else:
            up = self._walk(extent, begin, end, stride, rises=True)
            down = self._walk(extent, begin, end, 0 - stride, rises=False)
            first, length = (tir.Select(stride > 0, a, b) for a, b in zip(up, down, strict=True))
        self.shape[axis], self.starts[axis], self.strides[axis] = length, first, stride

    def _walk(
        self, extent: PrimExpr, begin: PrimExpr, end: PrimExpr, pace: PrimExpr, rises: bool
    ) -> tuple[PrimExpr, PrimExpr]:
        """Where a slice in one direction starts, and its length."""
        limits = (ZERO, extent) if rises else (tir.index(-1), extent - 1)
        first, last = (self._position(bound, extent, *limits) for bound in (begin, end))
        span = last - first if rises else first - last
        if self._inbound:
            low, high = (first, last) if rises else (last + 1, first + 1)
            within = op.all(low >= 0, low <= high, high <= extent)
            message = "the slice from %d to %d must lie within an axis of extent %d"
            self.checks += shapes.require(within, message, first, last, extent, given=self.shape)
        length = op.ceildiv(span if self._inbound else op.maximum(span, 0), op.maximum(pace, 1))
        return first, self._facts.simplify(length)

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


def slice_scatter(
    input_tensor: Tensor, src: Tensor, start: ExprLike, end: ExprLike, step: ExprLike, axis: int
) -> Tensor:
    """A copy of the tensor, with `src` in place of the slice `start:end:step` of one axis."""
    at = shapes.normalize_axis(axis, input_tensor.ndim)
    cut = Slice(input_tensor.shape, [at], [start], [end], [step], inbound=False)
    checks = cut.checks + shapes.require_shape(src.shape, cut.shape, "src")

    def element(i: Index) -> PrimExpr:
        offset, stride = i[at] - cut.starts[at], cut.strides[at]
        position = offset // stride
        inside = op.all(offset % stride == 0, position >= 0, position < src.shape[at])
        return op.if_then_else(inside, src(*shapes.replaced(i, at, position)), input_tensor(*i))

    return tabulate(input_tensor.shape, element, "T_slice_scatter", checks)


def dynamic_slice_bounds(
    shape: Shape, begin: Tensor, end: Tensor, strides: Tensor, expected: Shape | None = None
) -> list[Tensor]:
    """The lengths and the starts of a slice of each axis, whose bounds are data."""
    rank = shapes.wide([len(shape)])
    named = {"begin": begin, "end": end, "strides": strides}
    checks = [c for name, x in named.items() for c in shapes.require_shape(x.shape, rank, name)]
    code = Procedure("T_slice_bounds", checks)
    lengths, starts = code.output(rank, INT64), code.output(rank, INT64)
    for axis, extent in enumerate(shapes.wide(shape)):
        # Beyond the axis all values mean the same, and within it no arithmetic overflows.
        given = (x(axis).astype(INT64) for x in named.values())
        near = (op.minimum(op.maximum(value, -1 - extent), extent + 1) for value in given)
        first, last, step = map(code.let, named, near)
        cut = Slice([extent], [0], [first], [last], [step], inbound=False)
        lengths[axis], starts[axis] = cut.shape[0], cut.starts[0]
        if expected is not None:
            cut.checks += shapes.require_equal(cut.shape[0], expected[axis], "a slice's lengths")
        code.require(cut.checks)
    return code.tensors()


def dynamic_strided_slice(
    a: Tensor, begin: Tensor, end: Tensor, strides: Tensor, output_shape: Sequence[ExprLike]
) -> Tensor:
    """`output_shape` must be the lengths that `dynamic_slice_bounds` gives."""
    shape = shapes.wide(output_shape)
    _, starts = dynamic_slice_bounds(a.shape, begin, end, strides, shape)

    def element(i: Index) -> PrimExpr:
        return a(*(starts(n) + strides(n).astype(INT64) * at for n, at in enumerate(i)))

    return tabulate(shape, element, "T_dynamic_strided_slice")


def take(
    a: Tensor,
    indices: Tensor | ExprLike,
    axis: int | None = None,
    batch_dims: int = 0,
    mode: str = "fast",
) -> Tensor:
    """NumPy's `take`. In the mode "fast", an index outside `[-n, n)` is an error at run time.

    In the mode "strict", so is a negative one.
    """
    if batch_dims != 0 or mode not in TAKE_MODES:
        raise UnsupportedError(f"take has the modes {TAKE_MODES}, and no batch axes")
    if mode == "nan" and not a.dtype.is_float:
        raise BadTypeError(f"the mode 'nan' needs floats, not {a.dtype}")
    data, at = along(a, axis)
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
        counts_back = given.dtype.is_signed and mode != "strict"
        value = data(*i[:at], checked_index(position, extent, counts_back), *i[after:])
        if mode == "nan":
            inside = op.all(position >= 0, position < extent)
            return op.if_then_else(inside, value, tir.const(nan, a.dtype))
        return value

    return tabulate(shapes.replaced(data.shape, at, *picked), element, "T_take")
