"""Lowers `x @ w.T` to one kernel, which reads `w` where it lies."""

from __future__ import annotations

from treadle.ir.module import IRModule
from treadle.ir.transform import ModulePass, Pass, PassContext, PassInfo
from treadle.passes.aliases import mutable_values
from treadle.passes.peephole import dtype_of, is_open_to_rules
from treadle.passes.rules.identities import permutation
from treadle.relax.dead_bindings import remove_all_unused
from treadle.relax.expr import Call, DataflowVar, Expr, Function, Var
from treadle.relax.functor import Mutator
from treadle.relax.op.definition import operator_of
from treadle.relax.op.linear_algebra import Matmul
from treadle.relax.op.manipulate import PermuteDims
from treadle.te import topi


def FuseTransposeMatmul() -> Pass:
    """For pipelines that lower before they fuse. A build reads through a transpose by itself."""

    def run(mod: IRModule, ctx: PassContext) -> IRModule:
        return _Fuser(mod).visit_module()

    return ModulePass(run, PassInfo(0, "FuseTransposeMatmul"))


class _Fuser(Mutator):
    def visit_function(self, func: Function) -> Function:
        if mutable_values(func):  # the read of `w` would move past what may overwrite it
            return func
        fused = super().visit_function(func)
        return func if fused is func else remove_all_unused(fused)

    def rewrite(self, value: Expr, var: Var) -> Expr:
        if not (isinstance(value, Call) and isinstance(operator_of(value), Matmul)):
            return value
        data, weight = value.args
        flip = self.lookup(weight) if isinstance(weight, DataflowVar) else None
        if not (isinstance(flip, Call) and isinstance(operator_of(flip), PermuteDims)):
            return value
        if not (is_open_to_rules(value) and is_open_to_rules(flip)):
            return value
        axes = permutation(flip)
        if len(axes) < 2 or [*axes[:-2], axes[-1], axes[-2]] != sorted(axes):
            return value
        operands = data, flip.args[0], False, True, dtype_of(value)
        call = self.builder.call_te(topi.matmul, *operands, primfunc_name_hint="NT_matmul")
        return call.replace(span=value.span)
