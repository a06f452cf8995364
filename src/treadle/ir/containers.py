"""The immutable sequence and mapping that nodes hold."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NoReturn, TypeVar

from treadle.errors import BadTypeError

K = TypeVar("K")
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


class Map(dict[K, V]):
    """A dict that refuses to change."""

    __slots__ = ()

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise BadTypeError("a node's mapping cannot be changed; copy it with dict() first")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)

    def same_as(self, other: object) -> bool:
        return self is other


def freeze(value: Any) -> Any:
    """Turn the lists, tuples and dicts in `value` into `Array`s and `Map`s."""
    if type(value) in (list, tuple):
        return Array(map(freeze, value))
    if type(value) is dict:
        return Map({key: freeze(item) for key, item in value.items()})
    return value
