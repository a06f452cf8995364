"""Makes each local function a function of the module, and a closure of what it captures."""

from __future__ import annotations

from itertools import chain, count

from treadle.ir.expr import GlobalVar
from treadle.ir.module import IRModule
from treadle.ir.transform import ModulePass, Pass, PassContext, PassInfo
from treadle.relax.effects import is_impure_call
from treadle.relax.expr import (
    Binding,
    BindingBlock,
    Call,
    Expr,
    Function,
    SeqExpr,
    ShapeExpr,
    Var,
    VarBinding,
)
from treadle.relax.functor import Mutator
from treadle.relax.op.core import invoke_closure, invoke_pure_closure, make_closure
from treadle.relax.sizes import definable_sizes
from treadle.relax.struct_info import FuncStructInfo, ObjectStructInfo
from treadle.relax.substitution import copy_with_new_vars
from treadle.relax.subtyping import is_base_of
from treadle.relax.usage import bindings, defined_sizes, free_sizes, free_vars, uses


def LambdaLift() -> Pass:
    """Lift local functions. What one captures, sizes included, follows its own parameters."""

    def run(mod: IRModule, ctx: PassContext) -> IRModule:
        for var, func in mod.functions_items():
            if isinstance(func, Function) and any(
                isinstance(binding.value, Function) for binding in bindings(func)
            ):
                mod[var] = _Lifter(mod, var.name_hint).visit_function(func)
        return mod

    return ModulePass(run, PassInfo(1, "LambdaLift"))


class _Lifter(Mutator):
    """A closure is an `R.Object`, so it is cast back wherever a function is expected."""

    def __init__(self, mod: IRModule, prefix: str) -> None:
        super().__init__()
        self.mod, self.prefix = mod, prefix
        self.names = set(mod.global_var_map)
        self.itself: dict[Expr, tuple[GlobalVar, list[Var]]] = {}
        """How the recursive function that is being lifted calls itself."""
        self.open_result: Expr | None = None
        """The result of the function that is being lifted, if its callers can take an object."""

    def visit_binding(self, binding: Binding) -> None:
        func, own = binding.value, binding.var
        if not isinstance(func, Function):
            return super().visit_binding(binding)
        captured = self._captured(func, own)
        extra = [x if isinstance(x, Var) else Var("tir_vars", x.struct_info) for x in captured]
        var = GlobalVar(self._fresh_name(f"{self.prefix}_{own.name_hint}"))
        lifted = copy_with_new_vars(self._lifted(func, own, var, extra))
        self.mod[var if var.struct_info_ else var.set_struct_info(lifted.struct_info)] = lifted
        self.remap[own] = var
        if captured:
            closure = self.builder.normalize(make_closure(var, captured))
            self.remap[own] = renewed = type(own)(own.name_hint, closure.struct_info, own.span)
            self.builder.emit_normalized(VarBinding(renewed, closure, binding.span))
        return None

    def _captured(self, func: Function, own: Var) -> list[Expr]:
        current = (self.remap.get(var, var) for var in free_vars(func) if var is not own)
        captured: list[Expr] = [var for var in current if isinstance(var, Var)]
        told = set(definable_sizes(*(x.struct_info for x in (*func.params, *captured))))
        mentioned = dict.fromkeys([*free_sizes(func), *defined_sizes(func)])
        untold = [size for size in mentioned if self.builder.defines(size) and size not in told]
        return [*captured, ShapeExpr(untold)] if untold else captured

    def _lifted(self, func: Function, own: Var, var: GlobalVar, extra: list[Var]) -> Function:
        params = [*func.params, *extra]
        outer = self.itself, self.open_result
        self.itself, self.open_result = {}, func.body.body
        closure = Var(own.name_hint, ObjectStructInfo())
        if own in uses(func):
            signature = [param.struct_info for param in params]
            var.set_struct_info(FuncStructInfo(signature, func.ret_struct_info, func.is_pure))
            self.itself, self.open_result = {own: (var, extra)}, None
            self.remap[own] = closure if extra else var
        body = self.visit_body(func.body, params)
        self.itself, self.open_result = outer
        if closure in uses(body):
            first = VarBinding(closure, self.builder.normalize(make_closure(var, extra)))
            body = self.builder.sequence([BindingBlock([first]), *body.blocks], body.body)
        is_closure = isinstance(func.ret_struct_info, FuncStructInfo) and not is_base_of(
            func.ret_struct_info, body.struct_info
        )
        lifted = func.without_attr("global_symbol")
        return lifted.with_body(body, params, ObjectStructInfo() if is_closure else None)

    def _fresh_name(self, wanted: str) -> str:
        candidates = chain([wanted], (f"{wanted}_{i}" for i in count()))
        self.names.add(name := next(name for name in candidates if name not in self.names))
        return name

    def visit_result(self, result: Expr) -> Expr:
        if result is self.open_result and isinstance(result, Var):
            return self.remap.get(result, result)
        return self.visit_expr(result)

    def visit_expr(self, expr: Expr) -> Expr:
        if isinstance(expr, Call) and isinstance(expr.op, Var):
            return self._call(expr)
        if isinstance(expr, SeqExpr):  # a branch's result is not the function's
            outer, self.open_result = self.open_result, None
            visited = super().visit_expr(expr)
            self.open_result = outer
            return visited
        visited = super().visit_expr(expr)
        was_function = isinstance(expr, Var) and isinstance(expr.struct_info, FuncStructInfo)
        if was_function and not is_base_of(expr.struct_info, visited.struct_info):
            return self.builder.match_cast(visited, expr.struct_info)
        return visited

    def _call(self, call: Call) -> Call:
        args = list(map(self.visit_expr, call.args))
        if call.op in self.itself:
            var, extra = self.itself[call.op]
            return call.rebuilt(var, [*args, *extra], call.span)
        callee = self.remap.get(call.op, call.op)
        if isinstance(callee.struct_info, FuncStructInfo):
            return call.rebuilt(callee, args, call.span)
        invoke = invoke_closure if is_impure_call(call) else invoke_pure_closure
        return invoke(callee, args, self.visit_struct_info(call.struct_info))
