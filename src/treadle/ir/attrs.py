"""Attributes: the fixed ones of an operator's call, and the free-form ones of a function."""

from __future__ import annotations

from collections.abc import ItemsView, Iterator, KeysView, Mapping
from typing import Any

from treadle.errors import BadKeyError
from treadle.ir.node import Node, node


@node()
class Attrs(Node):
    """Named values, read as fields or by key."""

    def _entries(self) -> Mapping[str, Any]:
        return {name: getattr(self, name) for name in self.argument_names}

    def keys(self) -> KeysView[str]:
        return self._entries().keys()

    def items(self) -> ItemsView[str, Any]:
        return self._entries().items()

    def get(self, key: str, default: Any = None) -> Any:
        return self._entries().get(key, default)

    def get_int(self, key: str) -> int:
        return int(self[key])

    def get_int_tuple(self, key: str) -> tuple[int, ...]:
        return tuple(map(int, self[key]))

    def get_str(self, key: str) -> str:
        return str(self[key])

    def __getitem__(self, key: str) -> Any:
        if key not in (entries := self._entries()):
            raise BadKeyError(f"there is no attribute {key!r}; there are {list(entries)}")
        return entries[key]

    def __contains__(self, key: object) -> bool:
        return key in self._entries()


@node("ir.DictAttrs")
class DictAttrs(Attrs):
    entries: Mapping[str, Any] = None  # type: ignore[assignment]

    @classmethod
    def coerce(cls, value: Mapping[str, Any] | None) -> DictAttrs:
        return cls(value or {})

    def _entries(self) -> Mapping[str, Any]:
        return self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __getattr__(self, name: str) -> Any:
        if name == "entries" or name not in self.entries:
            raise AttributeError(f"there is no attribute {name!r}")
        return self.entries[name]


NO_ATTRS = DictAttrs()
