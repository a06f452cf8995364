"""Calls a stretch: checks the arguments, allocates the results, and makes one native call."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.dtype import DataType
from treadle.errors import BadTypeError, BadValueError, Error
from treadle.runtime.native import Fault, Library
from treadle.runtime.program import Stretch, ValueSpec
from treadle.runtime.registry import ShapeTuple
from treadle.runtime.tensor import ALIGNMENT, Tensor, aligned_empty, as_array

_REMEMBERED_PLANS = 256
_ALIGN_RESULTS_FROM = 1 << 14
"""The size in bytes from which aligning a result saves more time than it takes."""


@dataclass(frozen=True)
class _Plan:
    words: bytes
    arena_bytes: int
    outputs: list[tuple[int, ...]]


class NativeFunction:
    """Any number of threads may call this at once: each call has an arena to itself."""

    def __init__(
        self,
        stretch: Stretch,
        library: Library,
        constants: Sequence[NDArray[Any]],
        addresses: bytes,
    ) -> None:
        self.stretch = stretch
        pointer = ctypes.c_void_p
        self._run = library.function(stretch.run, ctypes.c_int32, *[pointer] * 5)
        self._plan = lru_cache(_REMEMBERED_PLANS)(
            _Planner(stretch, library.function(stretch.plan, ctypes.c_int32, *[pointer] * 3))
        )
        self._constants, self._constant_addresses = constants, addresses
        self._input_dtypes = [DataType(spec.dtype).numpy for spec in stretch.inputs]
        self._output_dtypes = [DataType(spec.dtype).numpy for spec in stretch.outputs]
        self._idle_arenas: list[tuple[NDArray[Any], int]] = []

    def __call__(self, values: Sequence[Any]) -> list[Any]:
        """From one value for each input to one for each output."""
        words: list[int] = []
        tensors = []
        for position, spec in enumerate(self.stretch.inputs):
            if spec.kind == "tensor":
                tensors.append(self._tensor(position, values[position]))
                words += tensors[-1].shape
            else:
                words += _words_of(spec, values[position])
        plan = self._plan(tuple(words))
        results: list[Any] = []
        try:
            for spec, dtype, shape in zip(
                self.stretch.outputs, self._output_dtypes, plan.outputs, strict=True
            ):
                if spec.kind == "tensor":
                    tensors.append(_result(shape, dtype))
                results.append(tensors[-1] if spec.kind == "tensor" else _value_of(spec, shape))
            arena = self._take_arena(plan.arena_bytes)
        except (MemoryError, ValueError):
            raise Error(
                "there is not enough memory to run the model on inputs of this size"
            ) from None
        fault = Fault()
        addresses = _packed([tensor.ctypes.data for tensor in tensors])
        status = self._run(
            ctypes.byref(fault), plan.words, addresses, self._constant_addresses, arena[1]
        )
        self._idle_arenas.append(arena)
        if status:
            raise fault.error()
        return results

    def values(self, values: Sequence[Any]) -> list[Any]:
        """As a call, but gives `Tensor`s for arrays."""
        if self.stretch.returns_number:
            return [self(values)[0].item()]
        return [Tensor(x) if type(x) is np.ndarray else x for x in self(values)]

    def _tensor(self, position: int, value: Any) -> NDArray[Any]:
        spec, dtype = self.stretch.inputs[position], self._input_dtypes[position]
        try:
            array = value if type(value) is np.ndarray else as_array(value)
        except Error as error:
            raise BadTypeError(f"input {spec.name!r}: {error}") from None
        if array.dtype != dtype and array.dtype.newbyteorder() != dtype:
            raise BadTypeError(f"input {spec.name!r} must be {spec.dtype}, but is {array.dtype}")
        if array.ndim != len(spec.shape):
            raise BadValueError(
                f"input {spec.name!r} must have rank {len(spec.shape)}, shape "
                f"({', '.join(map(str, spec.shape))}), but has rank {array.ndim}, "
                f"shape {array.shape}"
            )
        dense = np.asarray(array, dtype, order="C")
        if position in self.stretch.written and not (dense is array and array.flags.writeable):
            raise BadValueError(
                f"{spec.name!r} is written to, so it must be contiguous and writable"
            )
        return dense

    def _take_arena(self, size: int) -> tuple[NDArray[Any], int]:
        try:
            idle = self._idle_arenas.pop()
            if idle[0].size >= size:
                return idle
        except IndexError:
            pass
        memory = aligned_empty([max(size, ALIGNMENT)], np.dtype(np.uint8))
        return memory, memory.ctypes.data


@dataclass(frozen=True, eq=False)
class _Planner:
    stretch: Stretch
    native: Any

    def __call__(self, words: tuple[int, ...]) -> _Plan:
        counts = [1 if spec.kind == "scalar" else len(spec.shape) for spec in self.stretch.outputs]
        fault, planned, packed = Fault(), (ctypes.c_int64 * (1 + sum(counts)))(), _packed(words)
        if self.native(ctypes.byref(fault), packed, planned):
            raise fault.error()
        remaining = iter(planned[1:])
        return _Plan(packed, planned[0], [tuple(next(remaining) for _ in range(n)) for n in counts])


def constant_addresses(constants: Sequence[NDArray[Any]]) -> bytes:
    return _packed([constant.ctypes.data for constant in constants])


def _packed(words: Sequence[int]) -> bytes:
    return struct.pack(f"{len(words)}q", *words)


def _result(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    array = np.empty(shape, dtype)
    return array if array.nbytes < _ALIGN_RESULTS_FROM else aligned_empty(shape, dtype)


def _words_of(spec: ValueSpec, value: Any) -> list[int]:
    """A float travels as the bits of a double."""
    try:
        if spec.kind == "shape":
            extents = list(struct.unpack(f"{len(spec.shape)}q", _packed(value)))
            if min(extents, default=0) >= 0:
                return extents
        elif DataType(spec.dtype).is_float:
            return list(struct.unpack("q", struct.pack("d", value)))
        elif DataType(spec.dtype).limits[0] <= value <= DataType(spec.dtype).limits[1]:
            return list(struct.unpack("q", struct.pack("q" if value < 0 else "Q", value)))
    except (struct.error, TypeError, ValueError):
        pass
    expected = (
        f"a shape of {len(spec.shape)} extents" if spec.kind == "shape" else f"a {spec.dtype}"
    )
    is_kind = isinstance(value, tuple | list) if spec.kind == "shape" else type(value) is int
    error = BadValueError if is_kind else BadTypeError
    raise error(f"input {spec.name!r} must be {expected}, but is {value!r}")


def _value_of(spec: ValueSpec, words: tuple[int, ...]) -> Any:
    if spec.kind == "shape":
        return ShapeTuple(words)
    dtype = DataType(spec.dtype)
    [value] = struct.unpack(
        "d" if dtype.is_float else "q" if dtype.is_signed else "Q", _packed(words)
    )
    return bool(value) if dtype.is_bool else value
