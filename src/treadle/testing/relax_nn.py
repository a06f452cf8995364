"""Shorthands for tests that build a Relax function inside `BlockBuilder.function`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from treadle import tir
from treadle.errors import BadValueError
from treadle.relax import BlockBuilder, Expr, TensorStructInfo, Var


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
