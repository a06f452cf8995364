"""Classes of axes that must be cut alike, each with the number of blocks that they share."""

from __future__ import annotations

from collections.abc import Hashable

from treadle import tir
from treadle.relax.op.factors import common_divisor


class AxisClasses:
    """A union-find structure."""

    def __init__(self) -> None:
        self._parents: dict[Hashable, Hashable] = {}
        self._counts: dict[Hashable, tir.PrimExpr] = {}

    def root(self, member: Hashable) -> Hashable:
        path = []
        while member in self._parents:
            path.append(member)
            member = self._parents[member]
        self._parents.update(dict.fromkeys(path, member))
        return member

    def join(self, count: tir.PrimExpr, *members: Hashable) -> None:
        """These are cut alike, and only between so many equal blocks."""
        first, *others = roots = list(dict.fromkeys(map(self.root, members)))
        for root in roots:
            count = common_divisor(count, self._counts.pop(root, count))
        self._parents.update(dict.fromkeys(others, first))
        self._counts[first] = count

    def count(self, member: Hashable) -> tir.PrimExpr | None:
        return self._counts.get(self.root(member))
