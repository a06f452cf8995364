"""Splits a dense layer whose result is only cut into columns, as a joint Q, K and V is.

Each part then has weights of its own and is written where it is wanted, so nothing is copied.
"""

from __future__ import annotations

from treadle import tir
from treadle.ir.module import IRModule
from treadle.ir.transform import FunctionPass, Pass, PassContext, PassInfo
from treadle.passes.aliases import mutable_values
from treadle.passes.narrowing import operand_axes
from treadle.passes.peephole import extents, is_open_to_rules, name_of, sole_number
from treadle.relax.conversion import const
from treadle.relax.dead_bindings import remove_all_unused
from treadle.relax.expr import Binding, Call, Constant, DataflowVar, Expr, Function, Var
from treadle.relax.functor import Mutator
from treadle.relax.usage import UseDef

_FEWEST_COLUMNS = 64
"""A narrower part would spend more on its tails and on reading its rows than a copy costs."""
_STEPS = (
    *("matmul", "add", "multiply", "astype", "permute_dims"),
    *("quantize", "dequantize", "treadle.dequantize_blocks", "treadle.center"),
)
"""What a dense layer is made of, with its bias and any quantisation."""
_MAX_DEPTH = 8


def SplitProducts() -> Pass:
    def split(func: Function, mod: IRModule, ctx: PassContext) -> Function:
        flow = UseDef.of(func)
        parts = {var: cut for whole in flow.values for var, cut in _parts(flow, whole).items()}
        if not parts or mutable_values(func):
            return func
        return remove_all_unused(_Splitter(flow, parts).visit_function(func))

    return FunctionPass(Function, split, PassInfo(1, "SplitProducts"))


def _parts(flow: UseDef, whole: Var) -> dict[Var, slice]:
    """The columns that each user takes, if computing those apart takes no more work."""
    call, users = _step(flow, whole), flow.users[whole]
    if not (call and (shape := extents(call)) and isinstance(shape[-1], tir.IntImm)):
        return {}
    count = shape[-1].value
    parts = {user: cut for user in users if (cut := _cut(flow.values[user], count))}
    widths = [cut.stop - cut.start for cut in parts.values()]
    is_only_cut = parts and len(parts) == len(users) and sum(widths) <= count
    return parts if is_only_cut and _has_constant_columns(flow, call, len(shape) - 1) else {}


def _step(flow: UseDef, value: Expr) -> Call | None:
    call = flow.values.get(value) if isinstance(value, DataflowVar) else None
    if isinstance(call, Call) and name_of(call) in _STEPS and is_open_to_rules(call):
        return call
    return None


def _has_constant_columns(flow: UseDef, call: Call, axis: int, depth: int = _MAX_DEPTH) -> bool:
    """Whether all that varies along an axis comes from constants, and serves nothing else."""

    def is_constant(operand: Expr, own: int | None) -> bool:
        if own is None or isinstance(operand, Constant):
            return True
        is_sole = isinstance(operand, Var) and flow.sole_user(operand)
        step = _step(flow, operand) if is_sole else None
        return step is not None and _has_constant_columns(flow, step, own, depth - 1)

    axes = operand_axes(call, axis) if depth else None
    return axes is not None and all(map(is_constant, call.args, axes))


def _cut(call: Expr, count: int) -> slice | None:
    """The columns that a call takes out of so many, if it does nothing else and they are enough."""
    if not (isinstance(call, Call) and name_of(call) == "strided_slice" and is_open_to_rules(call)):
        return None
    match list(map(sole_number, call.args[1:])):
        case [int(axis), int(begin), int(end)] | [int(axis), int(begin), int(end), 1]:
            is_last = axis in (-1, len(extents(call)) - 1)
            if is_last and begin >= 0 and begin + _FEWEST_COLUMNS <= end <= count:
                return slice(begin, end)
    return None


class _Splitter(Mutator):
    def __init__(self, flow: UseDef, parts: dict[Var, slice]) -> None:
        super().__init__()
        self._flow, self._parts = flow, parts

    def visit_binding(self, binding: Binding) -> None:
        if (cut := self._parts.get(binding.var)) and isinstance(call := binding.value, Call):
            part = self._part(call.args[0], len(extents(call)) - 1, cut)
            self.rebind(binding, self.builder.normalize(part))
        else:
            super().visit_binding(binding)

    def _part(self, whole: Expr, axis: int | None, cut: slice) -> Expr:
        if axis is None:
            return self.visit_expr(whole)
        if isinstance(whole, Constant):
            return const(whole.data.array[(*[slice(None)] * axis, cut)])
        call = _step(self._flow, whole)
        assert call is not None
        pairs = zip(call.args, operand_axes(call, axis) or (), strict=True)
        return call.replace(args=[self._part(operand, own, cut) for operand, own in pairs])
