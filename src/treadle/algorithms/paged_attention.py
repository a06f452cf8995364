"""Causal attention of a step's tokens, which appends their keys and values to a paged cache."""

from __future__ import annotations

from collections.abc import Sequence

from treadle import te
from treadle.dtype import FLOAT32, DataType
from treadle.errors import BadTypeError, BadValueError, UnsupportedError
from treadle.ir.node import node
from treadle.kernels import paged_attention as kernel
from treadle.relax.op.definition import Operator, define
from treadle.relax.op.factors import Labels, Leading
from treadle.relax.op.inference import tensor
from treadle.relax.struct_info import StructInfo, TensorStructInfo
from treadle.target import Cpu, Target
from treadle.te.topi.shapes import Shape, constants, shown


@node("relax.treadle.paged_attention")
class PagedAttention(Operator):
    """`query`, `key` and `value` are (token, head, feature). `layer` holds one int64.

    `tiles` and `pages` are the tables of `runtime/paging.py`. The kernel trusts their addresses, so
    only Treadle's own code may make them. A call writes only its own layer of its own tokens, and
    the same each time, so it counts as pure. A `window` or a `cap` of zero is none. `windows` holds
    a positive int64 for each tile, which takes the place of `window`.
    """

    scale: float = 1.0
    window: int = 0
    cap: float = 0.0
    cache_dtype: DataType = FLOAT32

    def layout(self, key: Shape, value: Shape) -> kernel.Layout:
        if (sizes := constants([*key[1:], *value[2:]])) is None or len(sizes) != 3:
            raise BadValueError(f"the heads must have fixed sizes, not {shown(key[1:])}")
        heads, depth, features = sizes
        return kernel.Layout(heads, depth, features, self.cache_dtype)

    def infer(
        self,
        query: TensorStructInfo,
        key: TensorStructInfo,
        value: TensorStructInfo,
        layer: TensorStructInfo,
        tiles: TensorStructInfo,
        pages: TensorStructInfo,
        windows: TensorStructInfo | None = None,
    ) -> StructInfo:
        if {x.dtype for x in (query, key, value)} != {FLOAT32}:
            raise BadTypeError("the queries, keys and values must be float32")
        layout = self.layout(key.extents or (), value.extents or ())
        tokens, heads, depth = query.extents or ()
        if heads % layout.heads != 0 or depth != layout.depth:
            raise BadValueError("the queries must come in a group for each head of keys")
        return tensor([tokens, heads, *(value.extents or ())[2:]], FLOAT32, query)

    def lower(
        self, query: te.Tensor, key: te.Tensor, value: te.Tensor, *tables: te.Tensor
    ) -> te.Tensor:
        layer, tiles, pages, *windows = tables
        if "gpu" in (target := Target.current() or Target("cpu")).keys:
            raise UnsupportedError(f"the paged cache is on the CPU, and not on {target.kind.name}")
        cpu = Cpu.of(target)
        options = self.scale, self.window, self.cap, cpu.lanes(FLOAT32), cpu.vector_registers
        layout = self.layout(key.shape, value.shape)
        return kernel.PagedAttention(
            query, key, value, layer, tiles, pages, layout, *options, *windows
        ).result()

    def factors(self, result: Shape, *operands: Sequence[Shape]) -> Labels:
        """The heads of keys. Each rank keeps its own in its pages."""
        return [*[[None, Leading(1), None]] * 3, *([None] * len(x) for x in operands[3:])]


paged_attention = define(PagedAttention)
