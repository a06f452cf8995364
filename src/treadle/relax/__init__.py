"""Relax: the graph IR, its struct info, builder, analyses and operators."""

from treadle.relax import expr, op, struct_info

__all__ = ["expr", "op", "struct_info"]
