"""Splits a fused projection into queries, keys and values, and rotates the first two."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from treadle import relax, te, tir
from treadle.dtype import FLOAT32, FLOAT64, INT64, DataType
from treadle.errors import BadTypeError, BadValueError
from treadle.frontend.nn.op import tensor_expr_op
from treadle.frontend.nn.tensor import Tensor, unwrap
from treadle.runtime.rotary import Rotary
from treadle.te.operation import tabulate
from treadle.te.topi.shapes import Index


def fused_heads(qkv: Tensor, query_heads: int) -> tuple[int, int]:
    """How many heads of keys a (batch, token, head, feature) projection has, and their depth."""
    unwrap(qkv)
    if not qkv.dtype.is_float:
        raise BadTypeError(f"a fused projection holds floats, not {qkv.dtype}")
    match qkv.shape:
        case [_, _, int(heads), int(depth)] if 0 < query_heads < heads and depth:
            if (heads - query_heads) % 2 == 0:
                return (heads - query_heads) // 2, depth
    raise BadValueError(
        f"{qkv} is not (batch, token, head, feature) with {query_heads} heads of queries, then a "
        f"fixed number of heads of keys, and as many of values"
    )


def split_rotary(
    qkv: te.Tensor,
    turns: Callable[..., tir.PrimExpr],
    partners: te.Tensor,
    query_heads: int,
    dtype: DataType,
) -> list[te.Tensor]:
    """The last axes of `qkv` are (token, head, feature). The tables are a `Rotary`'s."""
    *tokens, heads, depth = qkv.shape
    key_heads = (heads - query_heads) // 2

    def part(name: str, first: Any, count: Any, is_rotated: bool) -> te.Tensor:
        def element(i: Index) -> tir.PrimExpr:
            *token, head, f = i
            x, partner = (qkv(*token, first + head, k).astype(FLOAT32) for k in (f, partners(f)))
            if is_rotated:
                rotated = x * turns(token[-1], 0, f) + partner * turns(token[-1], 1, f)
                x = tir.Select(partners(f) == f, x, rotated)
            return x.astype(dtype)

        return tabulate([*tokens, count, depth], element, name)

    return [
        part("query", 0, query_heads, True),
        part("key", query_heads, key_heads, True),
        part("value", query_heads + key_heads, key_heads, False),
    ]


def llama_rope(
    qkv: Tensor,
    total_seq_len: tir.PrimExpr | int,
    theta: float,
    scale: float,
    num_q_heads: int,
    num_kv_heads: int,
    rope_scaling: Mapping[str, Any],
    rotary_dim: int | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values, where `qkv` has the last tokens of sequences of `total_seq_len`."""
    key_heads, depth = fused_heads(qkv, num_q_heads)
    if key_heads != num_kv_heads:
        raise BadValueError(f"{qkv} has {key_heads} heads of keys, not {num_kv_heads}")
    width = depth if rotary_dim is None else rotary_dim
    rotary = Rotary(depth, width, theta, scale, rope_scaling or {})

    def rope(qkv: te.Tensor, total: Any, frequencies: te.Tensor, partners: te.Tensor) -> Any:
        count = qkv.shape[1]
        is_long = 0 if rotary.short_length is None else (total > rotary.short_length).astype(INT64)

        def turn(i: Index) -> tir.PrimExpr:
            token, is_sine, f = i
            angle = (total - count + token).astype(FLOAT64) * frequencies(is_long, f)
            value = tir.Select(is_sine == 1, tir.math.sin(angle), tir.math.cos(angle))
            return (value * tir.const(rotary.gain, FLOAT64)).astype(FLOAT32)

        turns = tabulate([count, 2, depth], turn, "turns")
        return split_rotary(qkv, turns, partners, num_q_heads, qkv.dtype)

    frequencies = relax.const([rotary.frequencies, rotary.long_frequencies], FLOAT64)
    operands = qkv, tir.index(total_seq_len), frequencies, relax.const(rotary.partners, INT64)
    query, key, value = tensor_expr_op(rope, "llama_rope", operands)
    return query, key, value
