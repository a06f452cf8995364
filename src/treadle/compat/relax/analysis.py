"""`tvm.relax.analysis`."""

from typing import Any

from treadle.relax import Call, DataflowBlock, Expr, FuncStructInfo, Function, StructInfo, Var
from treadle.relax.call_graph import detect_recursion
from treadle.relax.dead_bindings import remove_all_unused
from treadle.relax.effects import contains_impure_call
from treadle.relax.reshape_pattern import has_reshape_pattern
from treadle.relax.sizes import definable_sizes as definable_tir_vars_in_struct_info
from treadle.relax.sizes import erase_to_well_defined
from treadle.relax.sizes import non_negative_expressions as collect_non_negative_expressions
from treadle.relax.sizes import used_sizes as tir_vars_in_struct_info
from treadle.relax.subtyping import BaseCheckResult, call_result
from treadle.relax.subtyping import base_check as struct_info_base_check
from treadle.relax.subtyping import lowest_common_ancestor as struct_info_lca
from treadle.relax.type import get_static_type
from treadle.relax.usage import (
    UseDef,
    all_vars,
    bound_vars,
    computable_at_compile_time,
    free_vars,
    name_to_binding,
    uses,
)
from treadle.relax.usage import defined_sizes as defined_symbolic_vars
from treadle.relax.usage import free_sizes as free_symbolic_vars
from treadle.relax.usage import global_vars as all_global_vars
from treadle.relax.visitors import post_order_visit
from treadle.relax.well_formed import well_formed

from .._modules import lazy, left_out

globals().update(left_out(__name__, "estimate_memory_usage suggest_layout_transforms"))
__getattr__ = lazy(__name__, "analysis")


def derive_call_ret_struct_info(func_sinfo: FuncStructInfo, call: Call, ctx: Any) -> StructInfo:
    return call_result(func_sinfo, call)


def used_vars(expr: Expr) -> list[Var]:
    return list(dict.fromkeys(uses(expr)))


def get_var2val(func: Function) -> dict[Var, Expr]:
    return UseDef.of(func).values


def udchain(dfb: DataflowBlock) -> dict[Var, list[Var]]:
    users = UseDef.of(dfb).users
    return {var: list(dict.fromkeys(users[var])) for var in all_vars(dfb)}
