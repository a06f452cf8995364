"""`tvm.relax.analysis`. The compiler's own analyses trust their callers, so these check types."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, get_args

from treadle.errors import BadTypeError
from treadle.ir.module import IRModule
from treadle.relax import (
    Binding,
    BindingBlock,
    Call,
    DataflowBlock,
    Expr,
    FuncStructInfo,
    Function,
    StructInfo,
    Var,
    call_graph,
    dead_bindings,
    effects,
    reshape_pattern,
    sizes,
    subtyping,
    usage,
    visitors,
)
from treadle.relax.subtyping import BaseCheckResult
from treadle.relax.type import get_static_type
from treadle.relax.well_formed import well_formed
from treadle.tir import PrimFunc

_CODE = Expr | Binding | BindingBlock | IRModule


def _taking(analysis: Callable[..., Any], *kinds: Any) -> Callable[..., Any]:
    """An analysis that refuses leading arguments of other types than these."""

    @functools.wraps(analysis)
    def checked(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(analysis).bind(*args, **kwargs).args
        for value, kind in zip(given, kinds, strict=False):
            if not isinstance(value, kind):
                wanted = " or ".join(one.__name__ for one in get_args(kind) or [kind])
                raise BadTypeError(f"expected {wanted}, not {type(value).__name__}")
        return analysis(*args, **kwargs)

    return checked


def _call_result(func_sinfo: FuncStructInfo, call: Call, ctx: Any) -> StructInfo:
    return subtyping.call_result(func_sinfo, call)


def _used_vars(expr: Expr) -> list[Var]:
    return list(dict.fromkeys(usage.uses(expr)))


def _values(func: Function) -> dict[Var, Expr]:
    return usage.UseDef.of(func).values


def _users(dfb: DataflowBlock) -> dict[Var, list[Var]]:
    users = usage.UseDef.of(dfb).users
    return {var: list(dict.fromkeys(users[var])) for var in usage.all_vars(dfb)}


collect_non_negative_expressions = _taking(sizes.non_negative_expressions, StructInfo)
definable_tir_vars_in_struct_info = _taking(sizes.definable_sizes, StructInfo)
derive_call_ret_struct_info = _taking(_call_result, FuncStructInfo, Call)
erase_to_well_defined = _taking(sizes.erase_to_well_defined, StructInfo)
struct_info_base_check = _taking(subtyping.base_check, StructInfo, StructInfo)
struct_info_lca = _taking(subtyping.lowest_common_ancestor, StructInfo, StructInfo)
tir_vars_in_struct_info = _taking(sizes.used_sizes, StructInfo)

all_global_vars = _taking(usage.global_vars, _CODE)
all_vars = _taking(usage.all_vars, _CODE)
bound_vars = _taking(usage.bound_vars, _CODE)
contains_impure_call = _taking(effects.contains_impure_call, _CODE)
defined_symbolic_vars = _taking(usage.defined_sizes, _CODE)
free_symbolic_vars = _taking(usage.free_sizes, _CODE)
free_vars = _taking(usage.free_vars, _CODE)
used_vars = _taking(_used_vars, _CODE)

computable_at_compile_time = _taking(usage.computable_at_compile_time, Function)
detect_recursion = _taking(call_graph.detect_recursion, IRModule)
get_var2val = _taking(_values, Function)
has_reshape_pattern = _taking(reshape_pattern.has_reshape_pattern, PrimFunc)
name_to_binding = _taking(usage.name_to_binding, Function)
post_order_visit = _taking(visitors.post_order_visit, Expr)
remove_all_unused = _taking(dead_bindings.remove_all_unused, Expr)
udchain = _taking(_users, BindingBlock)
