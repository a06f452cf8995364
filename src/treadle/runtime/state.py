"""The tensors that a model keeps from call to call. `StateSpec` says how they are passed."""

from __future__ import annotations

import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from treadle.dtype import DataType
from treadle.errors import BadDtypeError, BadKeyError, BadValueError, Error
from treadle.runtime.calling import ArrayFunction
from treadle.runtime.program import NO_ROOM, Routine, StateSpec
from treadle.runtime.systems import system
from treadle.runtime.tensor import aligned_empty, as_array

_NO_ROOM = re.compile(NO_ROOM.replace("%d", r"(\d+)") + "$")
_Array = NDArray[Any]
_states: WeakValueDictionary[int, State] = WeakValueDictionary()


class State(Mapping[str, _Array]):
    """A model's tensors, by name. Reading one gives a copy, and assigning one stores a copy.

    Calls, reads and assignments take turns, so threads may share it.
    """

    def __init__(self, routine: Routine, constants: Sequence[_Array]) -> None:
        self._routine, self._constants, self._specs = routine, constants, routine.state
        self._positions = {spec.name: k for k, spec in enumerate(self._specs)}
        self._growing = [k for k, spec in enumerate(self._specs) if spec.axis is not None]
        self._lock = threading.RLock()
        self.reset()
        _states[id(self)] = self

    def reset(self) -> None:
        """Go back to the initial values. The next call may then have another batch size."""
        with self._lock:
            self._arrays: list[_Array | None] = [None] * len(self._specs)
            """None until a call has made it. One that grows has spare room along its axis."""
            self._lengths = {k: _length(self._specs[k], None) for k in self._growing}

    def call(self, function: ArrayFunction, inputs: Sequence[Any]) -> list[Any]:
        """Run the model's function on this state. Nothing is replaced unless it succeeds."""
        with self._lock:
            arrays = [
                self._initial(spec, inputs) if array is None else array
                for spec, array in zip(self._specs, self._arrays, strict=True)
            ]
            while True:
                try:
                    results = function([*inputs, *arrays, *self._lengths.values()])
                    break
                except BadValueError as error:
                    if not self._make_room(arrays, error):
                        raise
            count = len(results) - len(arrays)
            lengths = {k: results[count + k] for k in self._growing}
            self._arrays, self._lengths = (
                [
                    new if type(new) is np.ndarray else old
                    for old, new in zip(arrays, results[count:], strict=True)
                ],
                lengths,
            )
            return results[:count]

    def _initial(self, spec: StateSpec, inputs: Sequence[Any]) -> _Array:
        shape = []
        for extent in spec.shape:
            if isinstance(extent, str):
                position, axis = self._routine.giver_of(extent, spec)
                # An input of the wrong rank or kind is for the call itself to report.
                given = tuple(getattr(inputs[position], "shape", ()))
                extent = given[axis] if axis < len(given) else 1
            shape.append(extent)
        return self._filled(spec, shape)

    def _filled(self, spec: StateSpec, shape: Sequence[int]) -> _Array:
        try:
            array = aligned_empty(shape, DataType(spec.dtype).numpy)
        except (MemoryError, ValueError):
            raise Error(f"there is not enough memory for the state {spec.name!r}") from None
        _bytes(array)[:] = 0 if spec.initial is None else _bytes(self._constants[spec.initial])
        return array

    def _make_room(self, arrays: list[_Array], error: BadValueError) -> bool:
        """If a tensor was too short, double it, and the others that are as short."""
        if (found := _NO_ROOM.search(str(error))) is None:
            return False
        needed, room = map(int, found.groups())
        short = [k for k in self._growing if arrays[k].shape[self._specs[k].axis or 0] == room]
        for k in short:
            spec, old, shape = self._specs[k], arrays[k], list(arrays[k].shape)
            shape[spec.axis or 0] = max(needed, 2 * room)
            arrays[k] = self._filled(spec, shape)
            arrays[k][self._used(k)] = old[self._used(k)]
        return bool(short)

    def _used(self, k: int) -> tuple[Any, ...]:
        """The index of what a tensor holds, without its spare room."""
        axis = self._specs[k].axis
        return (...,) if axis is None else (*[slice(None)] * axis, slice(self._lengths[k][0]))

    # As a mapping

    def __len__(self) -> int:
        return len(self._specs)

    def __iter__(self) -> Iterator[str]:
        return iter(self._positions)

    def __contains__(self, name: object) -> bool:
        return name in self._positions

    def _position(self, name: str) -> int:
        if name not in self._positions:
            raise BadKeyError(f"the model has no state {name!r}; it has {list(self)}")
        return self._positions[name]

    def __getitem__(self, name: str) -> _Array:
        """Until the first call, a size that the inputs will give is zero."""
        spec = self._specs[k := self._position(name)]
        with self._lock:
            if (array := self._arrays[k]) is None:
                return self._filled(spec, _before_any_call(spec))
            return np.array(array[self._used(k)], order="C")

    def __setitem__(self, name: str, value: Any) -> None:
        self.update({name: value})

    def update(self, values: Mapping[str, Any]) -> None:
        """Assign several tensors, all or none."""
        given = {self._position(name): as_array(value) for name, value in values.items()}
        copies = {k: self._adopted(k, array) for k, array in given.items()}
        with self._lock:
            for k, array in given.items():
                self._arrays[k] = copies[k]
                if k in self._lengths:
                    self._lengths[k] = _length(self._specs[k], array)

    def _adopted(self, k: int, array: _Array) -> _Array | None:
        spec, first = self._specs[k], len(self._routine.own_inputs)
        declared = self._routine.inputs[first + k].shape
        if array.dtype != DataType(spec.dtype).numpy:
            raise BadDtypeError(f"the state {spec.name!r} is {spec.dtype}, not {array.dtype}")
        fixed = (n != m for n, m in zip(declared, array.shape, strict=False) if isinstance(n, int))
        if array.ndim != len(declared) or any(fixed):
            raise BadValueError(
                f"the state {spec.name!r} has the shape {declared}, not {array.shape}"
            )
        if not array.size and list(array.shape) == _before_any_call(spec):
            return None
        copy = self._filled(spec, array.shape)
        copy[...] = array
        return copy

    def snapshot(self) -> dict[str, _Array]:
        """A copy of every tensor, with no call between two of them."""
        with self._lock:
            return dict(self)

    def __repr__(self) -> str:
        return f"<treadle state of {', '.join(self) or 'nothing'}>"


def _length(spec: StateSpec, array: _Array | None) -> tuple[int, ...]:
    """Of a tensor that grows, when it is full or new, as the function takes it."""
    return ((_before_any_call(spec) if array is None else array.shape)[spec.axis or 0],)


def _before_any_call(spec: StateSpec) -> list[int]:
    return [extent if isinstance(extent, int) else 0 for extent in spec.shape]


def _bytes(array: _Array) -> _Array:
    return array.reshape(-1).view(np.uint8)


def _unlock_all() -> None:
    """The thread that held a lock does not exist in the child."""
    for state in list(_states.values()):
        state._lock = threading.RLock()


system.register_at_fork(after_in_child=_unlock_all)
