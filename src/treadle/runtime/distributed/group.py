"""The workers that run one program together, as one of them sees them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import Any, TypeAlias

from numpy.typing import NDArray

Parcels: TypeAlias = Mapping[int, NDArray[Any]]
"""A contiguous array for each of some other ranks."""


class Group(ABC):
    """Every worker makes the same calls of these methods, in the same order."""

    rank: int
    size: int
    team_size: int
    """So many neighbouring ranks make a team, within which a collective with `in_group` acts."""

    @abstractmethod
    def exchange(self, outgoing: Parcels, incoming: Parcels) -> None:
        """Send the one kind, and fill the other."""

    def native_sum(self, part: NDArray[Any], total: NDArray[Any], ranks: Sequence[int]) -> bool:
        """Sum over these ranks by the transport's own means, or say that it has none."""
        return False


session_group: ContextVar[Group | None] = ContextVar("session_group", default=None)
"""Set in the workers of a disco session. Elsewhere the group is MPI's world."""
