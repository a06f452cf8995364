"""Splits a dense layer whose result is only cut into columns, as a joint Q, K and V is.

Each part then has weights of its own and is written where it is wanted, so nothing is copied.
"""

from __future__ import annotations

from treadle.ir.module import IRModule
from treadle.ir.transform import FunctionPass, Pass, PassContext, PassInfo
from treadle.passes.aliases import mutable_values
from treadle.passes.peephole import extents, is_open_to_rules, name_of, sole_number
from treadle.relax.conversion import const
from treadle.relax.dead_bindings import remove_all_unused
from treadle.relax.expr import Binding, Call, Constant, DataflowVar, Expr, Function, Var
from treadle.relax.functor import Mutator
from treadle.relax.usage import UseDef

_FEWEST_COLUMNS = 64
"""A narrower part would spend more on its tails and on reading its rows than a copy costs."""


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
    if not (count := _columns(flow, whole)):
        return {}
    users = flow.users[whole]
    parts = {user: cut for user in users if (cut := _cut(flow.values[user], count))}
    widths = [cut.stop - cut.start for cut in parts.values()]
    return parts if len(parts) == len(users) and sum(widths) <= count else {}


def _columns(flow: UseDef, var: Expr) -> int | None:
    """How many a product with constant weights has, to which constants may have been added."""
    call = flow.values.get(var) if isinstance(var, DataflowVar) else None
    if not (isinstance(call, Call) and name_of(call) in ("matmul", "add")):
        return None
    if not is_open_to_rules(call):
        return None
    if name_of(call) == "matmul":
        shape = weight.data.shape if isinstance(weight := call.args[1], Constant) else ()
        return shape[1] if len(shape) == 2 else None
    source, bias = sorted(call.args, key=lambda operand: isinstance(operand, Constant))
    if not (isinstance(bias, Constant) and isinstance(source, Var) and flow.sole_user(source)):
        return None
    count = _columns(flow, source) if name_of(flow.values.get(source, source)) == "matmul" else None
    return count if tuple(bias.data.shape[-1:]) == (count,) else None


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
            self.rebind(binding, self.builder.normalize(self._part(call.args[0], cut)))
        else:
            super().visit_binding(binding)

    def _part(self, whole: Expr, cut: slice) -> Expr:
        if isinstance(whole, Constant):
            return const(whole.data.array[..., cut])
        assert isinstance(whole, Var)
        call = self._flow.values[whole]
        assert isinstance(call, Call)
        rows = list(map(self.visit_expr, call.args[:1])) if name_of(call) == "matmul" else []
        return call.replace(args=[*rows, *(self._part(x, cut) for x in call.args[len(rows) :])])
