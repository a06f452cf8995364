"""The symbolic sizes in struct info: finding them, replacing them and forgetting them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from treadle import tir
from treadle.arith import Facts
from treadle.ir.structural import StructuralKey
from treadle.relax.distributed import DTensorStructInfo
from treadle.relax.expr import Expr, ShapeExpr, Var
from treadle.relax.struct_info import (
    FuncStructInfo,
    PrimStructInfo,
    ShapeStructInfo,
    StructInfo,
    TensorStructInfo,
    TupleStructInfo,
)
from treadle.tir.substitution import substitute, variables


def leaves(*infos: StructInfo) -> Iterator[StructInfo]:
    """The tensors, shapes, primitive values and objects inside, in order."""
    for info in infos:
        if isinstance(info, TupleStructInfo):
            yield from leaves(*info.fields)
        elif isinstance(info, FuncStructInfo):
            yield from leaves(*(info.params or ()), info.ret)
        else:
            yield info.tensor_sinfo if isinstance(info, DTensorStructInfo) else info


def _values(leaf: StructInfo) -> Sequence[tir.PrimExpr]:
    if isinstance(leaf, TensorStructInfo):
        return leaf.extents or ()
    if isinstance(leaf, ShapeStructInfo):
        return leaf.values or ()
    return [leaf.value] if isinstance(leaf, PrimStructInfo) and leaf.value is not None else ()


def used_sizes(*infos: StructInfo) -> list[tir.Var]:
    """Each symbolic size that occurs, in order."""
    values = (value for leaf in leaves(*infos) for value in _values(leaf))
    symbolic = [value for value in values if not isinstance(value, tir.IntImm)]
    return variables(*symbolic) if symbolic else []


def definable_sizes(*infos: StructInfo) -> list[tir.Var]:
    """The sizes that stand alone somewhere, so that a value of this struct info tells them."""
    values = (value for leaf in leaves(*infos) for value in _values(leaf))
    return list(dict.fromkeys(value for value in values if isinstance(value, tir.Var)))


def needed_sizes(info: StructInfo) -> list[tir.Var]:
    """The sizes that must be defined where `info` stands: a signature defines its own."""
    if isinstance(info, TupleStructInfo):
        return [size for field in info.fields for size in needed_sizes(field)]
    if isinstance(info, FuncStructInfo):
        own = set(definable_sizes(*(info.params or ())))
        inside = (size for part in (*(info.params or ()), info.ret) for size in needed_sizes(part))
        return [size for size in inside if size not in own]
    return used_sizes(info)


def shape_variables(info: StructInfo) -> list[Var]:
    """The Relax variables that hold the shapes of tensors."""
    shapes = (leaf.shape for leaf in leaves(info) if isinstance(leaf, TensorStructInfo))
    return [shape for shape in shapes if isinstance(shape, Var)]


def non_negative_expressions(info: StructInfo) -> list[tir.PrimExpr]:
    """The distinct symbolic extents. A value of this struct info proves that none is negative."""
    extents = (
        StructuralKey(value)
        for leaf in leaves(info)
        for value in _values(leaf)
        if not isinstance(leaf, PrimStructInfo) and not isinstance(value, tir.IntImm)
    )
    return [key.value for key in dict.fromkeys(extents)]


@dataclass(frozen=True)
class StructInfoMap:
    """Rebuilds struct info. Where either function gives None, that knowledge is dropped.

    `value` maps an extent or a primitive value, and `shape` a variable that holds a shape.
    """

    value: Callable[[tir.PrimExpr], tir.PrimExpr | None]
    shape: Callable[[Var], Expr | None]
    enters_functions: bool = True

    def __call__(self, info: StructInfo) -> StructInfo:
        if isinstance(info, TensorStructInfo):
            return self._tensor(info)
        if isinstance(info, ShapeStructInfo) and info.values is not None:
            return info.replace(values=self._extents(info.values))
        if isinstance(info, PrimStructInfo) and info.value is not None:
            return info.replace(value=self.value(info.value))
        if isinstance(info, TupleStructInfo):
            return info.map_children(self)
        if isinstance(info, FuncStructInfo) and self.enters_functions:
            return info.map_children(self)
        if isinstance(info, DTensorStructInfo):
            return info.replace(tensor_sinfo=self._tensor(info.tensor_sinfo))
        return info

    def _tensor(self, info: TensorStructInfo) -> TensorStructInfo:
        shape = info.shape
        if isinstance(shape, ShapeExpr):
            extents = self._extents(shape.values)
            shape = None if extents is None else shape.replace(values=extents)
        elif isinstance(shape, Var):
            shape = self.shape(shape)
        if shape is None or shape is info.shape:
            return info.replace(shape=shape)
        return TensorStructInfo(shape, info.dtype, info.vdevice, span=info.span)

    def _extents(self, old: Sequence[tir.PrimExpr]) -> Sequence[tir.PrimExpr] | None:
        new = [known for extent in old if (known := self.value(extent)) is not None]
        if len(new) < len(old):
            return None
        return old if all(a is b for a, b in zip(old, new, strict=True)) else new


def substituted(value: tir.PrimExpr, sizes: Mapping[tir.Var, tir.PrimExpr]) -> tir.PrimExpr:
    """`value` with sizes replaced, and simplified if that changed it."""
    if isinstance(value, tir.Var):
        return sizes.get(value, value)
    if isinstance(value, tir.IntImm) or (changed := substitute(value, sizes)) is value:
        return value
    simplified: tir.PrimExpr = Facts().simplify(changed)
    return simplified


def erase_to_well_defined(
    sinfo: StructInfo,
    shape_var_map: Mapping[tir.Var, tir.ExprLike] | None = None,
    var_map: Mapping[Var, Expr] | None = None,
) -> StructInfo:
    """Apply the two maps, and forget whatever depends on a variable that is in neither."""
    sizes = {size: tir.index(value, size.dtype) for size, value in (shape_var_map or {}).items()}

    def known(value: tir.PrimExpr) -> tir.PrimExpr | None:
        defined = isinstance(value, tir.IntImm) or all(v in sizes for v in variables(value))
        return substituted(value, sizes) if defined else None

    # A function's struct info binds its own sizes, so it is well defined anywhere.
    return StructInfoMap(known, (var_map or {}).get, enters_functions=False)(sinfo)
