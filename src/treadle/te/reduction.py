"""Reduction axes, and the functions that reduce over them."""

from __future__ import annotations

import functools
import inspect
import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from treadle import tir
from treadle.dtype import DataType
from treadle.errors import BadTypeError, BadValueError

if TYPE_CHECKING:
    from treadle.ir.span import Span


def reduce_axis(
    dom: tir.Range | Sequence[tir.ExprLike],
    name: str = "rv",
    thread_tag: str = "",
    span: Span | None = None,
) -> tir.IterVar:
    """An axis to reduce over, from `dom[0]` up to `dom[1]`."""
    domain = tir.Range.coerce(dom)
    if not isinstance(domain, tir.Range):
        raise BadTypeError(f"a reduction axis takes a Range or a pair (begin, end), not {dom!r}")
    domain = domain.replace(min=domain.min.astype(domain.extent.dtype))
    return tir.IterVar(domain, name, tir.IterVar.CommReduce, thread_tag, span)


def comm_reducer(
    fcombine: Callable[[Any, Any], Any], fidentity: Callable[..., Any], name: str = "reduce"
) -> Callable[..., Any]:
    """Make a function like `sum`, from a way to combine two values and its identity for a dtype.

    The function reduces a value, or a tuple of them, over `axis`. Given only values, it combines
    those.
    """
    left, right, *_ = *inspect.signature(fcombine).parameters, "x", "y"

    def reduce(expr: Any, axis: Any, where: Any = None, init: Any = None, *args: Any) -> Any:
        if not isinstance(axis, tir.IterVar | list | tuple):
            values = [value for value in (expr, axis, where, init, *args) if value is not None]
            return functools.reduce(fcombine, values)
        several = isinstance(expr, list | tuple)
        source = list(map(tir.convert, expr if several else [expr]))
        lhs, rhs = ([tir.Var(side, value.dtype) for value in source] for side in (left, right))
        result = fcombine(lhs, rhs) if several else [fcombine(lhs[0], rhs[0])]
        identity = fidentity(*(value.dtype for value in source))
        combiner = tir.CommReducer(lhs, rhs, result, identity if several else [identity])
        start = [] if init is None else init if several else [init]
        counts = {len(source), len(result), len(combiner.identity_element), len(start or source)}
        if len(counts) > 1:
            raise BadValueError(f"{name} needs one result and one start for each reduced value")
        axes = axis if isinstance(axis, list | tuple) else [axis]
        parts = tuple(
            tir.Reduce(combiner, source, axes, where, position, start)
            for position in range(len(source))
        )
        return parts if several else parts[0]

    reduce.__name__ = reduce.__qualname__ = name
    return reduce


def lowest(dtype: DataType) -> tir.PrimExpr:
    """The identity of `max`."""
    return tir.const(-math.inf, dtype) if dtype.is_float else tir.op.min_value(dtype)


def highest(dtype: DataType) -> tir.PrimExpr:
    """The identity of `min`."""
    return tir.const(math.inf, dtype) if dtype.is_float else tir.op.max_value(dtype)


sum = comm_reducer(operator.add, lambda dtype: tir.const(0, dtype), "sum")
prod = comm_reducer(operator.mul, lambda dtype: tir.const(1, dtype), "prod")
max = comm_reducer(tir.op.maximum, lowest, "max")
min = comm_reducer(tir.op.minimum, highest, "min")
