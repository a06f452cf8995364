"""The paged key-value cache, as a module's methods see it. `runtime/kv_state.py` is the rest.

A method gets the cache as an opaque argument, so it cannot know how that was made. The cache's
rotary embedding and its windows therefore come as data, with the tables of the step.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NoReturn

from treadle import relax, te, tir
from treadle.algorithms.paged_attention import PagedAttention, paged_attention
from treadle.dtype import BOOL, FLOAT32, INT32, INT64, DataType
from treadle.errors import BadTypeError, BadValueError, UnsupportedError
from treadle.frontend.nn.llm.position_embedding import fused_heads, split_rotary
from treadle.frontend.nn.tensor import Object, Tensor, current_builder, emit, unwrap
from treadle.ir.structural import StructuralKey
from treadle.kernels.paged_attention import Layout
from treadle.relax import TensorStructInfo, op
from treadle.relax.dead_bindings import remove_all_unused
from treadle.relax.op.definition import operator_of
from treadle.relax.usage import bindings
from treadle.runtime.kv_state import CREATE, NO_WINDOW, POSITIONS, TABLES, Heads, Tables
from treadle.runtime.paging import Tile
from treadle.runtime.rotary import Rotary
from treadle.target import Target
from treadle.te.topi.shapes import Index

_DTYPES = "float32", "float16", "bfloat16"


class AttnKind(IntEnum):
    """`MHA` includes grouped heads. `MLA` is not served."""

    MHA = 0
    MLA = 1
    MHA_SLIDING = 3


class RopeMode(IntEnum):
    """Whether the cache rotates queries and keys. `INLINE` does as `NORMAL`, to the same result."""

    NONE = 0
    NORMAL = 1
    INLINE = 2


@dataclass
class _Request:
    """A function's call for the tables of the step, which names every layer that uses them."""

    var: relax.Var
    layers: list[tir.PrimExpr]
    tables: Sequence[relax.Var]


