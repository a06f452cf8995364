"""What the struct-info rules of tensor operators share. Any fact of an operand may be unknown."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from treadle.dtype import VOID, DataType
from treadle.errors import BadTypeError, BadValueError
from treadle.relax.expr import Expr, ShapeExpr
from treadle.relax.struct_info import (
    UNKNOWN_NDIM,
    PrimStructInfo,
    ShapeStructInfo,
    TensorStructInfo,
    TupleStructInfo,
)
from treadle.te.topi import shapes
from treadle.tir import PrimExpr

Operand: TypeAlias = TensorStructInfo | PrimStructInfo
"""A primitive value acts as a tensor with no axes."""


def rank(x: Operand) -> int:
    return x.ndim if isinstance(x, TensorStructInfo) else 0


def extents(x: Operand) -> Sequence[PrimExpr] | None:
    """The extents, if the struct info spells them out rather than naming a shape variable."""
    if isinstance(x, PrimStructInfo):
        return ()
    return x.shape.values if isinstance(x.shape, ShapeExpr) else None


def tensor(
    shape: Expr | Sequence[PrimExpr] | int, dtype: DataType, *operands: Operand
) -> TensorStructInfo:
    """A result on the device of the operands. For an unknown shape, give its rank."""
    devices = [x.vdevice for x in operands if isinstance(x, TensorStructInfo) and x.vdevice]
    for other in devices[1:]:
        if other != devices[0]:
            raise BadTypeError(
                f"the operands lie on different devices, {devices[0]} and {other}: copy one with "
                "R.to_vdevice"
            )
    device = devices[0] if devices else None
    if isinstance(shape, int):
        return TensorStructInfo(None, dtype, device, shape)
    return TensorStructInfo(shape, dtype, device)


def tensors_in(group: TupleStructInfo, name: str) -> list[TensorStructInfo]:
    parts = [x for x in group.fields if isinstance(x, TensorStructInfo)]
    if not parts or len(parts) != len(group.fields):
        raise BadTypeError(f"`{name}` must hold one tensor or more, but has {group}")
    return parts


def named(parts: Sequence[TensorStructInfo], name: str) -> dict[str, TensorStructInfo]:
    """The fields of a tuple, as an error calls them."""
    return {f"{name}[{position}]": part for position, part in enumerate(parts)}


def along(x: TensorStructInfo, axis: int | None) -> tuple[TensorStructInfo, int]:
    """The tensor and the position of an axis; for None, the flattened tensor and its one axis."""
    if axis is not None:
        return x, axis if x.ndim == UNKNOWN_NDIM else shapes.normalize_axis(axis, x.ndim)
    shape = extents(x) if x.ndim else ()
    return x if x.ndim == 1 else tensor(1 if shape is None else [shapes.size(shape)], x.dtype, x), 0


def common_dtype(**operands: Operand) -> DataType:
    """The dtype that the operands must share; unknown, if that of any is."""
    known = {name: x.dtype for name, x in operands.items() if not x.dtype.is_void}
    if len(set(known.values())) > 1:
        found = ", ".join(f"`{name}` is {dtype}" for name, dtype in known.items())
        raise BadTypeError(f"the operands must have one dtype, but {found}")
    return next(iter(known.values())) if len(known) == len(operands) else VOID


def require_float(x: Operand, name: str) -> None:
    if not (x.dtype.is_float or x.dtype.is_void):
        raise BadTypeError(f"`{name}` must hold floats, not {x.dtype}")


def require_integer(x: Operand, name: str) -> None:
    if not (x.dtype.is_int or x.dtype.is_void):
        raise BadTypeError(f"`{name}` must hold integers, not {x.dtype}")


def require_rank(x: Operand, expected: int, name: str) -> None:
    if rank(x) not in (expected, UNKNOWN_NDIM):
        raise BadValueError(f"`{name}` must have {expected} axes, not {rank(x)}")


def require_axes(x: TensorStructInfo, axes: shapes.Axes) -> None:
    if x.ndim != UNKNOWN_NDIM:
        shapes.normalize_axes(axes, x.ndim)


def shape_info(shape: Expr) -> ShapeStructInfo:
    if not isinstance(shape.struct_info, ShapeStructInfo):
        raise BadTypeError(f"`shape` must be a shape, but has {shape.struct_info}")
    return shape.struct_info


def broadcast(dtype: DataType, *operands: Operand) -> TensorStructInfo:
    """The result of operands that broadcast against each other."""
    tensors = [x for x in operands if isinstance(x, TensorStructInfo)]
    held = tensors[0].shape
    if held is not None and all(x.shape is held for x in tensors):
        return tensor(held, dtype, *tensors)
    known = [shape for shape in map(extents, tensors) if shape is not None]
    if len(known) == len(tensors):
        shape, settled = shapes.broadcast_shape(*known)
        if settled:
            return tensor(shape, dtype, *tensors)
    ranks = [x.ndim for x in tensors]
    return tensor(UNKNOWN_NDIM if UNKNOWN_NDIM in ranks else max(ranks), dtype, *tensors)
