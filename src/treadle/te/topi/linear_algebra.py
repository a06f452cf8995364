"""Matrix products."""

from __future__ import annotations

from treadle.errors import BadValueError
from treadle.te import reduction
from treadle.te.operation import tabulate
from treadle.te.tensor import Tensor
from treadle.te.topi import shapes
from treadle.te.topi.elementwise import converted, precise
from treadle.te.topi.shapes import Checks, Index, Shape
from treadle.tir import PrimExpr


def product_rank(a: int, b: int) -> int:
    if 0 in (a, b):
        raise BadValueError(f"each operand needs at least one axis, but the ranks are {a} and {b}")
    return max(a, b, 2) - (a == 1) - (b == 1)


def product_shape(a: Shape, b: Shape) -> tuple[list[PrimExpr], bool, Checks]:
    """The shape of `a @ b`, whether its batch axes are settled, and what it assumes."""
    product_rank(len(a), len(b))
    batch, settled = shapes.broadcast_shape(a[:-2], b[:-2])
    checks = shapes.require_equal(a[-1], b[-2:][0], "the extents that a product sums over")
    checks += shapes.require_broadcast(a[:-2], batch) + shapes.require_broadcast(b[:-2], batch)
    return [*batch, *a[-2:-1], *b[1:][-1:]], settled, checks


def matmul(
    a: Tensor,
    b: Tensor,
    transp_a: bool = False,
    transp_b: bool = False,
    out_dtype: str | None = None,
) -> Tensor:
    """NumPy's `matmul`, after swapping the last two axes of the operands that are transposed."""
    a_shape, b_shape = _swapped(a.shape, transp_a), _swapped(b.shape, transp_b)
    shape, _, checks = product_shape(a_shape, b_shape)
    rows = max(a.ndim, b.ndim, 2) - 2
    columns = rows + (a.ndim > 1)
    dtype = out_dtype or a.dtype
    k = reduction.reduce_axis((0, a_shape[-1]), "k")

    def element(i: Index) -> PrimExpr:
        def read(x: Tensor, transposed: bool, *matrix: PrimExpr) -> PrimExpr:
            batch = shapes.broadcast_index(x.shape[:-2], shape[:rows], i[:rows])
            return precise(x(*batch, *_swapped(matrix, transposed)).astype(dtype))

        term = read(a, transp_a, *i[rows:columns], k.var) * read(b, transp_b, k.var, *i[columns:])
        return reduction.sum(term, k)  # type: ignore[no-any-return]

    return converted(tabulate(shape, element, "matmul", checks), dtype)


def _swapped(items: Shape, swap: bool) -> Shape:
    return [*items[:-2], *reversed(items[-2:])] if swap else items
