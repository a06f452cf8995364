"""How types, constants and values are spelled in a kernel.

In a register, a 16-bit float is the `float` of the same value, and an index that is known to be
small is an `i32` whatever its dtype: a GPU takes several instructions for each on 64 bits.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from treadle.dtype import INT32, DataType
from treadle.errors import UnsupportedError

_FLOATS = {"float16": "float", "bfloat16": "float", "float32": "float", "float64": "double"}


class Value(NamedTuple):
    """A C expression with no effects, which can be an operand as it is."""

    text: str
    kind: str
    """Its type in C."""
    low: float = -math.inf
    high: float = math.inf
    is_index: bool = False
    """Whether it comes from variables and constants alone, and so is taken not to overflow."""

    def __str__(self) -> str:
        return self.text

    def to(self, kind: str) -> Value:
        if kind == self.kind:
            return self
        is_literal = kind == "u32" and self.text.isdecimal()
        return self._replace(text=f"{self}U" if is_literal else f"(({kind}){self})", kind=kind)


class Pointer(NamedTuple):
    text: str
    space: str
    element: str
    """The type that it is declared to point to."""
    is_aligned: bool = True


def register_type(dtype: DataType) -> str:
    """Of one lane."""
    if dtype.is_bool or dtype.scalar == "uint1":
        return "bool"
    if dtype.is_int and dtype.bits in (8, 16, 32, 64):
        return f"{'i' if dtype.is_signed else 'u'}{dtype.bits}"
    if dtype.scalar not in _FLOATS:
        raise UnsupportedError(f"Treadle has no GPU code for the type {dtype or 'void'}")
    return _FLOATS[dtype.scalar]


def memory_type(dtype: DataType) -> str:
    return "u16" if is_narrow_float(dtype) else register_type(dtype).replace("bool", "i8")


def is_narrow_float(dtype: DataType) -> bool:
    return dtype.is_float and dtype.bits == 16


def is_packed(run: DataType) -> bool:
    """Whether a vector moves with two elements in each word. Apart, each would take a register."""
    return run.bits == 16


def anything(text: str, dtype: DataType) -> Value:
    """A value of which only the type is known."""
    low, high = dtype.limits if dtype.is_int or dtype.is_bool else (-math.inf, math.inf)
    return Value(text, register_type(dtype), low, high)


def fitting_type(dtype: DataType, *values: float) -> str:
    """The type in which integers of a dtype are held, if they are known to lie among these."""
    is_small = INT32.limits[0] < min(values) and max(values) <= INT32.limits[1]
    return "i32" if dtype.scalar == "int64" and is_small else register_type(dtype)


def bare(value: Value | str) -> str:
    """An expression without the parentheses that are around the whole of it."""
    text, depth = str(value), 0
    for position, letter in enumerate(text):
        depth += (letter == "(") - (letter == ")")
        if depth == 0:
            return text[1:-1] if 0 < position == len(text) - 1 else text
    return text
