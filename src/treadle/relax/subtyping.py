"""The order on struct info: which is more general, and what two have in common."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum

from treadle import tir
from treadle.arith import Facts
from treadle.errors import BadTypeError, BadValueError
from treadle.ir.module import VDevice
from treadle.relax.distributed import DTensorStructInfo
from treadle.relax.expr import INFER_BY_SINFO_ARGS, Call, Expr, ShapeExpr, Var
from treadle.relax.sizes import erase_to_well_defined
from treadle.relax.struct_info import (
    UNKNOWN_NDIM,
    FuncStructInfo,
    ObjectStructInfo,
    PrimStructInfo,
    ShapeStructInfo,
    StructInfo,
    TensorStructInfo,
    TupleStructInfo,
)


class BaseCheckResult(IntEnum):
    """Whether every value of one struct info is a value of another. Lower is worse."""

    FAIL_L0 = 0
    """No value has both."""
    FAIL_L1 = 1
    """The kind, rank, dtype or device is not known to fit."""
    FAIL_L2 = 2
    """The extents are not known to fit."""
    PASS = 3


FAIL_L0, FAIL_L1, FAIL_L2, PASS = BaseCheckResult


def _provably_equal(a: tir.PrimExpr, b: tir.PrimExpr) -> bool:
    if a is b:
        return True
    if isinstance(a, tir.IntImm | tir.FloatImm) and isinstance(b, tir.IntImm | tir.FloatImm):
        return a.value == b.value
    return a.dtype.is_int and b.dtype.is_int and Facts().equal(a, b)


def _check_fact(base: object, derived: object, unknown: object) -> BaseCheckResult:
    if base in (unknown, derived):
        return PASS
    return FAIL_L1 if derived == unknown else FAIL_L0


def _check_device(base: VDevice | None, derived: VDevice | None) -> BaseCheckResult:
    if base is not None and derived is not None and base.target and not derived.target:
        return FAIL_L1
    return _check_fact(base, derived, None)


def _worst(results: Iterable[BaseCheckResult]) -> BaseCheckResult:
    return min(results, default=PASS)


class _BaseCheck:
    def check(self, base: StructInfo, derived: StructInfo) -> BaseCheckResult:
        match base, derived:
            case ObjectStructInfo(), _:
                return PASS
            case _, ObjectStructInfo():
                return FAIL_L1
            case TensorStructInfo(), TensorStructInfo():
                return min(
                    _check_fact(base.dtype, derived.dtype, ""),
                    _check_fact(base.ndim, derived.ndim, UNKNOWN_NDIM),
                    _check_device(base.vdevice, derived.vdevice),
                    self.check_shape(base.shape, derived.shape),
                )
            case ShapeStructInfo(), ShapeStructInfo():
                rank = _check_fact(base.ndim, derived.ndim, UNKNOWN_NDIM)
                return min(rank, self._check_values(base.values, derived.values))
            case PrimStructInfo(), PrimStructInfo() if base.dtype == derived.dtype:
                if base.value is None or derived.value is None:
                    return PASS if base.value is None else FAIL_L2
                return self.check_value(base.value, derived.value)
            case TupleStructInfo(), TupleStructInfo():
                return self._check_each(base.fields, derived.fields)
            case FuncStructInfo(), FuncStructInfo():
                return self._check_function(base, derived)
            case DTensorStructInfo(), DTensorStructInfo():
                spread = PASS if _spread_alike(base, derived) else FAIL_L1
                return min(spread, self.check(base.tensor_sinfo, derived.tensor_sinfo))
        return FAIL_L0

    def check_value(self, base: tir.PrimExpr, derived: tir.PrimExpr) -> BaseCheckResult:
        if _provably_equal(base, derived):
            return PASS
        constants = isinstance(base, tir.IntImm) and isinstance(derived, tir.IntImm)
        return FAIL_L0 if constants else FAIL_L2

    def check_shape(self, base: Expr | None, derived: Expr | None) -> BaseCheckResult:
        if isinstance(base, ShapeExpr) and isinstance(derived, ShapeExpr):
            return self._check_values(base.values, derived.values)
        return PASS if base is None or base is derived else FAIL_L2

    def _check_values(
        self, base: Sequence[tir.PrimExpr] | None, derived: Sequence[tir.PrimExpr] | None
    ) -> BaseCheckResult:
        if base is None or derived is None:
            return PASS if base is None else FAIL_L2
        return (
            _worst(map(self.check_value, base, derived)) if len(base) == len(derived) else FAIL_L0
        )

    def _check_each(
        self, base: Sequence[StructInfo], derived: Sequence[StructInfo]
    ) -> BaseCheckResult:
        return _worst(map(self.check, base, derived)) if len(base) == len(derived) else FAIL_L0

    def _check_function(self, base: FuncStructInfo, derived: FuncStructInfo) -> BaseCheckResult:
        if base.purity and not derived.purity:
            return FAIL_L0
        if base.derive_func is not None:
            return PASS if base.derive_func == derived.derive_func else FAIL_L2
        if base.params is None:
            return self.check(base.ret, derived.ret)
        if derived.params is None:
            return FAIL_L2
        if base.replace(purity=derived.purity) == derived:
            return PASS
        # A callee checks its arguments, so parameters that are known less well are no error.
        params = _BaseCheck()._check_each(base.params, derived.params)
        return min(FAIL_L2 if params is FAIL_L1 else params, self.check(base.ret, derived.ret))


class _ArgumentMatch(_BaseCheck):
    """A base check that learns, from the arguments, what a signature's variables stand for."""

    def __init__(self) -> None:
        self.sizes: dict[tir.Var, tir.PrimExpr] = {}
        self.shapes: dict[Var, Expr] = {}

    def check_value(self, base: tir.PrimExpr, derived: tir.PrimExpr) -> BaseCheckResult:
        if not isinstance(base, tir.Var):
            return super().check_value(base, derived)
        return PASS if _provably_equal(self.sizes.setdefault(base, derived), derived) else FAIL_L2

    def check_shape(self, base: Expr | None, derived: Expr | None) -> BaseCheckResult:
        if isinstance(base, Var) and derived is not None:
            return PASS if self.shapes.setdefault(base, derived) is derived else FAIL_L2
        return super().check_shape(base, derived)


