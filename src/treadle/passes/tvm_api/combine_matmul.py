"""Makes one wide matrix product of several that share their left operand."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate, groupby

from treadle import tir
from treadle.arith.facts import same_extents
from treadle.ir.module import IRModule
from treadle.ir.structural import structural_equal
from treadle.ir.transform import FunctionPass, Pass, PassContext, PassInfo
from treadle.passes.aliases import may_write
from treadle.passes.peephole import dtype_of, extents
from treadle.relax import op
from treadle.relax.dead_bindings import remove_all_unused
from treadle.relax.expr import (
    Binding,
    BindingBlock,
    Call,
    DataflowBlock,
    Expr,
    Function,
    MatchCast,
    TupleGetItem,
    Var,
)
from treadle.relax.functor import Mutator
from treadle.relax.op.binary import Add
from treadle.relax.op.definition import OpPatternKind, operator_of
from treadle.relax.op.linear_algebra import Matmul
from treadle.relax.struct_info import TensorStructInfo
from treadle.relax.usage import UseDef, uses
from treadle.te.topi.shapes import constants

Check = Callable[[Expr, Sequence[Expr], Sequence[Expr], Mapping[Var, Expr]], bool]


def CombineParallelMatmul(check: Check | None = None) -> Pass:
    """Join the right operands, and split the result. Biases and activations that all have join too.

    `check(left, rights, biases, bindings)` may refuse a group.
    """

    def run(func: Function, mod: IRModule, ctx: PassContext) -> Function:
        combined = _Combiner(UseDef.of(func), check).visit_function(func)
        return func if combined is func else remove_all_unused(combined)

    return FunctionPass(Function, run, PassInfo(1, "CombineParallelMatmul"))


class _Combiner(Mutator):
    def __init__(self, flow: UseDef, check: Check | None) -> None:
        super().__init__()
        self._flow, self._check = flow, check

    def visit_block(self, block: BindingBlock) -> BindingBlock:
        if not isinstance(block, DataflowBlock) or any(may_write(b.value) for b in block.bindings):
            return super().visit_block(block)
        self.builder.begin_block(dataflow=True)
        # Nothing moves across a `match_cast`, which may define the sizes that it needs.
        for _, run in groupby(block.bindings, lambda binding: isinstance(binding, MatchCast)):
            bindings = list(run)
            pieces = _Segment(bindings, self._flow, self._check).pieces()
            shared: dict[Expr, Expr] = {}
            for binding in _in_order(bindings, pieces):
                if (piece := pieces.get(binding.var)) is None:
                    self.visit_binding(binding)
                    continue
                if piece.tuple_value not in shared:
                    shared[piece.tuple_value] = self.visit_expr(piece.tuple_value)
                self.rebind(binding, TupleGetItem(shared[piece.tuple_value], piece.index))
        return self.builder.end_block()


class _Segment:
    """Bindings that may change places, as far as their operands allow."""

    def __init__(self, bindings: Sequence[Binding], flow: UseDef, check: Check | None) -> None:
        self._flow, self._check = flow, check
        self._calls = {
            b.var: b.value
            for b in bindings
            if isinstance(b.value, Call) and not isinstance(b, MatchCast) and _is_known(b.value)
        }
        products = [v for v, call in self._calls.items() if isinstance(operator_of(call), Matmul)]
        self._groups: defaultdict[object, list[Var]] = defaultdict(list)
        for var in products:
            x, weight = self._calls[var].args
            self._groups[x, len(extents(weight)), dtype_of(weight), dtype_of(var)].append(var)
        self._late = {var for group in self._groups.values() if len(group) > 1 for var in group}
        """What depends on a product that may be joined, and so cannot be an operand of one."""
        for binding in bindings:
            if not self._late.isdisjoint(uses(binding.value)):
                self._late.add(binding.var)

    def pieces(self) -> dict[Var, TupleGetItem]:
        """The new value of the last variable of each branch that is joined."""
        found: dict[Var, TupleGetItem] = {}
        for group in self._groups.values():
            usable = [var for var in group if self._calls[var].args[1] not in self._late]
            # A split is at constant positions, so only the last width may be unknown.
            fixed = [var for var in usable if isinstance(self._width(var), tir.IntImm)]
            ends = fixed + [var for var in usable if var not in fixed][:1]
            found |= self._joined(ends) if len(ends) > 1 else {}
        return found

    def _width(self, product: Var) -> tir.PrimExpr:
        return extents(self._calls[product].args[1])[-1]

    def _joined(self, ends: Sequence[Var]) -> dict[Var, TupleGetItem]:
        x, dtype, rank = self._calls[ends[0]].args[0], dtype_of(ends[0]), len(extents(ends[0]))
        weights, widths = [self._calls[var].args[1] for var in ends], list(map(self._width, ends))
        rows = extents(weights[0])[:-1]
        if not rows or not all(same_extents(extents(weight)[:-1], rows) for weight in weights):
            return {}
        whole, biases = op.matmul(x, op.concat(weights, len(rows)), dtype), []
        sums = self._users(ends)
        if sums and None not in (found := list(map(self._bias, ends, sums))):
            biases = [bias for bias in found if bias is not None]
            whole, ends = op.add(whole, op.concat(biases, 0)), sums
        if self._check is not None and not self._check(x, weights, biases, self._flow.values):
            return {}
        activated = self._users(ends)
        if activated and _are_one_activation([self._calls[var] for var in activated]):
            whole, ends = self._calls[activated[0]].replace(args=[whole]), activated
        parts = op.split(whole, constants(list(accumulate(widths[:-1]))), rank - 1)
        return {var: TupleGetItem(parts, position) for position, var in enumerate(ends)}

    def _users(self, ends: Sequence[Var]) -> list[Var]:
        """The one call that follows each variable; nothing, unless all have their own."""
        users = [user for user in map(self._flow.sole_user, ends) if user in self._calls]
        return [user for user in users if user] if len(set(users)) == len(ends) else []

    def _bias(self, product: Var, total: Var) -> Expr | None:
        call = self._calls[total]
        others = [x for x in call.args if x is not product and x not in self._late]
        is_bias = isinstance(operator_of(call), Add) and others
        return (
            others[0]
            if is_bias and same_extents(extents(others[0]), [self._width(product)])
            else None
        )


def _is_known(call: Call) -> bool:
    infos = (x.struct_info for x in (call, *call.args))
    return all(isinstance(info, TensorStructInfo) and info.extents is not None for info in infos)


def _are_one_activation(calls: Sequence[Call]) -> bool:
    first, operator = calls[0], operator_of(calls[0])
    if operator is None or operator.fusion is not OpPatternKind.ELEMWISE:
        return False
    return all(
        len(call.args) == 1
        and call.op is first.op
        and structural_equal(operator_of(call), operator)
        for call in calls
    )


def _in_order(bindings: Sequence[Binding], values: Mapping[Var, Expr]) -> Iterator[Binding]:
    """The bindings, with those that a new value needs brought forward."""
    waiting, stack = {binding.var: binding for binding in bindings}, list(reversed(bindings))
    while stack:
        binding = stack[-1]
        value = values.get(binding.var, binding.value)
        if needed := [waiting[v] for v in uses(value) if v in waiting and v is not binding.var]:
            stack += reversed(needed)
        elif waiting.pop(stack.pop().var, None) is not None:
            yield binding
