"""Products of tensors."""

from __future__ import annotations

from collections.abc import Sequence
from string import ascii_letters

from treadle import te
from treadle.dtype import VOID, DataType
from treadle.ir.node import node
from treadle.relax.expr import Call, Expr
from treadle.relax.op.binary import add
from treadle.relax.op.definition import Operator, OpPatternKind, Precision, define
from treadle.relax.op.factors import Labels, aligned
from treadle.relax.op.inference import (
    common_dtype,
    extents,
    named,
    require_rank,
    tensor,
    tensors_in,
)
from treadle.relax.op.manipulate import permute_dims
from treadle.relax.op.term import Partials, Term
from treadle.relax.struct_info import UNKNOWN_NDIM, StructInfo, TensorStructInfo, TupleStructInfo
from treadle.te import topi
from treadle.te.topi import shapes
from treadle.te.topi.contraction import Equation
from treadle.te.topi.linear_algebra import product_rank, product_shape


@node("relax.matmul")
class Matmul(Operator):
    """NumPy's `matmul`. With `out_dtype`, the operands are converted to that first."""

    out_dtype: DataType = VOID

    fusion = OpPatternKind.OUT_ELEMWISE_FUSABLE
    precision = Precision.HALF

    def infer(self, x1: TensorStructInfo, x2: TensorStructInfo) -> StructInfo:
        dtype, a, b = self.out_dtype or common_dtype(x1=x1, x2=x2), extents(x1), extents(x2)
        if UNKNOWN_NDIM in (x1.ndim, x2.ndim):
            return tensor(UNKNOWN_NDIM, dtype, x1, x2)
        if a is None or b is None:
            return tensor(product_rank(x1.ndim, x2.ndim), dtype, x1, x2)
        shape, settled, _ = product_shape(a, b)
        return tensor(shape if settled else len(shape), dtype, x1, x2)

    def lower(self, x1: te.Tensor, x2: te.Tensor) -> te.Tensor:
        return topi.matmul(x1, x2, out_dtype=self.out_dtype)

    def gradient(self, g: Term, y: Term, x1: Term, x2: Term) -> Partials:
        a, b = x1.astype(g.dtype), x2.astype(g.dtype)
        if x2.ndim == 1:
            b, g = b.expand_dims(-1), g.expand_dims(-1)
        if x1.ndim == 1:
            a, g = a.expand_dims(0), g.expand_dims(-2)
        for_a = g.matmul(b.swapped())
        if b.ndim == 2 < a.ndim:  # one long product, in place of a sum of many
            a, g = (x.reshape([x.count(range(x.ndim - 1)), x.shape[-1]]) for x in (a, g))
        for_b = a.swapped().matmul(g)
        return [for_a, for_b.squeeze(-1) if x2.ndim == 1 else for_b]

    def factors(self, result: shapes.Shape, x1: shapes.Shape, x2: shapes.Shape) -> Labels:
        batch = range(len(result) - (len(x1) > 1) - (len(x2) > 1))
        rows, columns = [len(batch)] * (len(x1) > 1), [len(result) - 1] * (len(x2) > 1)
        return [[*aligned(x1[:-2], batch), *rows, "k"], [*aligned(x2[:-2], batch), "k", *columns]]


def _factor_gradient(x: Term, labels: list[str], others: list[tuple[Term, list[str]]]) -> Term:
    """That for one operand of an einsum, from the other operands and the result's gradient."""
    spanned = {
        label
        for other, names in others
        for label, extent in zip(names, other.shape, strict=True)
        if label in labels and shapes.equal(extent, x.shape[labels.index(label)])
    }
    if not spanned.issuperset(labels):
        others = [*others, (x.ones_like(), labels)]
    distinct = list(dict.fromkeys(labels))
    total = _contracted(others, distinct)
    if distinct == labels:
        return total
    return total.routed_back(x, lambda data: _contracted([(data, labels)], distinct))


def _contracted(factors: Sequence[tuple[Term, list[str]]], result: list[str]) -> Term:
    used = dict.fromkeys(label for _, labels in factors for label in labels)
    letters = dict(zip(used, ascii_letters, strict=False))
    *given, wanted = ("".join(letters[n] for n in x) for x in [*(x for _, x in factors), result])
    return Term.tuple([x for x, _ in factors]).einsum(f"{','.join(given)}->{wanted}")


@node("relax.einsum")
class Einsum(Operator):
    """NumPy's `einsum`, of a tuple of tensors."""

    subscripts: str

    fusion = OpPatternKind.OUT_ELEMWISE_FUSABLE

    def infer(self, operands: TupleStructInfo) -> StructInfo:
        parts = tensors_in(operands, "operands")
        dtype, ranks = common_dtype(**named(parts, "operands")), [x.ndim for x in parts]
        if UNKNOWN_NDIM in ranks:
            return tensor(UNKNOWN_NDIM, dtype, *parts)
        equation = Equation(self.subscripts, ranks)
        known = [shape for shape in map(extents, parts) if shape is not None]
        if len(known) == len(parts):
            found, settled, _ = equation.extents(known)
            if settled:
                return tensor([found[label] for label in equation.output], dtype, *parts)
        return tensor(len(equation.output), dtype, *parts)

    def lower(self, operands: Sequence[te.Tensor]) -> te.Tensor:
        return topi.einsum(self.subscripts, *operands)

    def gradient(self, g: Term, y: Term, operands: Term) -> Partials:
        parts = operands.fields
        equation = Equation(self.subscripts, [x.ndim for x in parts])
        labelled = list(zip(parts, equation.inputs, strict=True))
        return Term.tuple(
            [
                _factor_gradient(x, labels, [(g, equation.output), *shapes.without(labelled, [n])])
                for n, (x, labels) in enumerate(labelled)
            ]
        )

    def factors(self, result: shapes.Shape, operands: Sequence[shapes.Shape]) -> Labels:
        equation = Equation(self.subscripts, list(map(len, operands)))
        kept = {label: axis for axis, label in enumerate(equation.output)}
        pairs = zip(operands, equation.inputs, strict=True)
        return [aligned(shape, [kept.get(x, x) for x in labels]) for shape, labels in pairs]


@node("relax.outer")
class Outer(Operator):
    """The product of each element of one vector with each of another."""

    fusion = OpPatternKind.BROADCAST

    def infer(self, x1: TensorStructInfo, x2: TensorStructInfo) -> StructInfo:
        require_rank(x1, 1, "x1")
        require_rank(x2, 1, "x2")
        a, b = extents(x1), extents(x2)
        return tensor(2 if a is None or b is None else [*a, *b], common_dtype(x1=x1, x2=x2), x1, x2)

    def lower(self, x1: te.Tensor, x2: te.Tensor) -> te.Tensor:
        return topi.einsum("i,j", x1, x2)

    def gradient(self, g: Term, y: Term, x1: Term, x2: Term) -> Partials:
        return [g.matmul(x2), x1.matmul(g)]

    def factors(self, result: shapes.Shape, x1: shapes.Shape, x2: shapes.Shape) -> Labels:
        return [[0], [1]]


matmul = define(Matmul)
einsum = define(Einsum)
outer = define(Outer)


def linear(
    data: Expr, weight: Expr, bias: Expr | None = None, out_dtype: str | None = None
) -> Call:
    """`data @ weight.T + bias`."""
    product = matmul(data, permute_dims(weight), out_dtype)
    return product if bias is None else add(product, bias)
