"""Computes once what a function computes twice."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Sequence

from treadle.ir.module import IRModule
from treadle.ir.span import Recomputed
from treadle.ir.structural import StructuralKey
from treadle.ir.transform import FunctionPass, Pass, PassContext, PassInfo
from treadle.passes.aliases import may_write, mutable_values
from treadle.relax.expr import (
    Binding,
    BindingBlock,
    Call,
    DataflowVar,
    Expr,
    Function,
    If,
    MatchCast,
    SeqExpr,
    Var,
    VarBinding,
)
from treadle.relax.functor import Mutator
from treadle.relax.op.core import CallPurePacked
from treadle.relax.op.definition import operator_of
from treadle.relax.sizes import leaves
from treadle.relax.struct_info import ObjectStructInfo
from treadle.relax.usage import parts


def EliminateCommonSubexpr(call_only: bool = False) -> Pass:
    """Bind a repeated value to the first variable that holds it, and use that one from then on."""

    def eliminate(func: Function, mod: IRModule, ctx: PassContext) -> Function:
        return _Eliminator(call_only, mutable_values(func)).visit_function(func)

    return FunctionPass(Function, eliminate, PassInfo(1, "EliminateCommonSubexpr"))


class _Eliminator(Mutator):
    def __init__(self, call_only: bool, mutable: set[Var]) -> None:
        super().__init__()
        self.call_only, self.mutable = call_only, mutable
        self.known: ChainMap[StructuralKey, Var] = ChainMap()
        self.local: dict[StructuralKey, list[tuple[Var, Var]]] = {}
        """Each value that the block has in a dataflow variable, and the outputs that repeat it."""

    def visit_function(self, func: Function) -> Function:
        outer, self.known = self.known, ChainMap()
        result = super().visit_function(func)
        self.known = outer
        return result

    def visit_body(self, body: SeqExpr, params: Sequence[Var] = ()) -> SeqExpr:
        self.known = self.known.new_child()
        result = super().visit_body(body, params)
        self.known = self.known.parents
        return result

    def visit_block(self, block: BindingBlock) -> BindingBlock:
        outer, self.local = self.local, {}
        result = super().visit_block(block)
        for key, outputs in self.local.items():
            self.known.pop(key, None)
            for old, new in outputs:
                self.remap[old] = self.known.setdefault(key, new)
        self.local = outer
        return result

    def visit_binding(self, binding: Binding) -> None:
        value = self.builder.normalize(self.visit_expr(binding.value))
        is_candidate = (
            isinstance(value, Call) if self.call_only else not isinstance(value, Function | If)
        )
        if not isinstance(value, Function) and any(map(may_write, parts(value))):
            for scope in self.known.maps:
                scope.clear()  # it may change what any tensor holds
            is_candidate = False
        if not is_candidate or _must_repeat(value) or binding.var in self.mutable:
            self.rebind(binding, value)
            return
        key = StructuralKey(
            [value, binding.struct_info if isinstance(binding, MatchCast) else None]
        )
        if (first := self.known.get(key)) is None:
            self.known[key] = self.rebind(binding, value)
            if isinstance(binding.var, DataflowVar):
                self.local[key] = []
            return
        alias = self.rebind(VarBinding(binding.var, binding.value, binding.span), first)
        self.remap[binding.var] = first
        if isinstance(first, DataflowVar) and not isinstance(alias, DataflowVar):
            self.local[key].append((binding.var, alias))


def _must_repeat(value: Expr) -> bool:
    operator = operator_of(value)
    if isinstance(operator, CallPurePacked):  # an object, such as a cache, has an identity
        return any(isinstance(leaf, ObjectStructInfo) for leaf in leaves(value.struct_info))
    return isinstance(value.span, Recomputed) or (operator is not None and operator.allocates)
