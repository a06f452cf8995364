"""The passes that let a result lie in the storage of an operand."""

from __future__ import annotations

import math
from functools import cache

from treadle import tir
from treadle.arith import Facts
from treadle.ir.module import IRModule
from treadle.ir.transform import ModulePass, Pass, PassContext, PassInfo
from treadle.ir.traversal import rewrite
from treadle.passes.aliases import is_fresh, mutable_values
from treadle.passes.annotate_op_pattern import kernel_kind
from treadle.passes.kernel_calls import KernelCall
from treadle.passes.legalize_ops import lower_call, uses_own_lowering
from treadle.passes.outlining import is_outlined
from treadle.relax import op
from treadle.relax.block_builder import BlockBuilder
from treadle.relax.effects import inplace_indices
from treadle.relax.expr import (
    BindingBlock,
    Call,
    Constant,
    DataflowBlock,
    DataflowVar,
    Expr,
    Function,
    ShapeExpr,
    Var,
)
from treadle.relax.functor import Mutator
from treadle.relax.op.definition import OpPatternKind, operator_of
from treadle.relax.reshape_pattern import has_reshape_pattern
from treadle.relax.struct_info import TensorStructInfo
from treadle.relax.usage import parts, uses


def RewriteDataflowReshape() -> Pass:
    """Make a view of each dataflow variable whose kernel only gives its input another shape."""

    def run(mod: IRModule, ctx: PassContext) -> IRModule:
        has_kernels = any(isinstance(func, tir.PrimFunc) for func in mod.functions.values())
        return _Viewer(mod).visit_module() if has_kernels else mod

    return ModulePass(run, PassInfo(0, "RewriteDataflowReshape"))


class _Viewer(Mutator):
    def __init__(self, mod: IRModule) -> None:
        super().__init__(mod)
        self.is_reshape = cache(lambda name: has_reshape_pattern(mod[name]))
        self.mutable: set[Var] = set()

    def visit_function(self, func: Function) -> Function:
        self.mutable |= mutable_values(func)
        return func if is_outlined(func) else super().visit_function(func)

    def rewrite(self, value: Expr, var: Var) -> Expr:
        call = KernelCall.of(value, self.builder.get()) if isinstance(var, DataflowVar) else None
        if call is None or inplace_indices(value) or not self.is_reshape(call.name):
            return value
        source, result = call.inputs[0], value.struct_info
        given = source.struct_info
        if not (isinstance(given, TensorStructInfo) and isinstance(result, TensorStructInfo)):
            return value
        is_whole = Facts().equal(*(math.prod(info.extents or ()) for info in (given, result)))
        is_shareable = var not in self.mutable and source not in self.mutable
        is_view = is_whole and is_shareable and given.dtype == result.dtype
        return op.reshape(source, ShapeExpr(call.output_shapes[0])) if is_view else value


def DataflowUseInplaceCalls() -> Pass:
    """Let each elementwise operator overwrite an operand that its block made and needs no more."""
    info = PassInfo(0, "DataflowUseInplaceCalls")
    return ModulePass(lambda mod, ctx: _Overwriter(mod).visit_module(), info)


def _last_uses(block: DataflowBlock) -> dict[Var, set[Var]]:
    """For each binding, the operands whose storage was made in the block and is now spent."""
    roots: dict[Var, set[Var | None]] = {}
    """The fresh values that each variable may be part of. None stands for any outside the block."""
    last: dict[Var | None, Var] = {}
    leaving: set[Var | None] = {None}
    for binding in block.bindings:
        read = {root for var in uses(binding) for root in roots.get(var, [None])}
        last |= dict.fromkeys(read, binding.var)
        if is_fresh(binding.value):
            roots[binding.var] = {binding.var}
        else:
            roots[binding.var] = read if _only_selects(binding.value) else {*read, None}
        if not isinstance(binding.var, DataflowVar):
            leaving |= roots[binding.var]
    return {
        binding.var: {
            var
            for var in uses(binding)
            if all(
                root not in leaving and last[root] is binding.var for root in roots.get(var, [None])
            )
        }
        for binding in block.bindings
    }


def _only_selects(value: Expr) -> bool:
    """Whether a value is made of the storage of the variables in it, and of no constant's."""
    operator = operator_of(value)
    is_plain = not isinstance(value, Call | Function) or (operator is not None and operator.is_view)
    return is_plain and not any(isinstance(part, Constant) for part in parts(value))


class _Overwriter(Mutator):
    def __init__(self, mod: IRModule) -> None:
        super().__init__(mod)
        self.spent: dict[Var, set[Var]] = {}

    def visit_block(self, block: BindingBlock) -> BindingBlock:
        self.spent |= _last_uses(block) if isinstance(block, DataflowBlock) else {}
        return super().visit_block(block)

    def rewrite(self, value: Expr, var: Var) -> Expr:
        operator = operator_of(value)
        if not (isinstance(value, Call) and operator and uses_own_lowering(value)):
            return value
        spent = {x for x in self.spent.get(var, ()) if x.struct_info == value.struct_info}
        if not spent or operator.is_view or operator.fusion > OpPatternKind.BROADCAST:
            return value
        scratch = BlockBuilder()
        call = KernelCall.of(scratch.normalize(lower_call(scratch, value)), scratch.get())
        if call is None or spent.isdisjoint(call.inputs):
            return value
        if kernel_kind(call.kernel) > OpPatternKind.BROADCAST:
            return value
        index = max(i for i, operand in enumerate(call.inputs) if operand in spent)
        kernel = self.builder.add_func(_overwriting(call, index), f"{call.name}_inplace")
        return op.call_tir_inplace(
            kernel, call.inputs, index, value.struct_info, call.sizes or None
        )


def _overwriting(call: KernelCall, index: int) -> tir.PrimFunc:
    """The kernel with one of its inputs in place of its output."""
    kernel, dropped = call.kernel, call.kernel.params[len(call.inputs)]
    output, target = kernel.buffer_map[dropped], kernel.buffer_map[kernel.params[index]]
    return kernel.replace(
        params=[param for param in kernel.params if param is not dropped],
        buffer_map={param: held for param, held in kernel.buffer_map.items() if held is not output},
        body=rewrite(kernel.body, lambda part: target if part is output else None),
    )
