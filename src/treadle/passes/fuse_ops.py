"""Gathers kernels that can run as one into functions of their own, for `FuseTIR` to merge."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

from treadle.ir.module import IRModule
from treadle.ir.transform import ModulePass, Pass, PassContext, PassInfo
from treadle.passes.annotate_op_pattern import OP_PATTERN
from treadle.passes.fusion_groups import Step, partition
from treadle.passes.kernel_calls import KernelCall
from treadle.passes.outlining import PRIMITIVE, call_of, is_outlined, outline
from treadle.relax.effects import inplace_indices
from treadle.relax.expr import (
    Binding,
    BindingBlock,
    Call,
    DataflowBlock,
    DataflowVar,
    Function,
    MatchCast,
    TupleGetItem,
    Var,
)
from treadle.relax.functor import Mutator
from treadle.relax.op.definition import OpPatternKind
from treadle.relax.usage import uses

_max_group_size = PassContext.declare_option("relax.FuseOps.max_depth", 256)


def FuseOps(fuse_opt_level: int = -1, *, max_inputs: float = math.inf) -> Pass:
    """Group the `call_tir`s of each dataflow block by their kernels' `op_pattern`.

    Nothing is grouped at level 0. The default level is that of the `PassContext`. No group takes
    more than `max_inputs` tensors.
    """

    def run(mod: IRModule, ctx: PassContext) -> IRModule:
        level = ctx.opt_level if fuse_opt_level == -1 else fuse_opt_level
        return _Grouper(mod, max_inputs).visit_module() if level > 0 else mod

    return ModulePass(run, PassInfo(0, "FuseOps"))


class _Grouper(Mutator):
    def __init__(self, mod: IRModule, max_inputs: float) -> None:
        super().__init__(mod)
        self._max_inputs = max_inputs

    def visit_function(self, func: Function) -> Function:
        return func if is_outlined(func) else super().visit_function(func)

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
        lasts = partition(steps, int(_max_group_size()), self._max_inputs)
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
        names = (calls[member.var].name for member in members if member.var in calls)
        func, args = outline(members, outputs := [members[-1].var], {PRIMITIVE: True})
        var = self.builder.add_func(func, "_".join(["fused", *names]))
        return call_of(var, args, members, outputs)


def _steps(bindings: Sequence[Binding], calls: dict[Var, KernelCall]) -> list[Step]:
    steps: dict[Var, Step] = {}
    for position, binding in enumerate(bindings):
        value, kind, inputs = binding.value, OpPatternKind.OPAQUE, 1
        if binding.var in calls:
            attrs, inputs = calls[binding.var].kernel.attrs, len(calls[binding.var].inputs)
            if not attrs.get("tir.is_scheduled"):
                kind = OpPatternKind(int(attrs.get(OP_PATTERN, kind)))
        elif isinstance(value, TupleGetItem) and not isinstance(binding, MatchCast):
            kind = OpPatternKind.INJECTIVE
        for operand in uses(binding):
            if operand in steps:
                steps[operand].users.add(position)
        escapes = not isinstance(binding.var, DataflowVar)
        steps[binding.var] = Step(kind, escapes, bool(inplace_indices(value)), inputs)
    return list(steps.values())
