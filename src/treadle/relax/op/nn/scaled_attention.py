"""Scaled dot-product attention."""

from __future__ import annotations

from treadle import te
from treadle.ir.node import node
from treadle.relax.op.definition import Operator, define
from treadle.relax.op.inference import common_dtype, require_float, require_rank, tensor
from treadle.relax.struct_info import StructInfo, TensorStructInfo
from treadle.te import topi
from treadle.te.topi.nn.scaled_attention import Mask, attention_shape


@node("relax.nn.attention")
class Attention(Operator):
    """`softmax(query · key × scale + bias) · value`, on (batch, position, head, feature).

    `scale` defaults to one over the root of the number of features. `bias` broadcasts to (batch,
    head, query, key). `causal_mask` is "TopLeft" or "BottomRight", and `window_size` limits it.
    """

    scale: float | None = None
    causal_mask: str | None = None
    window_size: int | None = None

    def infer(
        self,
        query: TensorStructInfo,
        key: TensorStructInfo,
        value: TensorStructInfo,
        bias: TensorStructInfo | None = None,
    ) -> StructInfo:
        Mask(self.causal_mask, self.window_size)
        require_float(query, "query")
        dtype = common_dtype(query=query, key=key, value=value)
        for name, x in ("query", query), ("key", key), ("value", value):
            require_rank(x, 4, name)
        operands = [x for x in (query, key, value, bias) if x is not None]
        known = [x.extents for x in operands if x.extents is not None]
        shape = attention_shape(*known)[0] if len(known) == len(operands) else 4
        return tensor(shape, dtype, *operands)

    def lower(
        self, query: te.Tensor, key: te.Tensor, value: te.Tensor, bias: te.Tensor | None = None
    ) -> te.Tensor:
        return topi.nn.attention(query, key, value, bias, **dict(self.items()))


attention = attention_bias = define(Attention)
