"""Which functions of a module refer to which."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from treadle.ir.expr import GlobalVar
from treadle.ir.module import IRModule
from treadle.ir.traversal import find
from treadle.relax.expr import Function
from treadle.relax.usage import global_vars


def _reachable(
    starts: Iterable[GlobalVar], callees: Mapping[GlobalVar, Sequence[GlobalVar]]
) -> set[GlobalVar]:
    found: set[GlobalVar] = set()
    waiting = list(starts)
    while waiting:
        if (var := waiting.pop()) not in found:
            found.add(var)
            waiting += callees.get(var, ())
    return found


def collect_call_map(module: IRModule) -> dict[GlobalVar, list[GlobalVar]]:
    """The functions to which each function refers, whether it is Relax or TensorIR."""
    return {var: find(GlobalVar, func) for var, func in module.functions_items()}


def detect_recursion(mod: IRModule) -> list[list[GlobalVar]]:
    """The groups of Relax functions in which each refers, directly or not, to every one."""
    callees = {var: global_vars(f) for var, f in mod.functions_items() if isinstance(f, Function)}
    reached = {var: _reachable(direct, callees) for var, direct in callees.items()}
    groups = (
        tuple(other for other in reached if other in reached[var] and var in reached[other])
        for var in reached
        if var in reached[var]
    )
    return list(map(list, dict.fromkeys(groups)))
