"""The sizes that a model names: a variable for each, or the number that its user pins it to."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral

from treadle import tir
from treadle.dtype import INT64
from treadle.errors import BadKeyError, BadValueError


class NamedSizes:
    def __init__(self, pinned: Mapping[str, int]) -> None:
        for name, size in pinned.items():
            if not isinstance(size, Integral) or not 0 <= size < 2**63:
                raise BadValueError(f"the size {name} must be a count, not {size!r}")
        self._pinned = pinned
        self._sizes: dict[str, tir.PrimExpr] = {}

    def __call__(self, name: str) -> tir.PrimExpr:
        if name not in self._sizes:
            pinned = self._pinned.get(name)
            self._sizes[name] = tir.SizeVar(name, INT64) if pinned is None else tir.index(pinned)
        return self._sizes[name]

    def is_pinned(self, name: str) -> bool:
        return name in self._pinned

    def refuse_unused(self) -> None:
        """Call this once every size has been asked for."""
        refuse_unknown("size", self._pinned, list(self._sizes))


def refuse_unknown(kind: str, given: Iterable[str], known: Sequence[str]) -> None:
    for name in given:
        if name not in known:
            listed = ", ".join(known) or "none"
            raise BadKeyError(f"the model has no {kind} named {name!r}; it has {listed}")
