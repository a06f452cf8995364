"""The immutable sequence and mapping that nodes hold."""

from __future__ import annotations

from typing import Any, NoReturn, TypeVar

from treadle.errors import BadTypeError
from treadle.runtime.array import Array as Array

K = TypeVar("K")
V = TypeVar("V")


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
