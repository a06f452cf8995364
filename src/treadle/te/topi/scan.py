"""Running sums and products along an axis."""

from __future__ import annotations

from collections.abc import Callable

from treadle import tir
from treadle.dtype import INT64, DataType
from treadle.te.procedure import Procedure
from treadle.te.tensor import Tensor
from treadle.te.topi import shapes
from treadle.te.topi.elementwise import converted, precise
from treadle.te.topi.shapes import ZERO, Index
from treadle.te.topi.transform import along
from treadle.tir import PrimExpr, op


def scanop(
    data: Tensor,
    binop: Callable[[PrimExpr, PrimExpr], PrimExpr],
    identity_value: int | float,
    op_name: str,
    axis: int | None = None,
    dtype: str | None = None,
    exclusive: bool | None = None,
) -> Tensor:
    """Each element combined with those before it, or with `exclusive` only those.

    Without an axis, the tensor is flattened. The elements are first converted to `dtype`.
    """
    x, at = along(data, axis)
    result = DataType(dtype) or x.dtype
    working = INT64 if result.is_bool else precise(tir.const(0, result)).dtype
    outer, length, inner = x.shape[:at], x.shape[at], x.shape[at + 1 :]

    def term(i: Index) -> PrimExpr:
        return x(*i).astype(result).astype(working)

    code = Procedure(op_name)
    totals = code.output(x.shape, working)
    with code.grid(outer, shapes.size(x.shape[at:])) as row, code.if_scope(length > 0):
        with code.grid(inner) as lane:
            first = [*row, ZERO, *lane]
            totals[first] = tir.const(identity_value, working) if exclusive else term(first)
        with code.grid([length - 1, *inner]) as (k, *lane):
            before, here = [*row, k, *lane], [*row, k + 1, *lane]
            totals[here] = binop(totals[before], term(before if exclusive else here))
    return converted(code.tensors()[0], result)


def cumsum(
    data: Tensor, axis: int | None = None, dtype: str | None = None, exclusive: bool | None = None
) -> Tensor:
    return scanop(data, op.add, 0, "T_cumsum", axis, dtype, exclusive)


def cumprod(
    data: Tensor, axis: int | None = None, dtype: str | None = None, exclusive: bool | None = None
) -> Tensor:
    return scanop(data, op.multiply, 1, "T_cumprod", axis, dtype, exclusive)