class PagedKVCache(Object):
    """A method takes one as `spec.Object(PagedKVCache)`."""

    def __init__(self, *, _expr: relax.Expr, _name: str) -> None:
        super().__init__(_expr=_expr, _name=_name)
        self._requests: dict[StructuralKey, _Request] = {}
        self.extern_mods: list[object] = []
        """The libraries that it needs linked, which are none."""

    def attention_with_fused_qkv(
        self, layer_id: int | tir.PrimExpr, qkv: Tensor, num_qo_heads: int, sm_scale: float
    ) -> Tensor:
        """Append the step's keys and values to a layer, and attend causally to all that it has.

        `qkv` is (batch, token, head, feature), with the heads of queries, keys and values in a row.
        Its first two axes together are the step's tokens. The result has the heads of queries.
        """
        builder, layer = current_builder(), tir.index(layer_id).astype(INT64)
        if isinstance(layer, tir.IntImm) and layer.value < 0:
            raise BadValueError(f"the layers are numbered from zero, so there is no {layer.value}")
        heads = _heads(num_qo_heads, *fused_heads(qkv, num_qo_heads), qkv.dtype)
        batch, length, *rest = qkv.shape
        tokens = tir.index(batch * length)
        tiles, pages, *tables = self._tables(tokens, layer, heads)
        fused = unwrap(qkv.reshape(tokens, *rest))
        number = (
            relax.const([layer.value], INT64)
            if isinstance(layer, tir.IntImm)
            else op.arange(layer, layer + 1, dtype=INT64)
        )
        parts = builder.emit_te(split_heads, fused, number, *tables, num_qo_heads)
        operands = parts[0], parts[1], parts[2], number, tiles, pages, parts[3]
        result = paged_attention(*operands, float(sm_scale), cache_dtype=qkv.dtype)
        shape = batch, length, num_qo_heads, heads.depth
        return emit(op.reshape(op.astype(result, qkv.dtype), shape), "attention")

    def _tables(
        self, tokens: tir.PrimExpr, layer: tir.PrimExpr, heads: Heads
    ) -> Sequence[relax.Var]:
        """Layers share one request, so that no call of Python comes between them."""
        builder, key = current_builder(), StructuralKey([tokens, *heads])
        tiles, pages, layers = (tir.SizeVar(name, INT64) for name in ("tiles", "pages", "layers"))
        turns = TensorStructInfo([tokens, 2, heads.depth], FLOAT32)
        infos = Tables(
            tiles=TensorStructInfo([tiles, len(Tile._fields)], INT64),
            pages=TensorStructInfo([pages], INT64),
            turns=turns,
            partners=TensorStructInfo([heads.depth], INT64),
            slides=TensorStructInfo([layers], BOOL),
            sliding_turns=turns,
            windows=TensorStructInfo([tiles], INT64),
        )

        def call(layers: Sequence[tir.PrimExpr]) -> relax.Call:
            ranks = [TensorStructInfo(dtype=info.dtype, ndim=info.ndim) for info in infos]
            arguments = self._expr, relax.ShapeExpr([tokens, *layers]), *heads
            return op.call_pure_packed(TABLES, *arguments, sinfo_args=relax.TupleStructInfo(ranks))

        # A symbolic layer may be defined only after the earlier request.
        request = self._requests.get(key) if isinstance(layer, tir.IntImm) else None
        if request and builder.amend(request.var, call([*request.layers, layer])):
            request.layers.append(layer)
            return request.tables
        var = builder.emit(call([layer]), "step")
        tables = [
            builder.match_cast(builder.emit(var[n]), infos[n], name)
            for n, name in enumerate(Tables._fields)
        ]
        self._requests[key] = _Request(var, [layer], tables)
        return tables

    def get_query_positions(self, total_length: int | tir.PrimExpr) -> Tensor:
        """The int32 position of each of the step's tokens in its sequence."""
        builder, vector = current_builder(), TensorStructInfo(dtype=INT32, ndim=1)
        given = builder.emit(op.call_pure_packed(POSITIONS, self._expr, sinfo_args=vector))
        info = TensorStructInfo([tir.index(total_length)], INT32)
        return Tensor(_expr=builder.match_cast(given, info, "query_positions"))

    def _latent_attention(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(
            "the paged cache has no multi-head latent attention (MLA), so no self_attention, "
            "cross_attention, append_mla_kv or merge_attn_output_inplace: use "
            "attention_with_fused_qkv"
        )

    self_attention = cross_attention = append_mla_kv = merge_attn_output_inplace = _latent_attention


class TIRPagedKVCache(PagedKVCache):
    """Makes an empty cache when the function runs. Its limits may be symbolic."""

    def __init__(
        self,
        attn_kind: str | Sequence[str],
        max_batch_size: tir.PrimExpr | int,
        max_total_seq_len: tir.PrimExpr | int,
        prefill_chunk_size: tir.PrimExpr | int,
        page_size: tir.PrimExpr | int,
        support_sliding_window: tir.PrimExpr | int,
        layer_partition: relax.ShapeExpr,
        num_hidden_layers: int,
        num_attention_heads: int,
        num_key_value_heads: int,
        qk_head_dim: int,
        v_head_dim: int,
        mla_original_qk_head_dim: int,
        mla_original_v_head_dim: int,
        rope_mode: RopeMode,
        rope_scale: float,
        rope_theta: float,
        rope_scaling: Mapping[str, Any] | None,
        rope_ext_factors: relax.Expr | None,
        rotary_dim: int | None,
        enable_disaggregation: bool,
        dtype: str,
        target: Any,
        name: str = "paged_kv_cache",
    ) -> None:
        layers = int(num_hidden_layers)
        kinds = [attn_kind] * layers if isinstance(attn_kind, str) else list(attn_kind)
        if len(kinds) != layers:
            raise BadValueError(f"attn_kind names {len(kinds)} kinds for {layers} layers")
        unknown = sorted({*kinds} - {"mha", "mha_sliding"})
        stages = [
            getattr(x, "value", x) for x in getattr(layer_partition, "values", layer_partition)
        ]
        for is_asked, what in [
            (unknown, f"the attn_kind {unknown}: it has only 'mha' and 'mha_sliding'"),
            (stages != [0, num_hidden_layers], f"a layer_partition but [0, {num_hidden_layers}]"),
            (v_head_dim != qk_head_dim, "a v_head_dim that differs from qk_head_dim"),
            (enable_disaggregation, "disaggregation"),
            (target is not None and "gpu" in Target(target).keys, "a GPU: it is on the CPU"),
        ]:
            if is_asked:
                raise UnsupportedError(f"the paged cache does not support {what}")
        heads = _heads(num_attention_heads, num_key_value_heads, qk_head_dim, DataType(dtype))
        if rope_mode not in list(RopeMode):
            raise BadValueError(f"rope_mode is a RopeMode, not {rope_mode!r}")
        rope: dict[str, Any] = {"depth": heads.depth, "width": 0, "scaling": {}}
        rope |= {"theta": float(rope_theta), "scale": float(rope_scale)}
        factors = []
        if rope_mode != RopeMode.NONE:
            width = heads.depth if rotary_dim is None else int(rotary_dim)
            rope |= {"width": width, "scaling": dict(rope_scaling or {})}
            if isinstance(getattr(rope_ext_factors, "struct_info_", None), TensorStructInfo):
                factors = [rope_ext_factors]
            else:
                Rotary(**rope)  # which checks it now, and not when the cache is made
        limits = relax.ShapeExpr([max_batch_size, max_total_seq_len, prefill_chunk_size, page_size])
        sliding = [layer for layer, kind in enumerate(kinds) if kind == "mha_sliding"]
        description = json.dumps([layers, heads, rope, *sliding])
        call = op.call_pure_packed(
            CREATE, limits, description, *factors, sinfo_args=relax.ObjectStructInfo()
        )
        super().__init__(_expr=call, _name=name)


def split_heads(
    qkv: te.Tensor,
    layer: te.Tensor,
    turns: te.Tensor,
    partners: te.Tensor,
    slides: te.Tensor,
    sliding_turns: te.Tensor,
    windows: te.Tensor,
    query_heads: int,
) -> list[te.Tensor]:
    """A layer's queries, keys and values, and then its windows."""

    def turn(*i: tir.ExprLike) -> tir.PrimExpr:
        return tir.Select(slides(layer(0)), sliding_turns(*i), turns(*i))

    def window(i: Index) -> tir.PrimExpr:
        return tir.Select(slides(layer(0)), windows(*i), tir.index(NO_WINDOW))

    parts = split_rotary(qkv, turn, partners, query_heads, FLOAT32)
    return [*parts, te.tabulate(windows.shape, window, "windows")]


def require_attention_used(func: relax.Function, name: str) -> None:
    """Attention counts as pure, so passes remove an unused one, and with it the append."""

    def count(func: relax.Function) -> int:
        return sum(isinstance(operator_of(x.value), PagedAttention) for x in bindings(func))

    if (written := count(func)) and count(remove_all_unused(func)) < written:
        raise BadValueError(
            f"{name} does not use the result of an attention_with_fused_qkv, so the keys would "
            f"never reach the cache: return something that depends on it"
        )


def _heads(queries: int, keys: int, depth: int, dtype: DataType) -> Heads:
    if dtype not in _DTYPES:
        raise BadTypeError(f"a paged cache holds one of {', '.join(_DTYPES)}, not {dtype}")
    queries, keys, depth = int(queries), int(keys), int(depth)
    if min(queries, keys, depth) < 1 or queries % keys:
        raise BadValueError(
            f"{queries} heads of queries cannot share {keys} heads of keys with {depth} features"
        )
    layer_bytes = keys * Layout(keys, depth, depth, dtype).head_bytes
    return Heads(queries, keys, depth, str(dtype), layer_bytes)
