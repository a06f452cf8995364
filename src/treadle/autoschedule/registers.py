"""The shape of the block of results that a matrix product keeps in vector registers."""

from __future__ import annotations

import math

from treadle.autoschedule.choices import choose
from treadle.dtype import DataType
from treadle.target import Cpu

_BUSY_ACCUMULATORS = 10
"""Two FMA units with a latency of four cycles need eight independent sums, and some slack."""
_MAX_ROWS = 8
"""Each row needs a general register for its address."""


def panel_width(
    cpu: Cpu, dtype: DataType, columns: int | None = None, rows: int | None = None
) -> int:
    """How many columns a tile has, and so a panel of a packed operand, out of `columns` in all."""
    lanes = cpu.lanes(dtype)
    # Three vectors leave room for four rows or for eight, which divide the usual counts.
    choices = (3, 2, 1) if cpu.vector_registers == 16 else (3, 4, 2, 1)
    if columns is None:
        return lanes * choose("tile vectors", choices)

    def cost(vectors: int) -> float:
        panels = math.ceil(max(columns, 1) / (vectors * lanes))
        if rows:
            return panels * min(_cycles(rows, h, vectors) for h in _heights(cpu, vectors))
        # A single vector costs a load for every FMA, so it has to save much padding to be worth it.
        return panels * vectors * (1.3 if vectors == 1 else 1 + choices.index(vectors) / 50)

    return lanes * choose("tile vectors", sorted(choices, key=cost))


def tile_rows(cpu: Cpu, vectors: int, rows: int | None = None) -> int:
    """How many rows a tile that is `vectors` wide has, out of `rows` in all."""
    heights = _heights(cpu, vectors)
    if rows is None:
        return choose("tile rows", heights[: math.ceil(len(heights) / 2)])
    useful = heights[-max(rows, 1) :]
    return choose("tile rows", sorted(useful, key=lambda h: _cycles(rows, h, vectors))[:4])


def _heights(cpu: Cpu, vectors: int) -> range:
    """Those that fit in the registers, tallest first."""
    spare = vectors + (1 if cpu.has_fma else 2)  # one row of the panel, and a broadcast value
    return range(max(1, min((cpu.vector_registers - spare) // vectors, _MAX_ROWS)), 0, -1)


def _cycles(rows: int, height: int, vectors: int) -> float:
    """Of one step along the sum, for all the tiles of a panel: its FMAs, and a little for loads."""
    return math.ceil(rows / height) * (max(height * vectors, _BUSY_ACCUMULATORS) + 0.5) / 2
