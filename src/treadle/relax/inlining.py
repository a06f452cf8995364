"""Replaces calls of Relax functions by their bodies."""

from __future__ import annotations

from collections.abc import Mapping

from treadle.errors import BadValueError
from treadle.ir.expr import GlobalVar
from treadle.relax.canonical import canonicalize_bindings
from treadle.relax.dead_bindings import remove_all_unused
from treadle.relax.expr import Call, DataflowVar, Expr, Function, Var
from treadle.relax.functor import Mutator
from treadle.relax.struct_info import StructInfo
from treadle.relax.substitution import instantiate
from treadle.relax.usage import global_vars


def inline_functions(func: Function, function_map: Mapping[str | GlobalVar, Function]) -> Function:
    """Inline the given functions in `func`, and in each other. None may be recursive."""
    callees = {key if isinstance(key, str) else key.name_hint: f for key, f in function_map.items()}
    if len(callees) < len(function_map):
        raise BadValueError("a function to inline is given twice: by name and by global variable")
    if not any(var.name_hint in callees for var in global_vars(func)):
        return func
    return remove_all_unused(canonicalize_bindings(_Inliner(callees, ()).visit_function(func)))


class _Inliner(Mutator):
    def __init__(self, callees: Mapping[str, Function], callers: tuple[str, ...]) -> None:
        super().__init__()
        self._callees, self._callers = callees, callers

    def rewrite(self, value: Expr, var: Var) -> Expr:
        if not (isinstance(value, Call) and isinstance(value.op, GlobalVar)):
            return value
        if (name := value.op.name_hint) not in self._callees:
            return value
        chain = (*self._callers, name)
        if name in self._callers:
            raise BadValueError(f"a recursive function cannot be inlined: {' calls '.join(chain)}")
        callee = _Inliner(self._callees, chain).visit_function(self._callees[name])
        return instantiate(callee, value.args, self.builder)

    def visit_definition(self, var: Var, info: StructInfo | None = None) -> Var:
        # An inlined body may split a dataflow block. The canonical form finds the outputs again.
        renewed = super().visit_definition(var, info)
        if isinstance(renewed, DataflowVar):
            renewed = self.remap[var] = Var(var.vid, renewed.struct_info, var.span)
        return renewed
