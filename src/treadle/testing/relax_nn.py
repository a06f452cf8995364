"""Shorthands and layers for programs that build a Relax function inside `BlockBuilder.function`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from itertools import pairwise
from typing import Any

from treadle import tir
from treadle.errors import BadValueError, UnsupportedError
from treadle.frontend.nn.subroutine import call_of, name_of
from treadle.relax import BlockBuilder, Expr, TensorStructInfo, Tuple, Var, op
from treadle.relax.op import grad
from treadle.relax.usage import free_vars


def _builder() -> BlockBuilder:
    if (builder := BlockBuilder.current()) is None:
        raise BadValueError("no function is being built: use this inside BlockBuilder.function")
    return builder


class _ParameterName(str):
    """What tells a weight from any other variable."""


def _fresh(name: str) -> str:
    return builder.get_unique_name(name) if (builder := BlockBuilder.current()) else name


def Placeholder(shape: Sequence[tir.ExprLike], dtype: str = "float32", name: str = "data") -> Var:
    """A variable for an input, with a name that is new in the function."""
    return Var(_fresh(name), TensorStructInfo(shape, dtype))


def Parameter(shape: Sequence[tir.ExprLike], dtype: str = "float32", name: str = "param") -> Var:
    """As `Placeholder`, for a weight."""
    return Var(_ParameterName(_fresh(name)), TensorStructInfo(shape, dtype))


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


class Module:
    """With `define_subroutine`, a call of it is a call of a private function."""

    define_subroutine = False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise UnsupportedError(f"{type(self).__name__} must define `forward`")

    def parameters(self) -> list[Var]:
        return list(dict.fromkeys(_parameters_in(vars(self))))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.define_subroutine:
            return self.forward(*args, **kwargs)
        builder = _builder()
        args = tuple(builder.operand(x) if isinstance(x, Expr) else x for x in args)
        builder.begin_block(builder.current_block_is_dataflow())
        try:
            emitter = builder.emit_output if builder.current_block_is_dataflow() else builder.emit
            result = emitter(self.forward(*args, **kwargs))
        finally:
            block = builder.end_block()
        body = builder.sequence([block], result)
        return call_of(body, free_vars(body), name_of(self), builder)


def _parameters_in(value: Any) -> list[Var]:
    if isinstance(value, Mapping | list | tuple):
        items = value.values() if isinstance(value, Mapping) else value
        return [found for item in items for found in _parameters_in(item)]
    if isinstance(value, Module):
        return value.parameters()
    return [value] if isinstance(value, Var) and isinstance(value.name_hint, _ParameterName) else []


class Sequential(Module):
    def __init__(self, *modules: Module) -> None:
        self.modules = modules

    def forward(self, input: Expr) -> Any:
        return reduce(lambda x, module: module(x), self.modules, input)


class ReLU(Module):
    def forward(self, input: Expr) -> Var:
        return emit(op.nn.relu(input))


class LogSoftmax(Module):
    def forward(self, input: Expr) -> Var:
        return emit(op.nn.log_softmax(input))


class Linear(Module):
    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        self.weight = Parameter((in_features, out_features), name="linear_weight")
        self.bias = Parameter((out_features,), name="linear_bias") if bias else None

    def forward(self, input: Expr) -> Var:
        product = op.matmul(input, self.weight)
        return emit(product if self.bias is None else op.add(product, self.bias))
