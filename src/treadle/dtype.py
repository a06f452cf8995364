"""Data types: strings such as "float32" or "int8x4" that know their kind, width and lanes."""

from __future__ import annotations

import re
from enum import IntEnum
from importlib import import_module
from typing import Any, ClassVar

import numpy as np

from treadle.errors import BadValueError


class TypeCode(IntEnum):
    """A kind of number, with DLPack's code for it."""

    INT = 0
    UINT = 1
    FLOAT = 2
    HANDLE = 3
    BFLOAT = 4
    BOOL = 6
    Float8E3M4 = 7
    Float8E4M3 = 8
    Float8E4M3B11FNUZ = 9
    Float8E4M3FN = 10
    Float8E4M3FNUZ = 11
    Float8E5M2 = 12
    Float8E5M2FNUZ = 13
    Float8E8M0FNU = 14
    Float6E2M3FN = 15
    Float6E3M2FN = 16
    Float4E2M1FN = 17


_SPELLING = re.compile(
    r"(?P<kind>u?int|b?float|handle|bool)(?P<bits>[0-9]{1,3})?(?P<format>_e[0-9]m[0-9][a-w0-9z]*)?"
    r"(?:x(?P<scalable>vscalex)?(?P<lanes>[1-9][0-9]{0,4}))?"
)
_FIXED_BITS = {"handle": 64, "bool": 8}


class DataType(str):
    """An interned dtype name. The empty name, or "void", stands for an unknown dtype.

    A scalable vector has negative `lanes`: minus the factor of `vscale`.
    """

    type_code: TypeCode
    bits: int
    lanes: int
    is_int: bool
    """Whether this is a signed or an unsigned integer; bool is neither."""
    is_float: bool
    is_bool: bool
    limits: tuple[int, int]
    """The least and the greatest value of an integer type or of bool."""

    _interned: ClassVar[dict[str, DataType]] = {}

    def __new__(cls, name: Any) -> DataType:
        if not isinstance(name, str):
            try:
                name = "" if name is None else np.dtype(name).name
            except TypeError:
                raise BadValueError(f"{name!r} is not a data type") from None
        known = cls._interned.get(name)
        if known is None:
            spelling, code, bits, lanes = _parse(name)
            fresh = super().__new__(cls, spelling)
            fresh.type_code, fresh.bits, fresh.lanes = code, bits, lanes
            fresh.is_int = code in (TypeCode.INT, TypeCode.UINT)
            fresh.is_bool = code == TypeCode.BOOL
            fresh.is_float = not (fresh.is_int or fresh.is_bool or code == TypeCode.HANDLE)
            least = -(1 << bits - 1) if code == TypeCode.INT else 0
            fresh.limits = least, 1 if fresh.is_bool else least + (1 << bits) - 1
            known = cls._interned[name] = cls._interned.setdefault(spelling, fresh)
        return known

    @property
    def is_signed(self) -> bool:
        return self.type_code == TypeCode.INT

    @property
    def is_handle(self) -> bool:
        return self.type_code == TypeCode.HANDLE and self.bits != 0

    @property
    def is_void(self) -> bool:
        return self.bits == 0

    @property
    def itemsize(self) -> int:
        """The size in bytes of one value, all lanes together."""
        if self.lanes < 0:
            raise BadValueError(f"the size of the scalable vector {self} is not known")
        return (self.bits * self.lanes + 7) // 8

    @property
    def scalar(self) -> DataType:
        """The type of one lane."""
        return self if self.lanes in (0, 1) else DataType(self.partition("x")[0])

    def with_lanes(self, lanes: int) -> DataType:
        return self if lanes == self.lanes else DataType(self.scalar + _lanes_suffix(lanes))

    @property
    def _library(self) -> Any:
        """ml_dtypes takes longer to import than all of Treadle, so only its own types load it."""
        return np if hasattr(np, self.scalar) else import_module("ml_dtypes")

    def introduce(self) -> None:
        """Let a program that uses this type name it to NumPy, as in `x.astype("bfloat16")`."""
        if self.is_float:
            _ = self._library

    @property
    def numpy(self) -> np.dtype[Any]:
        """NumPy's type for one lane."""
        try:
            return np.dtype(getattr(self._library, self.scalar, self.scalar))
        except TypeError:
            raise BadValueError(f"an array cannot hold values of type {self!r}") from None

    @property
    def finfo(self) -> Any:
        """The range and precision of a float type, as `numpy.finfo` gives them."""
        return self._library.finfo(self.numpy)

    def __reduce__(self) -> tuple[type[DataType], tuple[str]]:
        return DataType, (str(self),)


def _lanes_suffix(lanes: int) -> str:
    return "" if lanes == 1 else f"x{lanes}" if lanes > 0 else f"xvscalex{-lanes}"


def _parse(name: str) -> tuple[str, TypeCode, int, int]:
    """Return the usual spelling of a dtype, and its code, bits and lanes."""
    if name in ("", "void"):
        return "", TypeCode.HANDLE, 0, 0
    match = _SPELLING.fullmatch(name)
    if match is None:
        raise BadValueError(f"{name!r} is not a data type")
    kind, layout = match["kind"], match["format"] or ""
    bits = _FIXED_BITS.get(kind) or int(match["bits"] or (16 if kind == "bfloat" else 32))
    lanes = int(match["lanes"] or 1) * (-1 if match["scalable"] else 1)
    code = f"{kind.title()}{bits}{layout[1:].upper()}" if layout else kind.upper()
    if code not in TypeCode.__members__ or bits == 0:
        raise BadValueError(f"{name!r} is not a data type")
    scalar = kind if kind in _FIXED_BITS else f"{kind}{bits}{layout}"
    return scalar + _lanes_suffix(lanes), TypeCode[code], bits, lanes


VOID = DataType("void")
HANDLE = DataType("handle")
BOOL = DataType("bool")
INT32 = DataType("int32")
INT64 = DataType("int64")
FLOAT32 = DataType("float32")
FLOAT64 = DataType("float64")
