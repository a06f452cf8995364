"""The frame of a pass that changes what private functions take or return, and their calls."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from treadle.ir.expr import GlobalVar
from treadle.ir.module import IRModule
from treadle.ir.transform import ModulePass, Pass, PassContext, PassInfo
from treadle.passes.dead_code import is_exposed
from treadle.relax.canonical import with_exact_outputs
from treadle.relax.dead_bindings import remove_all_unused
from treadle.relax.expr import (
    Binding,
    Call,
    Expr,
    Function,
    Tuple,
    TupleGetItem,
    Var,
)
from treadle.relax.functor import Mutator
from treadle.relax.usage import UseDef, parts


@dataclass(frozen=True)
class Site:
    call: Call
    fields: set[int] | None
    """The fields that are taken from the result, or None if it is used whole."""


@dataclass(frozen=True)
class Change:
    func: Function
    call: Callable[[GlobalVar, Sequence[Expr]], Expr]
    """What stands for a call with the old arguments, given the new function."""


def signature_pass(name: str, change: Callable[[Function, list[Site]], Change | None]) -> Pass:
    def run(mod: IRModule, ctx: PassContext) -> IRModule:
        adapter = _Adapter()
        for var, sites in _call_sites(mod).items():
            if (made := change(mod[var], sites)) is not None:
                renewed = GlobalVar(var.name_hint).set_struct_info(made.func.struct_info)
                adapter.changes[var] = renewed, made
                del mod[var]
                mod[renewed] = made.func
        changed = {var for var, _ in adapter.changes.values()}
        for var, func in mod.functions_items() if changed else ():
            if isinstance(func, Function):
                adapted = adapter.visit_function(func)
                if adapted is not func or var in changed:
                    mod[var] = with_exact_outputs(remove_all_unused(adapted))
        return mod

    return ModulePass(run, PassInfo(0, name))


def _call_sites(mod: IRModule) -> dict[GlobalVar, list[Site]]:
    """The calls of each private function that is called, and is used in no other way."""
    sites: defaultdict[Expr, list[Site]] = defaultdict(list)
    mentions: list[Expr] = []
    functions = {var: func for var, func in mod.functions_items() if isinstance(func, Function)}
    for func in functions.values():
        mentions += (part for part in parts(func) if isinstance(part, GlobalVar))
        flow = UseDef.of(func)
        for var, value in flow.values.items():
            if isinstance(value, Call) and isinstance(value.op, GlobalVar):
                readers = [flow.values[user] for user in flow.users[var]]
                fields = [item.index for item in readers if isinstance(item, TupleGetItem)]
                is_whole = var in flow.outputs or len(fields) < len(readers)
                sites[value.op].append(Site(value, None if is_whole else set(fields)))
    counts = Counter(mentions)
    return {
        var: sites[var]
        for var, func in functions.items()
        if not is_exposed(func) and 0 < len(sites[var]) == counts[var]
    }


class _Adapter(Mutator):
    def __init__(self) -> None:
        super().__init__()
        self.changes: dict[Expr, tuple[GlobalVar, Change]] = {}

    def rebind(self, binding: Binding, value: Expr) -> Var:
        if isinstance(value, Var) and isinstance(binding.value, TupleGetItem):
            self.remap[binding.var] = value
            return value
        return super().rebind(binding, value)

    def rewrite(self, value: Expr, var: Var) -> Expr:
        if isinstance(value, Call) and value.op in self.changes:
            renewed, change = self.changes[value.op]
            return change.call(renewed, [self._spelled_out(arg) for arg in value.args])
        if isinstance(value, TupleGetItem):
            return field_of(self._spelled_out(value.tuple_value), value.index)
        return value

    def _spelled_out(self, value: Expr) -> Expr:
        return whole if isinstance(whole := self.lookup(value), Tuple) else value


def field_of(whole: Expr, index: int) -> Expr:
    return whole.fields[index] if isinstance(whole, Tuple) else TupleGetItem(whole, index)


def with_params(func: Function, replacements: Sequence[Sequence[Var]]) -> Function:
    """`func` with other parameters in place of each of its own. Its weights stay weights."""
    if (count := func.attrs.get("num_input")) is not None:
        func = func.with_attr("num_input", sum(map(len, replacements[: int(count)])))
    return func.replace(params=[param for params in replacements for param in params])
