"""Keeps the calls into Python that are there only for their effect."""

from __future__ import annotations

from treadle.ir.module import IRModule
from treadle.ir.transform import FunctionPass, Pass, PassContext, PassInfo
from treadle.relax.effects import is_impure_call
from treadle.relax.expr import BindingBlock, Call, DataflowBlock, Expr, Function, Tuple, Var
from treadle.relax.functor import Mutator
from treadle.relax.op.core import CallPurePacked, invoke_closure
from treadle.relax.op.definition import operator_of
from treadle.relax.usage import parts, uses
from treadle.relax.well_formed import FORCE_PURE


def KeepPythonCalls() -> Pass:
    """Make impure each call of a registered function or of a parameter whose result is unused.

    A callback is pure unless it says otherwise, and TVM's build removes nothing, so programs count
    on such calls. A dataflow block really is free of effects, and is left alone.
    """

    def keep(func: Function, mod: IRModule, ctx: PassContext) -> Function:
        if all(isinstance(block, DataflowBlock) for block in func.body.blocks):
            return func
        keeper = _Keeper(func)
        return keeper.visit_function(func) if keeper.unused else func

    return FunctionPass(Function, keep, PassInfo(0, "KeepPythonCalls"))


class _Keeper(Mutator):
    def __init__(self, func: Function) -> None:
        super().__init__()
        used = set(uses(func))
        self.unused = {
            binding.var
            for block in parts(func)
            if type(block) is BindingBlock
            for binding in block.bindings
            if binding.var not in used
            and isinstance(call := binding.value, Call)
            and not is_impure_call(call)
            and (call.op in func.params or isinstance(operator_of(call), CallPurePacked))
        }

    def visit_function(self, func: Function) -> Function:
        return super().visit_function(func.with_attr(FORCE_PURE, True) if func.is_pure else func)

    def rewrite(self, value: Expr, var: Var) -> Expr:
        if var not in self.unused:
            return value
        assert isinstance(value, Call)
        callee, *args = value.args if operator_of(value) else [value.op, *value.args]
        return invoke_closure(callee, Tuple(args), value.struct_info)
