"""Fresh names."""

from collections import Counter
from collections.abc import Iterable


class NameSupply:
    """Hands out each name once: `x`, then `x_1`, `x_2` and so on."""

    def __init__(self, taken: Iterable[str] = (), separator: str = "_") -> None:
        self._taken = set(taken)
        self._separator = separator
        self._suffixes: Counter[str] = Counter()

    def fresh_name(self, name: str) -> str:
        candidate = name
        while candidate in self._taken:
            self._suffixes[name] += 1
            candidate = f"{name}{self._separator}{self._suffixes[name]}"
        return self.reserve_name(candidate)

    def reserve_name(self, name: str) -> str:
        self._taken.add(name)
        return name

    def contains_name(self, name: str) -> bool:
        return name in self._taken
