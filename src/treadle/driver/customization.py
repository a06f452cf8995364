"""What a program has changed in the compiler: pass options, tuning records, operators' rules."""

from __future__ import annotations

from treadle.ir.expr import Op
from treadle.ir.module import IRModule
from treadle.ir.transform import PassContext
from treadle.ir.traversal import find
from treadle.target import Cpu, Target
from treadle.tuning.database import Database


def customization(source: object, target: Target) -> list[object] | None:
    """Empty by default. None if the user's own code takes part in building `source`."""
    ctx, database = PassContext.current(), Database.current()
    if ctx.instruments or _depends_on_user_code(source):
        return None
    changed: list[object] = [] if ctx.options == PassContext().options else [ctx.options]
    return changed if database is None else [*changed, database.fingerprint(Cpu.of(target))]


def _depends_on_user_code(source: object) -> bool:
    """Whether a user's rule for an operator may shape the result."""

    def is_ours(rule: object) -> bool:
        return getattr(rule, "__module__", "").startswith("treadle.")

    operators = map(Op.get, Op.list_op_names())
    changed = {
        op
        for op in operators
        if any(rule and not is_ours(rule) for rule in map(op.get_attr, ("definition", "FLegalize")))
    }
    if any(is_ours(op.get_attr("definition")) for op in changed):
        return True  # an importer or a pass may bring this one in
    functions = source.functions.values() if changed and isinstance(source, IRModule) else ()
    return not changed.isdisjoint(find(Op, *functions))
