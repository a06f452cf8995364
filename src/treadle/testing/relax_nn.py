"""Shorthands for tests that build a Relax function inside `BlockBuilder.function`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import pairwise
from typing import Any

from treadle import tir
from treadle.errors import BadValueError
from treadle.relax import BlockBuilder, Expr, TensorStructInfo, Tuple, Var
from treadle.relax.op import grad


def _builder() -> BlockBuilder:
    if (builder := BlockBuilder.current()) is None:
        raise BadValueError("no function is being built: use this inside BlockBuilder.function")
    return builder


def Placeholder(shape: Sequence[tir.ExprLike], dtype: str = "float32", name: str = "data") -> Var:
    """A variable for an input, with a name that is new in the function."""
    return Var(_builder().get_unique_name(name), TensorStructInfo(shape, dtype))


def emit(expr: Expr, name_hint: str = "") -> Var:
    return _builder().emit(expr, name_hint)


def emit_te(func: Callable[..., Any], *args: Any, **kwargs: Any) -> Var:
    return _builder().emit_te(func, *args, **kwargs)


def _started(value: Any) -> Any:
    return grad.start_checkpoint(value) if isinstance(value, Expr) else value


def checkpoint(func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`func` of the arguments, with nothing on the way kept for the gradient. It is not emitted."""
    result = func(*map(_started, args), **{name: _started(x) for name, x in kwargs.items()})
    if isinstance(result, list | tuple | Tuple):
        return list(map(grad.end_checkpoint, result))
    return grad.end_checkpoint(result)


def emit_checkpoint(func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`checkpoint`, with a variable for each result."""
    result = checkpoint(func, *args, **kwargs)
    return list(map(emit, result)) if isinstance(result, list) else emit(result)


def emit_checkpoint_sequential(
    functions: Sequence[Callable[[Any], Any]],
    segments: int | Sequence[int],
    input: Expr,
    checkpoint_last: bool = False,
) -> Var:
    """Apply the functions in turn, with a checkpoint for each segment but perhaps the last.

    `segments` is the length of each, or the positions at which they start.
    """
    if isinstance(segments, int) and segments < 1:
        raise BadValueError(f"a segment has one function or more, not {segments}")
    starts = range(0, len(functions), segments) if isinstance(segments, int) else segments
    value = input
    for start, end in pairwise(sorted({0, *starts, len(functions)})):
        run = partial(reduce, lambda x, func: func(x), functions[start:end])
        is_kept = end == len(functions) and not checkpoint_last
        value = emit(run(value)) if is_kept else emit_checkpoint(run, value)
    return value if isinstance(value, Var) else emit(value)
