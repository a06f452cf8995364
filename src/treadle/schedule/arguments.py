"""Checks of a primitive's arguments against the annotations of its method."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Sequence
from numbers import Integral, Real

from treadle import tir
from treadle.schedule.handles import BlockRV, LoopRV

_TYPES: dict[str, tuple[type, ...]] = {
    "None": (type(None),),
    "int": (int, Integral, tir.IntImm),
    "float": (float, Real, tir.IntImm, tir.FloatImm),
    "str": (str,),
    "Buffer": (tir.Buffer,),
    "BlockRV": (BlockRV,),
    "LoopRV": (LoopRV,),
    "ExprRV": (tir.PrimExpr,),
    "MapLike": (tir.IndexMap, Callable),  # type: ignore[dict-item]
}
"""Any other name admits any value, which the primitive then has to judge."""


@functools.cache
def checker(annotation: str) -> Callable[[object], bool]:
    """What tells whether a value fits a union of some names and of sequences of such."""
    match ast.parse(annotation, mode="eval").body:
        case ast.BinOp(left=left, right=right):
            first, second = checker(ast.unparse(left)), checker(ast.unparse(right))
            return lambda value: first(value) or second(value)
        case ast.Subscript(value=ast.Name(id="Sequence"), slice=item):
            fits = checker(ast.unparse(item))
            return lambda v: (
                isinstance(v, Sequence) and not isinstance(v, str) and all(map(fits, v))
            )
    types = _TYPES.get(annotation, (object,))
    return lambda value: isinstance(value, types)
