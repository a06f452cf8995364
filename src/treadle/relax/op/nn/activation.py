"""Activation functions."""

from __future__ import annotations

from treadle import te
from treadle.errors import BadValueError
from treadle.ir.node import node
from treadle.relax.expr import Call, Expr
from treadle.relax.op.definition import Operator, OpPatternKind, define, variant
from treadle.relax.op.inference import common_dtype, require_axes, require_float, require_rank
from treadle.relax.op.unary import clip
from treadle.relax.struct_info import StructInfo, TensorStructInfo, TupleStructInfo
from treadle.te import topi


@node()
class Activation(Operator):
    """A function of each element, for floats."""

    fusion = OpPatternKind.ELEMWISE

    def infer(self, data: TensorStructInfo) -> StructInfo:
        require_float(data, "data")
        return data


Gelu, gelu = variant(Activation, "relax.nn.gelu", topi.nn.gelu)
GeluTanh, gelu_tanh = variant(Activation, "relax.nn.gelu_tanh", topi.nn.gelu_tanh)
Silu, silu = variant(Activation, "relax.nn.silu", topi.nn.silu)
Selu, selu = variant(Activation, "relax.nn.selu", topi.nn.selu)


@node("relax.nn.relu")
class Relu(Activation):
    """The greater of each element and 0, for any dtype."""

    def infer(self, data: TensorStructInfo) -> StructInfo:
        return data

    def lower(self, data: te.Tensor) -> te.Tensor:
        return topi.nn.relu(data)


def relu6(data: Expr) -> Call:
    return clip(data, 0, 6)


@node("relax.nn.leakyrelu")
class LeakyRelu(Activation):
    """Negative elements are multiplied by `alpha`."""

    alpha: float = 0.01

    def lower(self, data: te.Tensor) -> te.Tensor:
        return topi.nn.leaky_relu(data, self.alpha)


@node("relax.nn.softplus")
class Softplus(Activation):
    """`log(1 + exp(beta × x)) / beta`; where `beta × x` exceeds the threshold, `x` itself."""

    beta: float = 1.0
    threshold: float = 20.0

    def lower(self, data: te.Tensor) -> te.Tensor:
        return topi.nn.softplus(data, self.beta, self.threshold)


@node("relax.nn.prelu")
class Prelu(Operator):
    """Negative elements are multiplied by the entry of `alpha` for their position on `axis`."""

    axis: int = 1

    fusion = OpPatternKind.BROADCAST

    def infer(self, data: TensorStructInfo, alpha: TensorStructInfo) -> StructInfo:
        require_float(data, "data")
        common_dtype(data=data, alpha=alpha)
        require_axes(data, self.axis)
        require_rank(alpha, 1, "alpha")
        return data

    def lower(self, data: te.Tensor, alpha: te.Tensor) -> te.Tensor:
        return topi.nn.prelu(data, alpha, self.axis)


@node("relax.nn.dropout")
class Dropout(Operator):
    """Gives the data and the mask that was applied. As in inference, that mask is all ones."""

    rate: float = 0.5

    def infer(self, data: TensorStructInfo) -> StructInfo:
        if not 0 <= self.rate <= 1:
            raise BadValueError(f"`rate` must lie between 0 and 1, not {self.rate}")
        return TupleStructInfo([data, data])

    def lower(self, data: te.Tensor) -> list[te.Tensor]:
        return [topi.identity(data), topi.full_like(data, 1)]


dropout = define(Dropout)
relu = define(Relu)
leakyrelu = define(LeakyRelu)
softplus = define(Softplus)
prelu = define(Prelu)
