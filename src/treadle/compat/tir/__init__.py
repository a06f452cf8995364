"""`tvm.tir`."""

from collections.abc import Callable

from treadle import tir as _tir
from treadle.errors import BadValueError, ScheduleError
from treadle.te.reduction import comm_reducer, max, min, sum
from treadle.tir import *
from treadle.tir.builtin import (
    CallEffectKind,
    address_of,
    call_extern,
    call_intrin,
    call_pure_extern,
    call_tir,
    likely,
    reinterpret,
    ret,
    vscale,
)
from treadle.tir.expr import ExprOp, LogicalExpr, literal
from treadle.tir.intrinsics import INTRINSICS
from treadle.tir.math import (
    abs,
    acos,
    acosh,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    ceil,
    clz,
    copysign,
    cos,
    cosh,
    erf,
    exp,
    exp2,
    exp10,
    floor,
    fmod,
    hypot,
    isfinite,
    isinf,
    isnan,
    log,
    log1p,
    log2,
    log10,
    logaddexp,
    nearbyint,
    nextafter,
    popcount,
    pow,
    power,
    round,
    rsqrt,
    sigmoid,
    sin,
    sinh,
    sqrt,
    tan,
    tanh,
    trunc,
)
from treadle.tir.op import (
    add,
    bitwise_and,
    bitwise_not,
    bitwise_or,
    bitwise_xor,
    cast,
    ceildiv,
    div,
    floordiv,
    floormod,
    if_then_else,
    indexdiv,
    indexmod,
    infinity,
    max_value,
    min_value,
    multiply,
    shift_left,
    shift_right,
    subtract,
    truncdiv,
    truncmod,
)
from treadle.tir.stmt import statements as stmt_list

from .._modules import lazy
from .data_layout import BijectiveLayout, Layout, bijective_layout, layout


def _of_some(connect: Callable[..., PrimExpr]) -> Callable[..., PrimExpr]:
    def checked(*args: ExprLike, span: object = None) -> PrimExpr:
        if not args:
            raise BadValueError(f"{connect.__name__} takes at least one condition")
        return connect(*args)

    return checked


def stmt_seq(*args: Stmt | PrimExpr) -> Stmt:
    return sequence(x if isinstance(x, Stmt) else Evaluate(x) for x in args)


all, any = _of_some(_tir.op.all), _of_some(_tir.op.any)
const, divide = literal, div
EqualOp, NotEqualOp, PrimExprWithOp = EQ, NE, PrimExpr
globals().update(INTRINSICS)
del globals()["op"]  # `tvm.tir.op` is all of this package
__getattr__ = lazy(
    __name__,
    build="tvm.driver:build",
    get_default_tir_pipeline="tvm.driver:get_default_tir_pipeline",
    get_tir_pipeline="tvm.driver:get_tir_pipeline",
    BlockScope="tvm.tir.schedule:BlockScope",
    DepKind="tvm.tir.schedule:DepKind",
    Dependency="tvm.tir.schedule:Dependency",
    PyStmtExprMutator="tvm.tir.functor:PyStmtExprMutator",
    PyStmtExprVisitor="tvm.tir.functor:PyStmtExprVisitor",
    Schedule="tvm.tir.schedule:Schedule",
    ScheduleState="tvm.tir.schedule:ScheduleState",
    StmtSRef="tvm.tir.schedule:StmtSRef",
    TensorIntrin="tvm.tir.schedule:TensorIntrin",
)
