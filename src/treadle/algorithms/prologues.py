"""A matrix product that reads its operands through the transposes and widenings before it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from treadle import te
from treadle.arith.facts import same_extents
from treadle.ir.node import node
from treadle.passes.peephole import Graph, dtype_of, extents
from treadle.passes.rules.identities import permutation
from treadle.relax.expr import Call, Expr
from treadle.relax.op.definition import Operator, OpPatternKind, define, operator_of
from treadle.relax.op.qdq import Widening
from treadle.relax.struct_info import StructInfo, TensorStructInfo


@node("relax.treadle.with_prologues")
class WithPrologues(Operator):
    """Applies `plain` to what some operators, in turn, make of each operand.

    The operands after `a` and `b` are the scales and zero points that those operators take.
    """

    plain: Operator
    first: Sequence[Operator]
    second: Sequence[Operator]

    fusion = OpPatternKind.OUT_ELEMWISE_FUSABLE
    kernel_name = "matmul"

    def infer(
        self,
        a: TensorStructInfo,
        b: TensorStructInfo,
        c: TensorStructInfo = None,  # type: ignore[assignment]
        d: TensorStructInfo = None,  # type: ignore[assignment]
        e: TensorStructInfo = None,  # type: ignore[assignment]
        f: TensorStructInfo = None,  # type: ignore[assignment]
    ) -> StructInfo:
        return self._applied("infer", a, b, c, d, e, f)  # type: ignore[no-any-return]

    def lower(self, *operands: te.Tensor) -> te.Tensor:
        return self._applied("lower", *operands)  # type: ignore[no-any-return]

    def _applied(self, rule: str, a: Any, b: Any, *parameters: Any) -> Any:
        waiting = iter(parameters)

        def through(steps: Sequence[Operator], operand: Any) -> Any:
            for step in steps:
                operand = getattr(step, rule)(
                    operand, *(next(waiting) for _ in step.operands()[1:])
                )
            return operand

        return getattr(self.plain, rule)(through(self.first, a), through(self.second, b))


with_prologues = define(WithPrologues)


def absorb_prologues(graph: Graph, call: Call) -> Expr | None:
    """Floats are made of quantised weights as those are read, but of quantised data only once."""
    data, weights = call.args
    a, first = _traced(graph, data, may_decode=dtype_of(call).is_int)
    b, second = _traced(graph, weights, may_decode=True)
    if not (first or second):
        return None
    parameters = [x for step in (*first, *second) for x in step.args[1:]]
    prologues = [list(map(operator_of, steps)) for steps in (first, second)]
    return WithPrologues(operator_of(call), *prologues)(a, b, *parameters)  # type: ignore[arg-type]


def _traced(graph: Graph, operand: Expr, may_decode: bool) -> tuple[Expr, list[Call]]:
    """Where an operand comes from, and the steps from there."""
    steps: list[Call] = []
    while isinstance(call := graph.definition(operand), Call):
        if may_decode and _decodes(call):
            may_decode = False
        elif not (graph.producer(operand, "permute_dims", "astype") and _is_free(call)):
            break
        operand, steps = call.args[0], [call, *steps]
    return operand, steps


def _decodes(call: Call) -> bool:
    if not isinstance(operator_of(call), Widening):
        return False
    return dtype_of(call.args[0]).is_int and same_extents(extents(call.args[0]), extents(call))


def _is_free(call: Call) -> bool:
    """Whether it widens floats or integers, or leaves the contiguous axis in the matrix."""
    if call.op.name == "relax.permute_dims":  # type: ignore[attr-defined]
        order = permutation(call)
        return len(order) - 1 in order[-2:]
    source, result = dtype_of(call.args[0]), dtype_of(call)
    is_alike = (source.is_float and result.is_float) or (source.is_int and result.is_int)
    return is_alike and source.bits < result.bits
