"""`tir.transform.InlinePrivateFunctions`: puts a private kernel's body in place of its calls."""

from __future__ import annotations

from treadle import tir
from treadle.ir.expr import GlobalVar
from treadle.ir.module import IRModule
from treadle.ir.transform import ModulePass, Pass, PassContext, PassInfo
from treadle.ir.traversal import find
from treadle.lowering.jumps import has_jumps
from treadle.lowering.statements import rewrite_statements
from treadle.relax.call_graph import collect_call_map
from treadle.tir import PrimExpr, PrimFunc, Stmt, Var
from treadle.tir.specialization import renew_defs


def InlinePrivateFunctions() -> Pass:
    """For a callee on its caller's target that takes no buffer, and has no block, jump or cycle."""

    def run(mod: IRModule, ctx: PassContext) -> IRModule:
        inlined: set[GlobalVar] = set()
        while leaves := {var for var, f in mod.functions.items() if _is_leaf(f)} - inlined:
            for var, func in mod.functions_items():
                if isinstance(func, PrimFunc):
                    mod[var] = _with_inlined(func, {leaf: mod[leaf] for leaf in leaves})
            inlined |= leaves
        for var in inlined.difference(*collect_call_map(mod).values()):
            del mod[var]
        return mod

    return ModulePass(run, PassInfo(0, "InlinePrivateFunctions"))


def _is_leaf(func: object) -> bool:
    if not isinstance(func, PrimFunc) or "global_symbol" in func.attrs or func.buffer_map:
        return False
    return not any([has_jumps(func.body), find(tir.Block, func), find(GlobalVar, func)])


def _with_inlined(func: PrimFunc, callees: dict[GlobalVar, PrimFunc]) -> PrimFunc:
    def inlined(stmt: Stmt) -> Stmt | None:
        match stmt:
            case tir.Evaluate(value=tir.Call(op=GlobalVar() as name, args=args)) if name in callees:
                if callees[name].attrs.get("target") in (None, func.attrs.get("target")):
                    body = (callee := renew_defs(callees[name])).body
                    for param, arg in reversed(list(zip(callee.params, args, strict=True))):
                        body = _bound(param, arg, body)
                    return body
        return None

    return func.with_body(rewrite_statements(func.body, inlined))


def _bound(param: Var, value: PrimExpr, body: Stmt) -> Stmt:
    """The binding goes inside the declarations that do not need it."""
    if isinstance(body, tir.DeclBuffer) and param not in {*tir.variables(*body.buffer.children())}:
        return body.replace(body=_bound(param, value, body.body))
    return tir.LetStmt(param, value.astype(param.dtype), body)
