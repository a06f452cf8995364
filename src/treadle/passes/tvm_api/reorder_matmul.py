"""Exchanges a matrix product with what gives its operands: a product, a sum or a lookup."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce

from treadle import tir
from treadle.arith import Facts
from treadle.arith.facts import same_extents
from treadle.ir.module import IRModule
from treadle.ir.transform import FunctionPass, Pass, PassContext, PassInfo
from treadle.passes.aliases import mutable_values
from treadle.passes.peephole import dtype_of, extents
from treadle.passes.rules.identities import permutation, reshaped
from treadle.relax import op
from treadle.relax.dead_bindings import remove_all_unused
from treadle.relax.expr import BindingBlock, Call, Constant, Expr, Function, Id, Tuple, Var
from treadle.relax.functor import Mutator
from treadle.relax.op.binary import Add
from treadle.relax.op.definition import Operator, operator_of
from treadle.relax.op.index import Take
from treadle.relax.op.linear_algebra import Matmul
from treadle.relax.op.manipulate import Concat, PermuteDims
from treadle.relax.sizes import leaves
from treadle.relax.struct_info import TensorStructInfo
from treadle.relax.usage import UseDef, computable_at_compile_time, defined_sizes, uses
from treadle.te.topi.linear_algebra import product_shape
from treadle.te.topi.shapes import Shape


def AdjustMatmulOrder() -> Pass:
    """Choose between `(a @ b) @ c` and `a @ (b @ c)`, where one is proved to take less work.

    A product of weights, the parameters after `num_input`, stays: it can be computed ahead. The
    proof uses the attributes `tir_var_upper_bound` and `tir_var_lower_bound`.
    """
    return _reordering("AdjustMatmulOrder", Matmul, _associate)


def ExpandMatmulOfSum() -> Pass:
    """Turn `x @ (a + b)` into `x @ a + x @ b`, unless the sum is one of weights."""
    return _reordering("ExpandMatmulOfSum", Matmul, _distribute)


def ReorderTakeAfterMatmul() -> Pass:
    """Multiply by a whole table of weights and pick from the result, not from the table."""
    return _reordering("ReorderTakeAfterMatmul", Matmul, _take_last)


def ReorderPermuteDimsAfterConcat() -> Pass:
    """Join tensors that are all permuted alike first, and permute them once."""
    return _reordering("ReorderPermuteDimsAfterConcat", Concat, _permute_last)


class _Sweep(Mutator):
    """Applies one rule, in any block, to calls on tensors of known extents and any dtype."""

    def __init__(self, func: Function, root: type[Operator], rule: _Rule) -> None:
        super().__init__()
        self.func, self._root, self._rule = func, root, rule
        self._weights = {var.vid for var in computable_at_compile_time(func)}
        self._shared = {var.vid for var, users in UseDef.of(func).users.items() if len(users) > 1}
        self._shared |= {var.vid for var in uses(func.body.body)}
        self._mutable = {var.vid for var in mutable_values(func)}
        self._calls: dict[Id, Call] = {}

    def producer(self, expr: Expr, kind: type[Operator]) -> Call | None:
        call = self._calls.get(expr.vid) if isinstance(expr, Var) else None
        return call if call is not None and isinstance(operator_of(call), kind) else None

    def is_weight(self, expr: Expr) -> bool:
        return isinstance(expr, Constant) or (isinstance(expr, Var) and expr.vid in self._weights)

    def is_shared(self, expr: Expr) -> bool:
        return isinstance(expr, Var) and expr.vid in self._shared

    def visit_block(self, block: BindingBlock) -> BindingBlock:
        outer, self._calls = self._calls, {}
        block = super().visit_block(block)
        self._calls = outer
        return block

    def rewrite(self, value: Expr, var: Var) -> Expr:
        # A rule moves reads later, past whatever may overwrite them.
        if not isinstance(value, Call) or any(x.vid in self._mutable for x in uses(value)):
            return value
        infos = leaves(*(x.struct_info for x in (value, *value.args)))
        if not all(isinstance(x, TensorStructInfo) and x.extents is not None for x in infos):
            return value
        if isinstance(operator_of(value), self._root):
            value = self.builder.normalize(self._rule(self, value) or value)
        if isinstance(value, Call) and var.vid not in self._mutable:
            self._calls[var.vid] = value
        return value


_Rule = Callable[[_Sweep, Call], Expr | None]


def _reordering(name: str, root: type[Operator], rule: _Rule) -> Pass:
    def run(func: Function, mod: IRModule, ctx: PassContext) -> Function:
        reordered = _Sweep(func, root, rule).visit_function(func)
        return func if reordered is func else remove_all_unused(reordered)

    return FunctionPass(Function, run, PassInfo(1, name))


def _widens_integers(product: Call) -> bool:
    """An operand that wraps around in its own dtype would not do so in the result's."""
    dtype = dtype_of(product.args[1])
    return not dtype.is_float and dtype_of(product) is not dtype


