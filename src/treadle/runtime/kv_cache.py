"""The key-value cache of attention: rows that a model appends from one call to the next."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from treadle.errors import BadTypeError, BadValueError
from treadle.runtime.primitives import allocate, as_tensor
from treadle.runtime.tensor import Tensor


class KeyValueCache:
    """The first `length` rows of a tensor, which doubles when it is full.

    It is on the device of the rows that it starts with.
    """

    def __init__(self, rows: Any, reserved_shape: Sequence[int], length: int = -1) -> None:
        """It starts with `rows`, of which only the first `length` count if that is not negative."""
        if not reserved_shape:
            raise BadValueError("a cache holds rows, so its shape has at least one axis")
        rows = as_tensor(rows)
        self._rows = allocate(reserved_shape, rows.dtype, rows.device)
        self._length = self._cursor = 0
        self.append(rows)
        if length > self._length:
            raise BadValueError(f"a cache that is given {self._length} rows cannot have {length}")
        self._length = self._cursor = self._length if length < 0 else length

    def append(self, value: Any) -> KeyValueCache:
        return self._write(self._length, value)

    def update(self, value: Any) -> KeyValueCache:
        """Replace all the rows."""
        return self._write(0, value)

    def overwrite(self, value: Any, window: int, sinks: int = 0) -> KeyValueCache:
        """Append in a ring of `window` rows, of which the first `sinks` are never overwritten."""
        if not (0 <= sinks < window and self._length <= window):
            raise BadValueError(
                f"{self._length} rows and {sinks} sinks need a window over {window}"
            )
        rows, done = as_tensor(value), 0
        while done < rows.shape[0]:
            start, length = self._cursor if self._cursor < window else sinks, self._length
            count = min(rows.shape[0] - done, window - start)
            self._write(start, _part(rows, done, done + count))
            self._length, done = max(length, self._length), done + count
        return self

    def _write(self, start: int, value: Any) -> KeyValueCache:
        new, old = as_tensor(value), self._rows
        if new.dtype != old.dtype or not new.shape or new.shape[1:] != old.shape[1:]:
            raise BadValueError(
                f"a cache of {old.dtype} rows of shape {old.shape[1:]} cannot take {new.dtype} of "
                f"shape {new.shape}"
            )
        end, (room, *row) = start + new.shape[0], old.shape
        if end > room:
            self._rows = allocate([max(end, 2 * room), *row], old.dtype, old.device)
            _part(self._rows, 0, start).copyfrom(_part(old, 0, start))
        _part(self._rows, start, end).copyfrom(new)
        self._length = self._cursor = end
        return self

    def view(self, shape: Sequence[int] | None = None) -> Tensor:
        """The rows so far, without a copy. They must have `shape`, if that is given."""
        rows = _part(self._rows, 0, self._length)
        if shape is not None and tuple(shape) != rows.shape:
            raise BadValueError(f"the cache has the shape {rows.shape}, not {tuple(shape)}")
        return rows

    def drop(self, count: int) -> None:
        """Forget the last rows."""
        if not 0 <= count <= self._length:
            raise BadValueError(f"cannot drop {count} rows from a cache of {self._length}")
        self._length = self._cursor = self._length - count

    def clear(self) -> None:
        self._length = self._cursor = 0


def _part(rows: Tensor, start: int, end: int) -> Tensor:
    row = rows.shape[1:]
    return rows._create_view(
        [end - start, *row], None, start * math.prod(row) * rows.dtype.itemsize
    )


def _checked(cache: object) -> KeyValueCache:
    if not isinstance(cache, KeyValueCache):
        raise BadTypeError(f"expected a key-value cache, not {type(cache).__name__}")
    return cache


def _for_each(method: Callable[..., None]) -> Callable[..., None]:
    def call(caches: Iterable[object], *args: Any) -> None:
        for cache in caches:
            method(_checked(cache), *args)

    return call


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "create": KeyValueCache,
    "append": lambda cache, rows: _checked(cache).append(rows),
    "update": lambda cache, rows: _checked(cache).update(rows),
    "window_override": lambda cache, rows, window: _checked(cache).overwrite(rows, window),
    "window_override_with_sinks": lambda cache, *args: _checked(cache).overwrite(*args),
    "view": lambda cache, shape=None: _checked(cache).view(shape),
    "array_popn": _for_each(KeyValueCache.drop),
    "array_clear": _for_each(KeyValueCache.clear),
}
"""What programs call as `vm.builtin.attention_kv_cache_*`."""
