"""How one contraction is computed: its microkernel, its blocks, and its variants for the sizes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Any

from treadle.kernels.microkernels import Shape

PLANS = "treadle.contraction"
"""A block's annotation: a list of plans. The first whose bounds the sizes meet is taken."""
PANEL_WIDTH = "treadle.panel_width"
"""A block's annotation: what it reads along its last axis lies in whole panels of this width."""


class Reading(StrEnum):
    """How the microkernel gets the operand that has the columns."""

    PANELS = "panels"
    """It was packed at compile time, in whole panels of the tile's width."""
    PACKED = "packed"
    """Each task packs a block of it for all of its tiles."""
    IN_PLACE = "in place"
    """A GEMV that reads it along its columns, of which there are at least a tile's."""
    DOT = "dot"
    """A GEMV that reads it along its depth, with the dot-product kernel."""


@dataclass(frozen=True)
class Plan:
    reading: Reading
    rows: int
    vectors: int
    lanes: int
    width: int
    """The columns of a panel. The dot-product kernel takes them `vectors` at a time."""
    depth_block: int
    """About how many terms a tile takes before its sums go to memory."""
    cache_bytes: int
    """How much of the operand that has the rows is to stay in the cache."""
    unroll: int = 1
    prefetches: int = 1
    """Whether to fetch the next block of weights, and the lines of the results."""
    tasks_per_thread: int = 16
    narrows: int = 0
    """Whether the last panel takes a tile of fewer vectors, if that holds its columns."""
    in_halves: int = 0
    """Whether the products that share a scale are summed in 16 bits."""
    in_matrices: int = 0
    """Whether a step takes two rows and two words, by a product of small matrices."""
    most_rows: int = 0
    """If it is not zero, the plan is only for so many."""
    dot: str = ""
    """The dot product into whose words the factors, which are short integers, are rewritten."""

    @property
    def shape(self) -> Shape:
        return Shape(self.rows, self.vectors)

    def written(self) -> dict[str, Any]:
        fields = asdict(self) | {"reading": self.reading.value}
        return {name: value for name, value in fields.items() if value != ""}

    @classmethod
    def read(cls, written: Mapping[str, Any]) -> Plan:
        fields = {name: getattr(value, "value", value) for name, value in written.items()}
        return cls(Reading(fields.pop("reading")), **fields)