def _associate(sweep: _Sweep, outer: Call) -> Expr | None:
    for side, operand in enumerate(outer.args):
        flip = sweep.producer(operand, PermuteDims)
        if flip is not None and permutation(flip) != [1, 0]:
            continue
        source = operand if flip is None else flip.args[0]
        inner = sweep.producer(source, Matmul)
        if inner is None or sweep.is_weight(source) or any(map(sweep.is_shared, [operand, source])):
            continue
        pair, other = list(inner.args), outer.args[1 - side]
        if len({dtype_of(x) for x in (*pair, inner, other)}) > 1 or _widens_integers(outer):
            continue
        is_weight = sweep.is_weight(other) and sweep.is_weight(pair[side == (flip is not None)])
        if flip is not None:
            if any(len(extents(x)) != 2 for x in pair):
                continue
            pair = [op.permute_dims(x) for x in reversed(pair)]
        shapes = [extents(x)[::-1] for x in inner.args[::-1]] if flip else list(map(extents, pair))
        a, b, c = [other, *pair] if side else [*pair, other]
        chain = [extents(other), *shapes] if side else [*shapes, extents(other)]
        if _is_worth_regrouping(chain, side, is_weight, sweep.func):
            moved = [inner.replace(args=[a, b]), c] if side else [a, inner.replace(args=[b, c])]
            return outer.replace(args=moved)
    return None


def _is_worth_regrouping(chain: Sequence[Shape], side: int, is_free: bool, func: Function) -> bool:
    """`side` is that of the inner product now. With `is_free`, the other is computed ahead."""
    a, b, c = chain
    if len(b) < 2 or (len(b) > 2 and min(len(a), len(c)) < 2):
        return False  # a vector loses an axis, and another would take its place
    (left, ab), (right, bc) = _product(a, b), _product(b, c)
    orders = [(ab, _product(left, c)[1]), (bc, _product(a, right)[1])]
    now, (first, second) = sum(orders[side]), orders[1 - side]
    facts = Facts()
    lowest, highest = (func.attrs.get(f"tir_var_{end}_bound", {}) for end in ("lower", "upper"))
    for size in defined_sizes(func):
        facts.assume(size >= max(int(lowest.get(size.name, 1)), 1))
        if size.name in highest:
            facts.assume(size <= int(highest[size.name]))
    return facts.prove((second if is_free else first + second) < now)


def _product(a: Shape, b: Shape) -> tuple[Shape, tir.PrimExpr]:
    """The shape of a product, and its multiplications. A batch of unknown size counts as one."""
    shape = product_shape(a, b)[0]
    batch = len(shape) - (len(a) > 1) - (len(b) > 1)
    counted = [n for axis, n in enumerate(shape) if axis >= batch or isinstance(n, tir.IntImm)]
    return shape, math.prod(counted, start=a[-1])


def _distribute(sweep: _Sweep, product: Call) -> Expr | None:
    x, weight = product.args
    flip = sweep.producer(weight, PermuteDims)
    whole = weight if flip is None else flip.args[0]
    terms, waiting = [], [whole]
    while waiting:
        term = waiting.pop()
        total = sweep.producer(term, Add)
        if (
            total is None
            or sweep.is_weight(term)
            or (term is not whole and sweep.is_shared(term))
            or not all(same_extents(extents(part), extents(whole)) for part in total.args)
        ):
            terms.append(term if flip is None else flip.replace(args=[term]))
        else:
            waiting += reversed(total.args)
    if len(terms) < 2 or _widens_integers(product):
        return None
    return reduce(op.add, [product.replace(args=[x, term]) for term in terms])


def _take_last(sweep: _Sweep, product: Call) -> Expr | None:
    x, take = product.args[0], sweep.producer(product.args[1], Take)
    if take is None or not isinstance(lookup := take.attrs, Take):
        return None
    table, indices = take.args
    shape, rows = extents(table), extents(x)
    if len(shape) < 2 or len(extents(indices)) != 1 or lookup.axis is None:
        return None
    if lookup.axis % len(shape) == len(shape) - 1:
        columns = lookup.replace(axis=len(extents(product)) - 1)
        return columns(product.replace(args=[x, table]), indices)
    is_routed = len(shape) == len(rows) == 3 and same_extents(rows[:1], extents(indices))
    if lookup.axis % len(shape) != 0 or not is_routed:
        return None
    count, depth, width = shape
    side_by_side = reshaped(op.permute_dims(table, [1, 0, 2]), [depth, count * width])
    every = reshaped(product.replace(args=[x, side_by_side]), [*rows[:2], count, width])
    return op.einsum([lookup.replace(axis=2)(every, indices)], "ijik->ijk")


def _permute_last(sweep: _Sweep, concat: Call) -> Expr | None:
    parts, operator = sweep.lookup(concat.args[0]), operator_of(concat)
    assert isinstance(operator, Concat)
    if not isinstance(parts, Tuple):
        return None
    permutes = [call for x in parts.fields if (call := sweep.producer(x, PermuteDims)) is not None]
    if len(permutes) < len(parts) or len({tuple(permutation(call)) for call in permutes}) > 1:
        return None
    axis = permutation(permutes[0])[operator.axis or 0]
    return permutes[0].replace(args=[op.concat([call.args[0] for call in permutes], axis)])
