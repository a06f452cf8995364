"""The gradients that the backward sweep has gathered so far, one for each variable."""

from __future__ import annotations

from collections.abc import Set

from treadle.errors import BadValueError
from treadle.relax import op
from treadle.relax.block_builder import BlockBuilder
from treadle.relax.expr import Call, Expr, ShapeExpr, Tuple, TupleGetItem, Var
from treadle.relax.op.definition import operator_of
from treadle.relax.op.grad import NoGrad
from treadle.relax.op.linear_algebra import Matmul
from treadle.relax.op.manipulate import PermuteDims
from treadle.relax.struct_info import TensorStructInfo, TupleStructInfo
from treadle.relax.subtyping import FAIL_L0, base_check, is_base_of

_NARROW = 4
"""The gradient of a tuple of up to so many fields is spelled out after each addition, as in TVM.

That takes the square of its length, so a wider one is put together only when it is needed.
"""


class Adjoints:
    """Only the variables in `active` get one."""

    def __init__(self, builder: BlockBuilder, active: Set[Var]) -> None:
        self._builder, self._active = builder, active
        self._bound: dict[Var, Var] = {}
        self._to_fields: dict[Var, dict[int, Expr]] = {}
        """For each tuple, what has yet to be added to its fields."""

    def get(self, var: Var) -> Var | None:
        if (additions := self._to_fields.pop(var, None)) is not None:
            if (old := self._bound.get(var)) is None:
                parts = [additions.get(n) or _zeros(x) for n, x in enumerate(_fields(var))]
            else:
                parts = [
                    _sum(part, additions[n], part) if n in additions else part
                    for n, part in enumerate(_fields(old))
                ]
            self._bind(var, Tuple(parts))
        return self._bound.get(var)

    def get_or_zero(self, var: Var) -> Var:
        return self.get(var) or self._bind(var, _zeros(var))

    def add(self, to: Expr, partial: Expr) -> None:
        """Add to the gradient of a variable, of a field of one, or of each in a tuple."""
        if isinstance(operator_of(partial), NoGrad):
            return
        if isinstance(to, Tuple):
            for n, field in enumerate(to.fields):
                self.add(field, _field(partial, n))
        elif isinstance(to, TupleGetItem):
            self._add_to_field(to, partial)
        elif isinstance(to, Var) and to in self._active:
            old, new = self.get(to), self._without_transpose(partial)
            self._bind(to, new if old is None else _sum(old, new, to))

    def _add_to_field(self, item: TupleGetItem, partial: Expr) -> None:
        if isinstance(whole := item.tuple_value, Tuple):
            self.add(whole.fields[item.index], partial)
        elif isinstance(whole, Var) and whole in self._active:
            additions = self._to_fields.setdefault(whole, {})
            if item.index in additions:
                partial = self._builder.emit(_sum(additions[item.index], partial, item))
            additions[item.index] = partial
            if len(_fields(whole)) <= _NARROW:
                self.get(whole)

    def _bind(self, var: Var, value: Expr) -> Var:
        adjoint, info = self._builder.emit(value, f"{var.name_hint}_adjoint"), var.struct_info
        if not is_base_of(info, adjoint.struct_info):
            if base_check(info, adjoint.struct_info) is FAIL_L0:
                raise BadValueError(
                    f"{var.name_hint} is {info}, so its gradient cannot be {adjoint.struct_info}"
                )
            adjoint = self._builder.match_cast(adjoint, info, adjoint.name_hint)
        self._bound[var] = adjoint
        return adjoint

    def _without_transpose(self, value: Expr) -> Expr:
        """Turn `(a @ b).T`, the gradient for a layer's weights, into `b.T @ a.T`."""
        if (matrix := _transposed_matrix(value)) is None:
            return value
        product = self._value(matrix)
        if not isinstance(product, Call) or not isinstance(operator_of(product), Matmul):
            return value
        if not all(map(_is_matrix, product.args)):
            return value
        return product.replace(args=[self._transpose(x) for x in reversed(product.args)])

    def _transpose(self, matrix: Expr) -> Expr:
        is_odd = True
        while (source := _transposed_matrix(self._value(matrix))) is not None:
            matrix, is_odd = source, not is_odd
        return op.permute_dims(matrix, [1, 0]) if is_odd else matrix

    def _value(self, expr: Expr) -> Expr:
        return (self._builder.lookup_binding(expr) if isinstance(expr, Var) else None) or expr


def _is_matrix(expr: Expr) -> bool:
    return isinstance(info := expr.struct_info_, TensorStructInfo) and info.ndim == 2


def _transposed_matrix(value: Expr) -> Expr | None:
    operator = operator_of(value)
    if isinstance(value, Call) and isinstance(operator, PermuteDims) and _is_matrix(value.args[0]):
        return value.args[0] if operator.axes is None or operator.axes[0] % 2 else None
    return None


def _field(whole: Expr, index: int) -> Expr:
    return whole.fields[index] if isinstance(whole, Tuple) else TupleGetItem(whole, index)


def _fields(whole: Expr) -> list[Expr]:
    info = whole.struct_info
    assert isinstance(info, TupleStructInfo)
    return [_field(whole, n) for n in range(len(info.fields))]


def _sum(a: Expr, b: Expr, like: Expr) -> Expr:
    """The sum of two gradients for the value `like`, which may be a tuple."""
    if isinstance(info := like.struct_info, TupleStructInfo):
        return Tuple([_sum(_field(a, n), _field(b, n), x) for n, x in enumerate(_fields(like))])
    return op.add(a, b) if isinstance(info, TensorStructInfo) and info.dtype.is_float else a


def _zeros(like: Expr) -> Expr:
    if isinstance(info := like.struct_info, TupleStructInfo):
        return Tuple(list(map(_zeros, _fields(like))))
    if not isinstance(info, TensorStructInfo):
        return like  # a shape, say: it holds the place of a gradient that nothing reads
    if info.extents is None or info.vdevice is not None:
        return op.zeros_like(like)
    return op.zeros(ShapeExpr(info.extents), info.dtype)
