"""Calls a stretch: checks the arguments, allocates the results, and makes one native call."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.dtype import DataType
from treadle.errors import BadDtypeError, BadTypeError, BadValueError, Error
from treadle.runtime.native import Fault, Library
from treadle.runtime.program import Stretch, ValueSpec
from treadle.runtime.registry import ShapeTuple
from treadle.runtime.tensor import Tensor, address, aligned_empty, as_array, handle_of

_REMEMBERED_PLANS = 256
_ALIGN_RESULTS_FROM = 1 << 14
"""The size in bytes from which aligning a result saves more time than it takes."""


@dataclass(frozen=True)
class _Plan:
    words: bytes
    arena_bytes: int
    outputs: list[Any]
    """The extents of each tensor, as a plain tuple, and the value of each shape and scalar."""


class Memory:
    """The weights of an executable, and the arenas that its stretches take turns to use."""

    def __init__(self, constants: Sequence[NDArray[Any]]) -> None:
        self._constants = constants
        self.constant_addresses = _packed(list(map(address, constants)))
        self.idle_arenas: list[NDArray[Any]] = []

    def take_arena(self, size: int) -> NDArray[Any]:
        try:
            if (idle := self.idle_arenas.pop()).size >= size:
                return idle
            del idle  # before its successor is allocated
        except IndexError:
            pass
        return aligned_empty([size], np.dtype(np.uint8))


class NativeFunction:
    """Any number of threads may call this at once: each call has an arena to itself."""

    def __init__(self, stretch: Stretch, library: Library, memory: Memory) -> None:
        self.stretch, self._memory = stretch, memory
        pointer = ctypes.c_void_p
        self._run = stretch.run and library.function(stretch.run, ctypes.c_int32, *[pointer] * 5)
        self._plan = lru_cache(_REMEMBERED_PLANS)(
            _Planner(stretch, library.function(stretch.plan, ctypes.c_int32, *[pointer] * 3))
        )
        self._input_dtypes = [DataType(spec.dtype).numpy for spec in stretch.inputs]
        self._output_dtypes = [DataType(spec.dtype).numpy for spec in stretch.outputs]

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
        plan, memory = self._plan(tuple(words)), self._memory
        results: list[Any] = []
        try:
            for dtype, planned in zip(self._output_dtypes, plan.outputs, strict=True):
                if type(planned) is tuple:
                    tensors.append(planned := _result(planned, dtype))
                results.append(planned)
            if not self._run:
                return results
            arena = memory.take_arena(plan.arena_bytes)
        except (MemoryError, ValueError):
            raise Error(
                "there is not enough memory to run the model on inputs of this size"
            ) from None
        fault, addresses = Fault(), _packed(list(map(address, tensors)))
        status = self._run(
            ctypes.byref(fault), plan.words, addresses, memory.constant_addresses, address(arena)
        )
        memory.idle_arenas.append(arena)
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
            array = value.array if type(value) is Tensor else value
            array = array if type(array) is np.ndarray else as_array(array)
        except Error as error:
            raise BadTypeError(f"{spec.name}: {error}") from None
        if array.dtype != dtype and array.dtype.newbyteorder() != dtype:
            raise BadDtypeError(f"{spec.name} must be {spec.dtype}, but is {array.dtype}")
        if array.ndim != len(spec.shape):
            raise BadValueError(
                f"{spec.name} must have rank {len(spec.shape)}, shape "
                f"({', '.join(map(str, spec.shape))}), but has rank {array.ndim}, "
                f"shape {array.shape}"
            )
        try:
            dense = np.asarray(array, dtype, order="C")
        except MemoryError:
            raise Error(f"there is not enough memory for a dense copy of {spec.name}") from None
        if position in self.stretch.written and not (dense is array and array.flags.writeable):
            raise BadValueError(f"{spec.name} is written to, so it must be contiguous and writable")
        return dense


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
        outputs = [
            _planned(spec, tuple(islice(remaining, count)))
            for spec, count in zip(self.stretch.outputs, counts, strict=True)
        ]
        return _Plan(packed, planned[0], outputs)


def _packed(words: Sequence[int]) -> bytes:
    return struct.pack(f"{len(words)}q", *words)


def _result(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    array = np.empty(shape, dtype)
    return array if array.nbytes < _ALIGN_RESULTS_FROM else aligned_empty(shape, dtype)


def _words_of(spec: ValueSpec, value: Any) -> list[int]:
    """A float travels as the bits of a double, and an array for a handle as its address."""
    value = value.item() if isinstance(value, np.generic) else value
    if spec.dtype == "handle":
        value = handle_of(value, spec.name)
    elif spec.dtype == "bool" and isinstance(value, int):
        value = int(value != 0)
    try:
        if spec.kind == "shape":
            extents = list(struct.unpack(f"{len(spec.shape)}q", _packed(value)))
            if min(extents, default=0) >= 0:
                return extents
        elif DataType(spec.dtype).is_float:
            return list(struct.unpack("q", struct.pack("d", value)))
        elif DataType(spec.dtype).limits[0] <= value <= DataType(spec.dtype).limits[1]:
            return list(struct.unpack("q", struct.pack("q" if value < 0 else "Q", value)))
    except (struct.error, TypeError, ValueError, OverflowError):
        pass
    shape = f"a shape of {len(spec.shape)} extents that are not negative"
    expected = shape if spec.kind == "shape" else f"a scalar of {spec.dtype}"
    is_kind = isinstance(value, tuple | list) if spec.kind == "shape" else type(value) is int
    error = BadValueError if is_kind else BadTypeError
    raise error(f"{spec.name} must be {expected}, but is {value!r}")


def _planned(spec: ValueSpec, words: tuple[int, ...]) -> Any:
    if spec.kind != "scalar":
        return ShapeTuple(words) if spec.kind == "shape" else words
    dtype = DataType(spec.dtype)
    [value] = struct.unpack(
        "d" if dtype.is_float else "q" if dtype.is_signed else "Q", _packed(words)
    )
    return bool(value) if dtype.is_bool else value
