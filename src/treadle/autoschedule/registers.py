"""The shape of the block of results that a matrix product keeps in vector registers."""

from __future__ import annotations

import math

from treadle.autoschedule.choices import choose
from treadle.dtype import DataType
from treadle.target import Cpu

_BUSY_ACCUMULATORS = 10
"""Two FMA units with a latency of four cycles need eight independent sums, and some slack."""


def panel_width(cpu: Cpu, dtype: DataType, columns: int | None = None) -> int:
    """How many columns a tile has, and so a panel of a packed operand, out of `columns` in all."""
    lanes = cpu.lanes(dtype)
    # Of 32 registers, three vectors leave room for eight rows, which divides the usual counts.
    choices = (2, 3, 1) if cpu.vector_registers == 16 else (3, 4, 2, 1)
    if columns is None:
        return lanes * choose("tile vectors", choices)
    # A single vector costs a load for every FMA, so it has to save much padding to be worth it.
    ranked = sorted(
        choices,
        key=lambda n: _padded(columns, n * lanes) * (1.3 if n == 1 else 1 + choices.index(n) / 50),
    )
    return lanes * choose("tile vectors", ranked)


def tile_rows(cpu: Cpu, vectors: int, rows: int | None = None) -> int:
    """How many rows a tile that is `vectors` wide has, out of `rows` in all."""
    spare = vectors + (1 if cpu.has_fma else 2)  # one row of the panel, and a broadcast value
    most = max(1, min((cpu.vector_registers - spare) // vectors, _MAX_ROWS))
    if rows is None:
        return choose("tile rows", range(most, most // 2, -1))

    def cost(height: int) -> float:
        """Each step along the sum takes time for its FMAs, and a little for its loads."""
        return math.ceil(rows / height) * (max(height * vectors, _BUSY_ACCUMULATORS) + 0.5)

    return choose("tile rows", sorted(range(min(most, max(rows, 1)), 0, -1), key=cost)[:4])


_MAX_ROWS = 8
"""Each row needs a general register for its address."""


def _padded(extent: int, multiple: int) -> int:
    return math.ceil(max(extent, 1) / multiple) * multiple
