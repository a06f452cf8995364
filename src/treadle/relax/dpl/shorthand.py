"""The functions that patterns are usually written with."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from treadle import tir
from treadle.ir.expr import Op
from treadle.relax.dpl import pattern as p
from treadle.relax.dpl.pattern import CallPattern, DFPattern

_Operands = DFPattern | Sequence[DFPattern] | None

wildcard = p.WildcardPattern
is_expr = p.ExprPattern
is_const = p.ConstantPattern
is_var = p.VarPattern
is_dfv = p.DataflowVarPattern
is_gv = p.GlobalVarPattern


def is_op(op_name: str) -> p.ExprPattern:
    return p.ExprPattern(Op.get(op_name))


def is_tuple(fields: Sequence[DFPattern], unordered: bool = False) -> DFPattern:
    return p.UnorderedTuplePattern(fields) if unordered else p.TuplePattern(fields)


def is_tuple_get_item(tuple_value: DFPattern, index: int | None = None) -> DFPattern:
    return p.TupleGetItemPattern(tuple_value, index)


def is_shape(shape: Sequence[tir.ExprLike]) -> p.PrimArrPattern:
    return p.PrimArrPattern(shape)


def has_dtype(dtype: str, pattern: DFPattern | None = None) -> p.DataTypePattern:
    return (wildcard() if pattern is None else pattern).has_dtype(dtype)


def has_shape(shape: Sequence[tir.ExprLike], pattern: DFPattern | None = None) -> p.ShapePattern:
    return (wildcard() if pattern is None else pattern).has_shape(shape)


def has_attr(attrs: Mapping[str, Any], pattern: DFPattern | None = None) -> p.AttrPattern:
    return (wildcard() if pattern is None else pattern).has_attr(attrs)


def deny(pattern: DFPattern) -> p.NotPattern:
    return ~pattern


def _inputs(args: _Operands) -> DFPattern:
    if args is None:
        return wildcard()
    return args if isinstance(args, DFPattern) else p.TuplePattern(args)


def is_call_tir(
    func_name: str, args: _Operands = None, tir_vars: DFPattern | None = None
) -> CallPattern:
    sizes = [] if tir_vars is None else [tir_vars]
    return CallPattern(is_op("relax.call_tir"), [is_gv(func_name), _inputs(args), *sizes])


def is_call_dps_packed(func_name: str, args: _Operands = None) -> CallPattern:
    callee = p.ExternFuncPattern(func_name)
    return CallPattern(is_op("relax.call_dps_packed"), [callee, _inputs(args)])


def is_call_packed(func_name: str, args: Sequence[DFPattern] | None = None) -> CallPattern:
    return p.ExternFuncPattern(func_name)(*(args or ()), varg_default_wildcard=args is None)


def make_fused_bias_activation_pattern(
    op_name: str, with_bias: bool = False, activation: str | None = None
) -> DFPattern:
    """An operator of two operands, then perhaps the addition of a bias, then an activation."""
    result = is_op(op_name)(wildcard(), wildcard())
    if with_bias:
        result += wildcard()
    return result if activation is None else is_op(activation)(result)
