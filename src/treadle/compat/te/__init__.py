"""`tvm.te`: tensor expressions, with the scalar functions that their bodies use."""

from treadle.te import *
from treadle.te.operation import tag_scope
from treadle.tir import IndexMap, const
from treadle.tir.ir_builder import thread_axis
from treadle.tir.math import (
    abs,
    acos,
    acosh,
    asin,
    asinh,
    atan,
    atanh,
    ceil,
    cos,
    cosh,
    erf,
    exp,
    floor,
    fmod,
    isfinite,
    isinf,
    isnan,
    log,
    log2,
    log10,
    logaddexp,
    nearbyint,
    popcount,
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
    all,
    any,
    div,
    floordiv,
    floormod,
    if_then_else,
    indexdiv,
    indexmod,
    max_value,
    min_value,
    multiply,
    subtract,
    truncdiv,
    truncmod,
)

AXIS_SEPARATOR = IndexMap.AXIS_SEPARATOR
