"""Which values may share storage, and which may be overwritten after they are computed."""

from __future__ import annotations

from treadle.ir.node import Node
from treadle.relax.effects import inplace_indices, is_impure_call
from treadle.relax.expr import Call, Expr, Function, Var
from treadle.relax.op.core import DestinationPassing
from treadle.relax.op.definition import Operator, operator_of
from treadle.relax.usage import bindings, uses


def is_fresh(value: Expr) -> bool:
    """Whether a value is sure to lie in storage that nothing before it refers to."""
    operator = operator_of(value)
    if operator is None or operator.is_view or inplace_indices(value):
        return False
    return isinstance(operator, DestinationPassing) or type(operator).lower is not Operator.lower


def may_write(value: Node) -> bool:
    """Whether a value is a call that may write into its operands."""
    return isinstance(value, Call) and (is_impure_call(value) or bool(inplace_indices(value)))


def mutable_values(func: Function) -> set[Var]:
    """The variables whose storage a call may write into.

    Each needs storage of its own on every run: it cannot be a constant, or stand for another.
    """
    values = {binding.var: binding.value for binding in bindings(func)}
    waiting = [var for value in values.values() if may_write(value) for var in uses(value)]
    found: set[Var] = set()
    while waiting:
        if (var := waiting.pop()) not in found:
            found.add(var)
            if var in values and not is_fresh(values[var]):
                waiting += uses(values[var])
    for var, value in values.items() if found else ():
        if not is_fresh(value) and not found.isdisjoint(uses(value)):
            found.add(var)
    return found
