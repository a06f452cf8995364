"""The sequence that nodes hold, and that a function's tuples reach Python as."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

V = TypeVar("V")


class Array(tuple[V, ...]):
    """A tuple that also joins with lists and compares equal to them."""

    __slots__ = ()

    def __add__(self, other: Iterable[V]) -> Array[V]:  # type: ignore[override]
        return Array((*self, *other))

    def __radd__(self, other: Iterable[V]) -> Array[V] | list[V]:
        # Python comes here for `a_list += an_array` too, and that must still give a list.
        return [*other, *self] if isinstance(other, list) else Array((*other, *self))

    def __eq__(self, other: object) -> bool:
        return tuple.__eq__(self, tuple(other) if isinstance(other, list) else other)

    def __ne__(self, other: object) -> bool:
        return tuple.__ne__(self, tuple(other) if isinstance(other, list) else other)

    __hash__ = tuple.__hash__

    def __repr__(self) -> str:
        return repr(list(self))

    def same_as(self, other: object) -> bool:
        return self is other
