"""How dtypes and constants are spelled in LLVM IR.

In registers a bool is `i1` and a 16-bit float is the `float` of the same value. In memory they are
`i8` and `i16`, and an integer of fewer than eight bits has a byte to itself, as in ml_dtypes.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable
from functools import cache

import numpy as np

from treadle.dtype import INT64, DataType
from treadle.errors import UnsupportedError

_FLOATS = {"float16": "float", "bfloat16": "float", "float32": "float", "float64": "double"}


def vector_of(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def is_narrow_float(dtype: DataType) -> bool:
    return dtype.is_float and dtype.bits == 16


@cache
def register_type(dtype: DataType) -> str:
    if dtype.is_handle:
        element = "ptr"
    elif dtype.is_bool:
        element = "i1"
    elif dtype.is_int and dtype.bits <= 64:
        element = f"i{dtype.bits}"
    else:
        element = _FLOATS.get(dtype.scalar, "")
    if not element or dtype.lanes < 1:
        raise UnsupportedError(f"Treadle cannot generate code for the type {dtype or 'void'}")
    return vector_of(element, dtype.lanes)


@cache
def memory_type(dtype: DataType) -> str:
    register, bits = register_type(dtype), max(dtype.bits, 8)
    if bits.bit_count() != 1:
        raise UnsupportedError(f"Treadle can compute with {dtype}, but cannot keep it in memory")
    is_integer = dtype.is_int or dtype.is_bool or is_narrow_float(dtype)
    return vector_of(f"i{bits}", dtype.lanes) if is_integer else register


def mangled(llvm_type: str) -> str:
    """A type as it appears in the name of an overloaded intrinsic: `<8 x float>` is `v8f32`."""
    lanes, _, element = llvm_type.strip("<>").rpartition(" x ")
    element = {"float": "f32", "double": "f64", "ptr": "p0"}.get(element, element)
    return f"v{lanes}{element}" if lanes else element


def constant(value: float, dtype: DataType) -> str | int:
    """A literal, in every lane. A scalar integer stays a number, so that it can be folded."""
    if dtype is INT64 and type(value) is int and value.bit_length() < 64:
        return value
    if dtype.lanes != 1:
        return f"splat ({register_type(dtype.scalar)} {constant(value, dtype.scalar)})"
    if dtype.is_float:
        with np.errstate(over="ignore"):
            exact = float(np.float64(value).astype(dtype.numpy))
        return f"0x{struct.pack('>d', exact).hex()}"
    if dtype.is_bool:
        return "true" if value else "false"
    half = 1 << dtype.bits - 1
    return (int(value) + half) % (2 * half) - half


def literal_vector(element: str, numbers: Iterable[int]) -> str:
    return f"<{', '.join(f'{element} {number}' for number in numbers)}>"


def quoted(text: str) -> str:
    """Any text as the inside of a quoted name: all but letters and digits are escaped."""
    raw = text.encode(errors="backslashreplace")
    return "".join(chr(b) if chr(b).isalnum() and b < 128 else f"\\{b:02X}" for b in raw)