def _spread_alike(a: DTensorStructInfo, b: DTensorStructInfo) -> bool:
    return a.device_mesh == b.device_mesh and a.placement == b.placement


def base_check(base: StructInfo, derived: StructInfo) -> BaseCheckResult:
    """How well `derived` is known to fit `base`."""
    if base is derived:
        return PASS
    return _BaseCheck().check(StructInfo.of(base), StructInfo.of(derived))


def is_base_of(base: StructInfo, derived: StructInfo) -> bool:
    return base_check(base, derived) is PASS


def matched_sizes(
    params: Sequence[StructInfo], args: Sequence[StructInfo]
) -> dict[tir.Var, tir.PrimExpr]:
    """What each size that stands alone in `params` is in the first of `args` to tell it."""
    match = _ArgumentMatch()
    for param, arg in zip(params, args, strict=True):
        match.check(param, arg)
    return match.sizes


def tupled(infos: Sequence[StructInfo]) -> StructInfo:
    """The struct info of a call's result, from a list that describes none, one or several."""
    if not infos:
        return ObjectStructInfo()
    return infos[0] if len(infos) == 1 else TupleStructInfo(infos)


DERIVATIONS: dict[str | None, Callable[[Call], StructInfo]] = {
    INFER_BY_SINFO_ARGS: lambda call: tupled(call.sinfo_args)
}
"""The rules that an opaque function's `derive_func` can name."""


def call_result(callee: FuncStructInfo, call: Call) -> StructInfo:
    """The struct info of a call of a function, with the sizes that the arguments give it."""
    if callee.derive_func in DERIVATIONS:
        return DERIVATIONS[callee.derive_func](call)
    if callee.params is None:
        return callee.ret
    name = getattr(call.op, "name_hint", "the function")
    if len(callee.params) != len(call.args):
        raise BadValueError(
            f"{name} takes {len(callee.params)} arguments, but {len(call.args)} were given"
        )
    match = _ArgumentMatch()
    for position, (param, arg) in enumerate(zip(callee.params, call.args, strict=True)):
        if match.check(param, arg.struct_info) < FAIL_L2:
            raise BadTypeError(
                f"argument {position} of {name} must be {param}, but is {arg.struct_info}"
            )
    return erase_to_well_defined(callee.ret, match.sizes, match.shapes)


def lowest_common_ancestor(lhs: StructInfo, rhs: StructInfo) -> StructInfo:
    """The most exact struct info that is a base of both."""
    lhs, rhs = StructInfo.of(lhs), StructInfo.of(rhs)
    match lhs, rhs:
        case _ if lhs is rhs:
            return lhs
        case TensorStructInfo(), TensorStructInfo():
            return _common_tensor(lhs, rhs)
        case ShapeStructInfo(), ShapeStructInfo():
            if lhs.ndim != rhs.ndim:
                return ShapeStructInfo()
            return lhs if is_base_of(lhs, rhs) else ShapeStructInfo(ndim=lhs.ndim)
        case PrimStructInfo(), PrimStructInfo() if lhs.dtype == rhs.dtype:
            return lhs if is_base_of(lhs, rhs) else PrimStructInfo(lhs.dtype)
        case TupleStructInfo(), TupleStructInfo() if len(lhs.fields) == len(rhs.fields):
            return TupleStructInfo(list(map(lowest_common_ancestor, lhs.fields, rhs.fields)))
        case FuncStructInfo(), FuncStructInfo():
            return _common_function(lhs, rhs)
        case DTensorStructInfo(), DTensorStructInfo() if _spread_alike(lhs, rhs):
            if lhs.tensor_sinfo.ndim == rhs.tensor_sinfo.ndim:
                return lhs.replace(tensor_sinfo=_common_tensor(lhs.tensor_sinfo, rhs.tensor_sinfo))
    return ObjectStructInfo()


def _common_tensor(lhs: TensorStructInfo, rhs: TensorStructInfo) -> TensorStructInfo:
    return lhs.replace(
        shape=lhs.shape if _BaseCheck().check_shape(lhs.shape, rhs.shape) is PASS else None,
        dtype=lhs.dtype if lhs.dtype == rhs.dtype else "",
        vdevice=lhs.vdevice if lhs.vdevice == rhs.vdevice else None,
        ndim=lhs.ndim if lhs.ndim == rhs.ndim else UNKNOWN_NDIM,
    )


def _common_function(lhs: FuncStructInfo, rhs: FuncStructInfo) -> FuncStructInfo:
    purity = lhs.purity and rhs.purity
    if lhs.replace(purity=rhs.purity) == rhs:
        return lhs.replace(purity=purity)
    ret = lowest_common_ancestor(lhs.ret, rhs.ret)
    if lhs.params is None or rhs.params is None or len(lhs.params) != len(rhs.params):
        return FuncStructInfo.opaque_func(ret=ret, purity=purity)
    return FuncStructInfo(list(map(lowest_common_ancestor, lhs.params, rhs.params)), ret, purity)
