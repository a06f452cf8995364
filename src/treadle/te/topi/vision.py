"""Choosing among the boxes that a detector proposes."""

from __future__ import annotations

from collections.abc import Sequence

from treadle import tir
from treadle.dtype import INT64
from treadle.errors import BadValueError, UnsupportedError
from treadle.te.procedure import Procedure
from treadle.te.tensor import Tensor
from treadle.te.topi import shapes
from treadle.te.topi.elementwise import precise
from treadle.te.topi.shapes import ONE, ZERO, Checks, Shape
from treadle.tir import ExprLike, PrimExpr, op

__all__ = ["all_class_non_max_suppression"]

_NONE = tir.index(-1)


def selection_shape(boxes: Shape, scores: Shape) -> tuple[list[PrimExpr], Checks]:
    if len(scores) != 3:
        raise BadValueError(f"`scores` must have 3 axes, not {len(scores)}")
    checks = shapes.require_shape(boxes, [scores[0], scores[2], tir.index(4)], "boxes")
    return [scores[0] * scores[1] * scores[2], tir.index(3)], checks


def require_onnx_format(output_format: str) -> None:
    if output_format != "onnx":
        raise UnsupportedError(f"`output_format` must be 'onnx', not {output_format!r}")


def _scalar(value: Tensor | ExprLike, name: str, checks: Checks) -> PrimExpr:
    if not isinstance(value, Tensor):
        return tir.convert(value)
    checks += shapes.require_shape(value.shape, [ONE] * value.ndim, name)
    return value(*[0] * value.ndim)


def _overlap(a: Sequence[PrimExpr], b: Sequence[PrimExpr]) -> PrimExpr:
    """Intersection over union. Boxes with no area give NaN, which exceeds no threshold."""
    shared = area_a = area_b = tir.const(1, a[0].dtype)
    for axis in range(2):
        low_a, low_b = (op.minimum(box[axis], box[axis + 2]) for box in (a, b))
        high_a, high_b = (op.maximum(box[axis], box[axis + 2]) for box in (a, b))
        shared *= op.maximum(op.minimum(high_a, high_b) - op.maximum(low_a, low_b), 0)
        area_a, area_b = area_a * (high_a - low_a), area_b * (high_b - low_b)
    return shared / (area_a + area_b - shared)


def all_class_non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    max_output_boxes_per_class: Tensor | ExprLike,
    iou_threshold: Tensor | ExprLike,
    score_threshold: Tensor | ExprLike,
    output_format: str = "onnx",
) -> list[Tensor]:
    """ONNX's `NonMaxSuppression`: rows of (batch, class, box), padded with -1, and their number."""
    require_onnx_format(output_format)
    shape, checks = selection_shape(boxes.shape, scores.shape)
    most = _scalar(max_output_boxes_per_class, "max_output_boxes_per_class", checks)
    overlap = _scalar(iou_threshold, "iou_threshold", checks)
    least = _scalar(score_threshold, "score_threshold", checks)
    return _listed(_ranked(boxes, scores, most, overlap, least, checks), shape)


def _ranked(
    boxes: Tensor,
    scores: Tensor,
    most: PrimExpr,
    overlap: PrimExpr,
    least: PrimExpr,
    checks: Checks,
) -> Tensor:
    """For each batch and class, the boxes that are kept, best first, and then -1.

    Each round takes the best candidate and drops those that it overlaps, so nothing is sorted.
    """
    code, count = Procedure("kept", checks), scores.shape[2]
    kept = code.output(scores.shape, INT64)
    with code.grid(scores.shape[:2], count * count) as (b, c):
        candidates = code.allocate(INT64, [count + 1], "candidates")
        left, taken = code.cell("left", 0), code.cell("taken", 0)
        with code.grid([count]) as [box]:
            kept[b, c, box] = _NONE
            candidates[left[0]] = box
            left[0] += (scores(b, c, box) > least).astype(INT64)
        with code.while_loop(op.all(left[0] > 0, taken[0] < most)):
            best, before = code.cell("best", candidates[0]), code.let("before", left[0])
            with code.grid([before]) as [n]:
                box = code.let("box", candidates[n])
                best[0] = tir.Select(scores(b, c, box) > scores(b, c, best[0]), box, best[0])
            kept[b, c, taken[0]] = best[0]
            taken[0] += 1
            left[0] = ZERO
            winner = [code.let("corner", precise(boxes(b, best[0], n))) for n in range(4)]
            with code.grid([before]) as [n]:
                box = code.let("box", candidates[n])
                corners = [precise(boxes(b, box, n)) for n in range(4)]
                is_dropped = op.any(box == best[0], _overlap(winner, corners) > overlap)
                candidates[left[0]] = box
                left[0] += tir.Select(is_dropped, ZERO, ONE)
    return code.tensors()[0]


def _listed(kept: Tensor, shape: Shape) -> list[Tensor]:
    code = Procedure("selected")
    rows, total = code.output(shape, INT64), code.output([ONE], INT64)
    with code.grid(shape) as at:
        rows[at] = _NONE
    total[ZERO] = ZERO
    with code.grid(kept.shape) as (b, c, n), code.if_scope(kept(b, c, n) >= 0):
        for column, value in enumerate([b, c, kept(b, c, n)]):
            rows[total[ZERO], tir.index(column)] = value
        total[ZERO] += 1
    return code.tensors()
