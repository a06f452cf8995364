"""A function as sharding sees it: tensors, and the steps between them. Tuples are seen through."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from treadle.distributed.calls import Rules
from treadle.errors import UnsupportedError
from treadle.relax.distributed import is_spread, tensors_of
from treadle.relax.expr import (
    Binding,
    Call,
    Constant,
    Expr,
    Function,
    Tuple,
    TupleGetItem,
    Var,
    VarBinding,
)
from treadle.relax.op.distributed import AnnotateSharding
from treadle.relax.op.factors import Factor
from treadle.relax.struct_info import StructInfo, TensorStructInfo, TupleStructInfo
from treadle.relax.usage import uses


@dataclass(eq=False)
class Tensor:
    whole: TensorStructInfo
    origin: Expr
    """The variable that first holds it, or a constant. Each use of a constant is a tensor."""
    producer: Step | None = None
    users: list[Step] = field(default_factory=list)

    @property
    def steps(self) -> list[Step]:
        return [self.producer, *self.users] if self.producer else self.users


@dataclass(eq=False)
class Step:
    binding: Binding
    operands: Sequence[Tensor]
    results: Sequence[Tensor]
    factors: Sequence[Factor] = ()
    is_opaque: bool = False

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.operands, *self.results]

    @property
    def annotation(self) -> AnnotateSharding | None:
        attrs = getattr(self.binding.value, "attrs", None)
        return attrs if isinstance(attrs, AnnotateSharding) and not self.is_opaque else None

    def axes(self, factor: Factor) -> Iterator[tuple[Tensor, int]]:
        """The tensors that have a factor, and where."""
        pairs = zip(self.tensors, factor.axes, strict=True)
        return ((tensor, axis) for tensor, axis in pairs if axis is not None)


class Graph:
    def __init__(self, func: Function, rules: Rules) -> None:
        self.steps: dict[Var, Step] = {}
        self.held = {param: self._new(param, param.struct_info) for param in func.params}
        """The tensors in each variable."""
        self.parameters = [tensor for param in func.params for tensor in self.held[param]]
        for binding in func.body.bindings:
            self._add(binding, rules)

    def _new(self, origin: Expr, info: StructInfo) -> list[Tensor]:
        if is_spread(info):
            raise UnsupportedError(
                f"a function that is to be sharded has no DTensor yet, unlike {info}"
            )
        return [Tensor(x, origin) for x in tensors_of(info) if isinstance(x, TensorStructInfo)]

    def _tensors(self, expr: Expr) -> list[Tensor]:
        match expr:
            case Constant():
                return self._new(expr, expr.struct_info)
            case Tuple():
                return [tensor for part in expr.fields for tensor in self._tensors(part)]
            case TupleGetItem(tuple_value=whole):
                assert isinstance(whole.struct_info, TupleStructInfo)
                start = len(tensors_of(*whole.struct_info.fields[: expr.index]))
                return self._tensors(whole)[start : start + len(tensors_of(expr.struct_info))]
        return self.held.get(expr, []) if isinstance(expr, Var) else []

    def _add(self, binding: Binding, rules: Rules) -> None:
        var, value = binding.var, binding.value
        is_faithful = len(tensors_of(var.struct_info)) == len(tensors_of(value.struct_info))
        is_plain = isinstance(binding, VarBinding) and is_faithful
        if is_plain and isinstance(value, Var | Constant | Tuple | TupleGetItem):
            self.held[var] = self._tensors(value)
            return
        divisible = rules.of(value)
        if is_plain and isinstance(value, Call) and (divisible or value.op is AnnotateSharding.op):
            operands = [tensor for arg in value.args for tensor in self._tensors(arg)]
            results = self._new(var, value.struct_info)
            step = Step(binding, operands, results, divisible.factors if divisible else ())
        else:
            operands = [tensor for used in uses(binding) for tensor in self._tensors(used)]
            step = Step(binding, operands, self._new(var, var.struct_info), is_opaque=True)
        self.steps[var], self.held[var] = step, list(step.results)
        for tensor in step.operands:
            tensor.users.append(step)
        for tensor in step.results:
            tensor.producer = step
