"""Optimisers. Each writes one step as a pure Relax function, and holds the state to start from."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any, Self

import numpy as np

from treadle.dtype import INT64, DataType
from treadle.errors import BadValueError, Error
from treadle.relax.block_builder import BlockBuilder
from treadle.relax.conversion import const
from treadle.relax.expr import Function, Tuple, Var
from treadle.relax.op.term import Term
from treadle.relax.struct_info import TensorStructInfo, TupleStructInfo
from treadle.runtime.tensor import Tensor, tensor
from treadle.te.topi.shapes import constants

Bind = Callable[[Term], Term]
"""Binds a term in the step, so that it is computed here and once."""


class Optimizer:
    """The state is the count of steps, `scalars` numbers, and `slots` tensors for each parameter.

    A subclass writes `update`, and `advance` if it has scalars.
    """

    scalars = 0
    """They start at 1."""
    slots = 0
    """They start at 0. The state has each parameter's first, then each one's second."""

    def __init__(self, name: str, lr: float, weight_decay: float = 0) -> None:
        self.name, self.lr, self.weight_decay = name, float(lr), float(weight_decay)
        self.param_list: list[Var] = []
        self.dtype: DataType | None = None
        self.state: tuple[Tensor, ...] = ()

    def init(self, params: Var | Sequence[Var]) -> Self:
        """Say what there is to optimise, and reset the state."""
        listed: list[Any] = list(params) if isinstance(params, list | tuple) else [params]
        shapes, dtypes = zip(*map(_shape_and_dtype, listed), strict=True) if listed else ((), ())
        if len(set(listed)) != len(listed):
            raise BadValueError("an optimiser takes each parameter once")
        if len(set(dtypes)) != 1:
            raise BadValueError(f"the parameters must have one dtype, not {sorted(set(dtypes))}")
        self.param_list, self.dtype = listed, dtypes[0]
        arrays = [np.ones((), dtypes[0].numpy)] * self.scalars
        arrays += [np.zeros(shape, dtypes[0].numpy) for shape in shapes] * self.slots
        self.state = tuple(map(tensor, [np.zeros((), INT64.numpy), *arrays]))
        return self

    def advance(self, scalars: Sequence[Term], bind: Bind) -> list[Term]:
        """The scalars for the coming step."""
        return list(scalars)

    def update(
        self, gradient: Term, slots: Sequence[Term], scalars: Sequence[Term], bind: Bind
    ) -> tuple[Term, list[Term]]:
        """The direction, `lr` times which a parameter falls, and its new slots."""
        raise NotImplementedError

    def get_function(self) -> Function:
        """The function from the tuples (parameters, gradients, state) to (parameters, state)."""
        if not self.param_list:
            raise Error("Please call init() for the optimizer before calling get_function()")
        weights = TupleStructInfo([param.struct_info for param in self.param_list])
        kept = TupleStructInfo([TensorStructInfo(x.shape, x.dtype) for x in self.state])
        inputs = [Var("params", weights), Var("gradients", weights), Var("optim_states", kept)]
        builder = BlockBuilder()
        with builder.function(self.name, inputs):
            with builder.dataflow():
                results = self._step(lambda x: Term(builder.emit(x.expr)), *map(Term, inputs))
                outputs = [builder.emit_output(Term.tuple(fields).expr) for fields in results]
            builder.emit_func_output(Tuple(outputs))
        func: Function = builder.get()[self.name]
        return func

    def _step(
        self, bind: Bind, params: Term, gradients: Term, state: Term
    ) -> tuple[list[Term], list[Term]]:
        steps, *old = state.fields
        steps = bind(steps + Term(const(1, INT64)))
        scalars, slots = self.advance(old[: self.scalars], bind), old[self.scalars :]
        moved, count = [], len(self.param_list)
        for n, pair in enumerate(zip(params.fields, gradients.fields, strict=True)):
            param, gradient, *own = map(bind, [*pair, *slots[n::count]])
            if self.weight_decay:
                gradient = bind(self.weight_decay * param + gradient)
            direction, slots[n::count] = self.update(gradient, own, scalars, bind)
            moved.append(bind(param - self.lr * direction))
        return moved, [steps, *scalars, *slots]


def _shape_and_dtype(param: object) -> tuple[list[int], DataType]:
    info = param.struct_info_ if isinstance(param, Var) else None
    if not isinstance(info, TensorStructInfo) or not info.dtype.is_float:
        shown = info or f"a {type(param).__name__}"
        raise BadValueError(f"a parameter is a variable that holds floats, not {shown}")
    if info.extents is None or (shape := constants(info.extents)) is None:
        raise BadValueError(f"a parameter must have a constant shape, but is {info}")
    return shape, info.dtype


def _complement(fraction: float) -> float:
    """`1 - fraction`, as the number is written: that of 0.8 is 0.2, not 0.19999999999999996."""
    return float(1 - Decimal(str(fraction)))


class SGD(Optimizer):
    """Steps down the gradient."""

    def __init__(self, lr: float, weight_decay: float = 0) -> None:
        super().__init__("SGD", lr, weight_decay)

    def update(
        self, gradient: Term, slots: Sequence[Term], scalars: Sequence[Term], bind: Bind
    ) -> tuple[Term, list[Term]]:
        return gradient, []


class MomentumSGD(Optimizer):
    """Steps along a velocity, which keeps `momentum` of itself and gains from each gradient."""

    slots = 1

    def __init__(
        self,
        lr: float,
        momentum: float,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
    ) -> None:
        super().__init__("MomentumSGD", lr, weight_decay)
        self.momentum, self.dampening, self.nesterov = float(momentum), float(dampening), nesterov

    def update(
        self, gradient: Term, slots: Sequence[Term], scalars: Sequence[Term], bind: Bind
    ) -> tuple[Term, list[Term]]:
        gain = _complement(self.dampening) * gradient if self.dampening else gradient
        velocity = bind(self.momentum * slots[0] + gain)
        return (gradient + self.momentum * velocity if self.nesterov else velocity), [velocity]


class Adam(Optimizer):
    """Steps by the gradient's moving mean over its moving root mean square."""

    scalars, slots = 2, 2

    def __init__(
        self,
        lr: float,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
    ) -> None:
        super().__init__("Adam", lr, weight_decay)
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise BadValueError(f"`betas` are two numbers in [0, 1), not {betas}")
        self.betas, self.eps = tuple(map(float, betas)), float(eps)

    def advance(self, scalars: Sequence[Term], bind: Bind) -> list[Term]:
        return [bind(power * beta) for power, beta in zip(scalars, self.betas, strict=True)]

    def update(
        self, gradient: Term, slots: Sequence[Term], scalars: Sequence[Term], bind: Bind
    ) -> tuple[Term, list[Term]]:
        samples = zip(self.betas, slots, [gradient, gradient * gradient], strict=True)
        moments = [bind(beta * old + _complement(beta) * new) for beta, old, new in samples]
        mean, square = (bind(x / (1 - power)) for x, power in zip(moments, scalars, strict=True))
        return mean / (square.sqrt() + self.eps), moments
