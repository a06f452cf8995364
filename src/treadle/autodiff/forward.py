"""The forward half of a function's adjoint, and the values that its backward half may read.

Between `start_checkpoint` and `end_checkpoint`, values are not kept for the backward half, which
computes them again from those at the start.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from treadle.ir.module import IRModule
from treadle.ir.span import Recomputed
from treadle.relax.expr import Binding, Call, DataflowVar, Expr, MatchCast, Var, VarBinding
from treadle.relax.functor import Mutator
from treadle.relax.op.core import CallTIR, CallTIRWithGrad
from treadle.relax.op.definition import operator_of
from treadle.relax.op.grad import Checkpoint, StartCheckpoint
from treadle.relax.usage import uses


class Forward(Mutator):
    """`steps` are the bindings to differentiate. `remap` leads from a mark to what it marks."""

    def __init__(self, mod: IRModule) -> None:
        super().__init__(mod)
        self.steps: list[Binding] = []
        self._inside: set[Var] = set()
        """The variables, as they were written, whose users lie inside a checkpoint."""
        self._dropped: dict[Var, int] = {}
        """The variables that are not kept, each with its position in `steps`."""
        self._again = Mutator()

    def run(self, bindings: Sequence[Binding]) -> None:
        """Emit the bindings, without their marks, in the builder's current block."""
        for binding in bindings:
            var, value = binding.var, self.visit_expr(binding.value)
            if isinstance(value, Call) and isinstance(mark := operator_of(value), Checkpoint):
                if isinstance(mark, StartCheckpoint):
                    self._inside.add(var)
                    for kept in uses(value):
                        self._dropped.pop(kept, None)
                value = value.args[0]
                if isinstance(var, DataflowVar) and isinstance(binding, VarBinding):
                    self.remap[var] = value
                    continue
            elif not self._inside.isdisjoint(uses(binding.value)):
                self._inside.add(var)
                self._dropped[var] = len(self.steps)
            step = binding.replace(value=self.builder.normalize(value))
            self.steps.append(step)
            self.builder.emit_normalized(step.replace(value=self._plain(step.value)))

    def for_backward(self, result: Var, call: Call) -> tuple[Var, Call]:
        """A step's variable and call as the backward half reads them, which may compute them."""
        needed: set[Var] = set()
        waiting = [result, *uses(call)]
        while waiting:
            var = waiting.pop()
            if var in self._dropped and var not in needed and var not in self._again.remap:
                needed.add(var)
                waiting += uses(self.steps[self._dropped[var]].value)
        for position in sorted(map(self._dropped.__getitem__, needed)):
            self._repeat(self.steps[position])
        again = self.builder.normalize(self._again.visit_expr(call))
        return cast(Var, self._again.visit_expr(result)), cast(Call, again)

    def _repeat(self, step: Binding) -> None:
        value, name = self._plain(self._again.visit_expr(step.value)), f"{step.var.name_hint}_cp"
        if isinstance(value, Call):
            value = value.replace(span=Recomputed([value.span] if value.span else []))
        if isinstance(step, MatchCast):
            self._again.remap[step.var] = self.builder.match_cast(value, step.struct_info, name)
        else:
            self._again.remap[step.var] = self.builder.emit(value, name)

    def _plain(self, value: Expr) -> Expr:
        if isinstance(value, Call) and isinstance(value.attrs, CallTIRWithGrad):
            return self.builder.normalize(value.replace(op=CallTIR.op, attrs=None))
        return value
