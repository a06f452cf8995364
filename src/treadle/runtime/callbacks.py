"""How a kernel calls a registered Python function: `T.call_packed`.

The kernel passes a signature, which is JSON, and an array of 64-bit words. The first word takes the
result, and the rest are the arguments. A float travels as the bits of a double; a tensor as its
address, its extents, and its strides if it has any.
"""

from __future__ import annotations

import ctypes
import json
import math
import struct
from collections.abc import Iterator
from itertools import count, islice
from typing import Any

import numpy as np

from treadle.dtype import DataType
from treadle.errors import BadTypeError, UnsupportedError
from treadle.runtime.native import Fault
from treadle.runtime.registry import get_global_func
from treadle.runtime.tensor import Tensor

CALL_PYTHON = "treadle_call_python_v1"
_POINTERS = ctypes.POINTER(Fault), ctypes.c_char_p, ctypes.POINTER(ctypes.c_int64)


def _call(fault: Any, signature: bytes, words: Any) -> int:
    try:
        name, result, parameters = json.loads(signature)
        remaining = (words[position] for position in count(1))
        answer = get_global_func(name)(*(_argument(remaining, **spec) for spec in parameters))
        words[0] = _word(name, answer, DataType(result))
    except BaseException as error:  # it is raised again once the kernel has returned
        fault.contents.keep(error)
        return 1
    return 0


_entry = ctypes.CFUNCTYPE(ctypes.c_int32, *_POINTERS)(_call)
CALL_PYTHON_ADDRESS = ctypes.cast(_entry, ctypes.c_void_p).value or 0


def _argument(
    words: Iterator[int], dtype: str, rank: int | None = None, strided: bool = False
) -> Any:
    word = next(words)
    if dtype == "string":
        return ctypes.string_at(word).decode()
    kind = DataType(dtype)
    if rank is not None:
        shape = list(islice(words, rank))
        return _tensor(word, kind, shape, list(islice(words, rank if strided else 0)))
    if kind.is_handle:
        return ctypes.c_void_p(word)
    if kind.is_float:
        return struct.unpack("d", struct.pack("q", word))[0]
    return bool(word) if kind.is_bool else word if kind.is_signed else word % 2**64


def _tensor(address: int, dtype: DataType, shape: list[int], strides: list[int]) -> Tensor:
    """A view of the kernel's memory, which is valid only until the function returns."""
    for axis, stride in enumerate(strides):
        if shape[axis] > 1 and stride != math.prod(shape[axis + 1 :]):
            raise UnsupportedError(f"a tensor is contiguous, and this has the strides {strides}")
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
    lanes = [dtype.lanes] if dtype.lanes > 1 else []
    return Tensor(np.frombuffer(memoryview(memory), dtype.numpy).reshape([*shape, *lanes]))


def _word(name: str, answer: Any, dtype: DataType) -> int:
    if answer is None or dtype.is_void:
        return 0
    if isinstance(answer, ctypes.c_void_p):
        answer = answer.value or 0
    try:
        code = "d" if dtype.is_float else "q" if answer < 0 else "Q"
        return int(struct.unpack("q", struct.pack(code, answer))[0])
    except (struct.error, TypeError, ValueError):
        raise BadTypeError(f"{name} must return a {dtype}, but returned {answer!r}") from None
