"""Gathers kernels that can run as one into functions of their own, for `FuseTIR` to merge."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from treadle.ir.module import IRModule
from treadle.ir.span import joined
from treadle.ir.transform import ModulePass, Pass, PassContext, PassInfo
from treadle.passes.annotate_op_pattern import OP_PATTERN
from treadle.passes.fusion_groups import Step, partition
from treadle.passes.kernel_calls import KernelCall, inplace_indices
from treadle.relax.expr import (
    Binding,
    BindingBlock,
    Call,
    Constant,
    DataflowBlock,
    DataflowVar,
    Expr,
    Function,
    MatchCast,
    ShapeExpr,
    TupleGetItem,
    Var,
)
from treadle.relax.functor import Mutator
from treadle.relax.op.definition import OpPatternKind
from treadle.relax.sizes import definable_sizes, used_sizes
from treadle.relax.usage import parts, uses

PRIMITIVE = "Primitive"
"""The attribute that marks a function as a group."""

_max_group_size = PassContext.declare_option("relax.FuseOps.max_depth", 256)


def FuseOps(fuse_opt_level: int = -1) -> Pass:
    """Group the `call_tir`s of each dataflow block by their kernels' `op_pattern`.

    Nothing is grouped at level 0. The default level is that of the `PassContext`.
    """

    def run(mod: IRModule, ctx: PassContext) -> IRModule:
        level = ctx.opt_level if fuse_opt_level == -1 else fuse_opt_level
        return _Grouper(mod).visit_module() if level > 0 else mod

    return ModulePass(run, PassInfo(0, "FuseOps"))


class _Grouper(Mutator):
    def visit_function(self, func: Function) -> Function:
        is_group = func.attrs.get(PRIMITIVE) or "Codegen" in func.attrs
        return func if is_group else super().visit_function(func)

    def visit_block(self, block: BindingBlock) -> BindingBlock:
        if not isinstance(block, DataflowBlock):
            return super().visit_block(block)
        bindings, mod = block.bindings, self.builder.get()
        calls = {
            binding.var: call
            for binding in bindings
            if not isinstance(binding, MatchCast) and (call := KernelCall.of(binding.value, mod))
        }
        steps = _steps(bindings, calls)
        lasts = partition(steps, int(_max_group_size()))
        group_of = {binding.var: last for binding, last in zip(bindings, lasts, strict=True)}
        groups: defaultdict[int, list[Binding]] = defaultdict(list)
        for position, (binding, last) in enumerate(zip(bindings, lasts, strict=True)):
            # A field of a tuple that is made elsewhere is taken outside, and passed in.
            whole = binding.value.tuple_value if isinstance(binding.value, TupleGetItem) else None
            is_outside = whole is not None and not (whole in calls and group_of[whole] == last)
            groups[position if is_outside else last].append(binding)

        self.builder.begin_block(dataflow=True)
        for last, members in sorted(groups.items()):
            if len(members) == 1:
                self.visit_binding(members[0])
            elif steps[last].escapes or steps[last].users:
                self.rebind(members[-1], self._outline(members, calls))
        return self.builder.end_block()

    def _outline(self, members: Sequence[Binding], calls: dict[Var, KernelCall]) -> Call:
        """Add a function that computes the last of `members`, and return its call."""
        kernels = [calls[member.var] for member in members if member.var in calls]
        results = [member.var for member in members]
        inside = set(results)
        read = (part for member in members for part in parts(member.value))
        args: list[Expr] = [x for x in read if isinstance(x, Var | Constant) and x not in inside]
        args = list(dict.fromkeys(args))

        described = [*args, *results, *(ShapeExpr(call.sizes) for call in kernels if call.sizes)]
        sizes = used_sizes(*(value.struct_info for value in described))
        told = set(definable_sizes(*(arg.struct_info for arg in args)))
        if untold := [size for size in sizes if size not in told]:
            args.append(ShapeExpr(untold))

        copier = Mutator()
        copier.sizes = {size: size.renamed() for size in sizes}
        params = [
            Var(_parameter_name(arg, position), copier.visit_struct_info(arg.struct_info))
            for position, arg in enumerate(args)
        ]
        copier.remap = dict(zip(args, params, strict=True))
        builder = copier.builder
        builder.begin_block(dataflow=True)
        for member in members:
            emit = builder.emit_output if member is members[-1] else builder.emit
            result = copier.remap[member.var] = emit(copier.visit_expr(member.value))
        body = builder.sequence([builder.end_block()], result)

        func = Function(params, body, result.struct_info, attrs={PRIMITIVE: True})
        var = self.builder.add_func(func, "_".join(["fused", *(call.name for call in kernels)]))
        call = Call(var, args, span=joined([member.value.span for member in members]))
        return call.set_struct_info(results[-1].struct_info)


def _parameter_name(arg: Expr, position: int) -> str:
    if isinstance(arg, Var):
        return arg.name_hint
    return "tir_vars" if isinstance(arg, ShapeExpr) else f"param_{position}"


def _steps(bindings: Sequence[Binding], calls: dict[Var, KernelCall]) -> list[Step]:
    steps: dict[Var, Step] = {}
    for position, binding in enumerate(bindings):
        value, kind = binding.value, OpPatternKind.OPAQUE
        if binding.var in calls:
            attrs = calls[binding.var].kernel.attrs
            if not attrs.get("tir.is_scheduled"):
                kind = OpPatternKind(int(attrs.get(OP_PATTERN, kind)))
        elif isinstance(value, TupleGetItem) and not isinstance(binding, MatchCast):
            kind = OpPatternKind.INJECTIVE
        for operand in uses(binding):
            if operand in steps:
                steps[operand].users.add(position)
        escapes = not isinstance(binding.var, DataflowVar)
        steps[binding.var] = Step(kind, escapes, overwrites=bool(inplace_indices(value)))
    return list(steps.values())
