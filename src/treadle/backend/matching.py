"""Checks values against struct info: parameters, `match_cast`s and results.

Extents are always compared, and symbolic sizes bound, by a stretch. The machine checks only that a
value is of the kind, dtype and rank that lets a stretch take it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from treadle import tir
from treadle.backend.code import (
    Code,
    Computed,
    Held,
    Value,
    Weight,
    claims,
    declared_extents,
    form,
    is_native,
)
from treadle.backend.stretch import ShapeValue
from treadle.dtype import DataType
from treadle.relax import expr as rx
from treadle.relax.struct_info import (
    FuncStructInfo,
    ObjectStructInfo,
    PrimStructInfo,
    ShapeStructInfo,
    StructInfo,
    TensorStructInfo,
    TupleStructInfo,
)


class Matcher:
    """Takes matches, and then `settle`s them: a later one may define an earlier's size."""

    def __init__(self, code: Code, evaluate: Callable[[rx.Expr], Value]) -> None:
        self._code, self._evaluate = code, evaluate
        self._claims: list[tuple[str, tir.PrimExpr, tir.PrimExpr]] = []

    def settle(self) -> None:
        if self._claims:
            self._code.stretch.sizes.match(self._claims)
        self._claims = []

    def parameter(self, held: Held) -> Value:
        """As `match`. A stretch checks its own inputs, so a simple function is nothing else."""
        what, info = f"input {held.name!r}", held.info
        if isinstance(info, TupleStructInfo):
            return list(map(self.parameter, self._fields(held, info, what)))
        return self.match(self._code.taken(held) if is_native(info) else held, info, what)

    def match(self, value: Value, info: StructInfo, what: str) -> Value:
        """Claim that a value has this struct info, and give it the extents that are named there."""
        match value, info:
            case _, ObjectStructInfo():
                return value
            case list(), TupleStructInfo() if len(value) == len(info.fields):
                return [self.match(v, f, what) for v, f in zip(value, info.fields, strict=True)]
            case tir.PrimExpr(), PrimStructInfo() if value.dtype is info.dtype:
                if info.value is not None:
                    self._code.stretch.sizes.match([(what, info.value, value)], is_extent=False)
                return value if info.value is None else info.value
            case ShapeValue(extents), ShapeStructInfo() if info.ndim in (-1, len(extents)):
                return ShapeValue(self._claimed(extents, info, what))
            case Computed(tensor), _ if _fits(info, tensor.dtype, len(tensor.extents)):
                extents = self._claimed(tensor.extents, info, what)
                return replace(value, tensor=replace(tensor, extents=extents))
            case Weight(array), _ if _fits(info, DataType(array.dtype), array.ndim):
                self._claimed(list(map(tir.index, array.shape)), info, what)
                return value
        name = value.name if isinstance(value, Held) else what
        return self._checked(Held(self._code.register(value), info, name), what)

    def _claimed(
        self, actual: Sequence[tir.PrimExpr], info: StructInfo, what: str
    ) -> Sequence[tir.PrimExpr]:
        declared = declared_extents(info)
        if declared is None and isinstance(info, TensorStructInfo) and info.shape is not None:
            rank = ShapeStructInfo(ndim=len(actual))
            shape = self.match(self._evaluate(info.shape), rank, f"the shape given to {what}")
            assert isinstance(shape, ShapeValue)
            declared = shape.extents
        if declared is None:
            return actual
        self._claims += claims(what, declared, actual)
        return declared

    def _fields(self, held: Held, info: TupleStructInfo, what: str) -> list[Held]:
        self._code.emit_early("check_tuple", [held], what, len(info.fields))
        return [
            Held(self._code.emit_early("field", [held], i).register, part, f"{held.name}[{i}]")
            for i, part in enumerate(info.fields)
        ]

    def _checked(self, held: Held, what: str) -> Value:
        code, info = self._code, held.info
        if isinstance(info, TupleStructInfo):
            return [self._checked(part, what) for part in self._fields(held, info, what)]
        if isinstance(info, FuncStructInfo):
            code.emit_early("check_function", [held], what)
        kind, dtype, ndim = form(info)
        if kind == "object":
            return held
        code.emit_early("check", [held], what, kind, str(dtype), ndim)
        if is_native(info):
            return self.match(code.taken(held), info, what)
        if isinstance(info, TensorStructInfo) and info.shape is not None:
            shape = code.emit_early("relax.shape_of", [held])
            if info.extents is None:
                code.emit_early("check_shape", [self._evaluate(info.shape), shape], what)
            else:
                self.match(shape, ShapeStructInfo(info.extents), what)
        return held


def _fits(info: StructInfo, dtype: DataType, ndim: int) -> bool:
    return (
        isinstance(info, TensorStructInfo) and info.dtype in ("", dtype) and info.ndim in (-1, ndim)
    )
