"""Operators of object detection."""

from __future__ import annotations

from treadle import te
from treadle.dtype import INT64
from treadle.ir.node import node
from treadle.relax.op.definition import Operator, define
from treadle.relax.op.inference import extents, require_float, require_integer, require_rank, tensor
from treadle.relax.struct_info import StructInfo, TensorStructInfo, TupleStructInfo
from treadle.te.topi import shapes, vision

__all__ = ["all_class_non_max_suppression"]


@node("relax.vision.all_class_non_max_suppression")
class AllClassNonMaxSuppression(Operator):
    """For each image and class, keep the best boxes that no better one overlaps too much.

    `boxes` is (batch, box, 4), with two opposite corners; `scores` is (batch, class, box). The
    result has a row of (batch, class, box) for each that is kept, then rows of -1; and a count.
    """

    output_format: str = "onnx"

    def infer(
        self,
        boxes: TensorStructInfo,
        scores: TensorStructInfo,
        max_output_boxes_per_class: TensorStructInfo,
        iou_threshold: TensorStructInfo,
        score_threshold: TensorStructInfo,
    ) -> StructInfo:
        vision.require_onnx_format(self.output_format)
        for name, operand in ("boxes", boxes), ("scores", scores):
            require_float(operand, name)
            require_rank(operand, 3, name)
        require_integer(max_output_boxes_per_class, "max_output_boxes_per_class")
        corners, grid = extents(boxes), extents(scores)
        shape = 2 if corners is None or grid is None else vision.selection_shape(corners, grid)[0]
        return TupleStructInfo([tensor(s, INT64, boxes, scores) for s in (shape, [shapes.ONE])])

    def lower(
        self,
        boxes: te.Tensor,
        scores: te.Tensor,
        most: te.Tensor,
        overlap: te.Tensor,
        least: te.Tensor,
    ) -> list[te.Tensor]:
        return vision.all_class_non_max_suppression(boxes, scores, most, overlap, least)


all_class_non_max_suppression = define(AllClassNonMaxSuppression)
