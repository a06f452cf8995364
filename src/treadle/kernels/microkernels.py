"""The microkernels: innermost loops that keep a tile of sums in vector registers.

An outer-product kernel has its vectors along the columns. Each step loads a row of them from one
operand, and multiplies that by a broadcast element of the other for each row of the tile.
A dot-product kernel has its vectors along the depth, and adds their lanes at the end. It needs no
packing where both operands are contiguous in depth, as a linear layer's are.

Quantised products take the same tiles, on words of four bytes of the depth.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from treadle import tir
from treadle.dtype import INT32, DataType
from treadle.kernels.shuffles import exchanged, interleaved, run_of
from treadle.target import Cpu
from treadle.te.procedure import Procedure
from treadle.tir import PrimExpr
from treadle.tir.dots import MATRIX_DOT, Dot

_Reader = Callable[[PrimExpr, PrimExpr], PrimExpr]


class Shape(NamedTuple):
    """Of a register tile. A dot-product kernel has one vector for each column."""

    rows: int
    vectors: int


@dataclass(frozen=True)
class Microkernels:
    """Those for one set of instructions.

    A tile leaves registers for a row of one operand and an element of the other. It has no more
    than eight rows, since each may need a general register for its address.
    """

    needs: str
    outer: Sequence[Shape]
    """The best first. Three vectors leave room for four rows or eight, which divide most counts."""
    dot: Shape
    bytes_dot: Dot | None = None
    """The fastest way to multiply bytes."""
    exact: Sequence[Dot] = ()
    """The dot products that never saturate, and beat a product of int32. The fastest is first."""
    has_matrices: bool = False
    """Whether `S8_S8` has a `MatrixTile`."""


_VNNI, _PMADDWD = (Dot.U8_S8, Dot.S16_S16), (Dot.S16_S16,)
_IN_32 = [Shape(8, 3), Shape(6, 4), Shape(8, 2), Shape(8, 1)]
_IN_PAIRS = [Shape(6, 3), Shape(8, 2), Shape(8, 1)]
"""A `MatrixTile` also keeps two vectors of zipped words for each of its own."""
_IN_16 = [Shape(4, 3), Shape(6, 2), Shape(8, 1)]
TABLE = (
    Microkernels("avx512f", _IN_32, Shape(6, 4)),
    Microkernels("fma", _IN_16, Shape(3, 4)),
    Microkernels("neon", _IN_32, Shape(5, 4)),
    Microkernels("", [Shape(3, 3), Shape(6, 2), Shape(8, 1)], Shape(2, 4)),
)
WORDS_TABLE = (
    Microkernels("avx512vnni", _IN_32, Shape(6, 4), Dot.U8_S8, _VNNI),
    Microkernels("avx512bw", _IN_32, Shape(5, 4), Dot.PAIRS, _PMADDWD),
    Microkernels("avxvnni", _IN_16, Shape(3, 4), Dot.U8_S8, _VNNI),
    Microkernels("ssse3", [Shape(6, 2), Shape(8, 1)], Shape(2, 4), Dot.PAIRS, _PMADDWD),
    Microkernels("i8mm", _IN_PAIRS, Shape(5, 4), Dot.S8_S8, [Dot.S8_S8], has_matrices=True),
    Microkernels("dotprod", _IN_32, Shape(5, 4), Dot.S8_S8, [Dot.S8_S8]),
    Microkernels("neon", [Shape(3, 2), Shape(4, 1)], Shape(1, 4), Dot.S8_S8),
    Microkernels("", [Shape(3, 2), Shape(4, 1)], Shape(1, 4), Dot.S8_S8, _PMADDWD),
)
"""Without one instruction for a dot product, its steps take registers too."""
NARROWEST = 4
"""The lanes of the shortest vector, which a result of very few columns takes."""
STEPS_IN_HALVES = 8
"""The sum of so many pairs of products of a nibble and a byte fits 16 bits."""
_FMA_LATENCY, _LOADS_IN_A_CYCLE = 4, 2
_LOOP_CYCLES = 0.25


def microkernels_of(cpu: Cpu, of_words: bool = False) -> Microkernels:
    table = WORDS_TABLE if of_words else TABLE
    return next(row for row in table if not row.needs or row.needs in cpu.features)


def outer_shapes(
    cpu: Cpu, dtype: DataType, rows: int | None, columns: int | None, of_words: bool = False
) -> list[Shape]:
    """The outer-product tiles for a result of this size, fastest first. None is a large count."""
    table, lanes = microkernels_of(cpu, of_words).outer, cpu.lanes(dtype)

    def step(height: int, vectors: int) -> float:
        loads = (height + vectors) / _LOADS_IN_A_CYCLE
        busy = max(height * vectors / cpu.fma_units, loads, _FMA_LATENCY) + _LOOP_CYCLES
        return busy if height else 0

    def cycles(shape: Shape) -> float:
        whole, left = divmod(rows or 8 * shape.rows, shape.rows)
        down = (whole * step(*shape) + step(left, shape.vectors)) / (rows or 8 * shape.rows)
        width = shape.vectors * lanes
        return down * (math.ceil(columns / width) / columns if columns else 1 / width)

    shapes = [
        Shape(min(height, rows or height), shape.vectors)
        for shape in table
        for height in range(shape.rows, shape.rows // 2 if rows else shape.rows - 1, -1)
    ]
    least = min(map(cycles, shapes))
    # Within the model's error, the table's order decides.
    return sorted(dict.fromkeys(shapes), key=lambda shape: max(cycles(shape), 1.015 * least))


def with_room_to_unpack(cpu: Cpu, shape: Shape) -> Shape:
    """Each vector of nibbles stays in a register, beside the half of it that is in use."""
    rows = (cpu.vector_registers - 2) // shape.vectors - 2
    return Shape(max(min(shape.rows, rows), 1), shape.vectors)


def is_narrow(lanes: int, columns: int | None, line: int | None) -> bool:
    """Whether dot products along a `line` of the depth fill the vectors better than the columns."""
    if not columns or not line:
        return False
    return (2 * columns <= lanes <= line // 2) or (4 * columns <= lanes <= line)


class RegisterTile:
    """Sums that stay in registers, since every loop over them is unrolled or vectorised."""

    def __init__(
        self,
        code: Procedure,
        shape: Shape,
        lanes: int,
        dtype: DataType,
        add: Callable[[PrimExpr, PrimExpr, PrimExpr], PrimExpr] = lambda total, a, b: total + a * b,
    ) -> None:
        self._code, self.shape, self.lanes, self._add = code, shape, lanes, add
        extents = [tir.index(shape.rows), tir.index(shape.vectors * lanes)]
        self.sums = code.allocate(dtype, extents, "tile")

    @contextmanager
    def vectors(self) -> Iterator[tuple[PrimExpr, PrimExpr, PrimExpr]]:
        """Over each row, vector and lane."""
        with (
            self._code.loop(self.shape.rows, "unroll") as row,
            self._code.loop(self.shape.vectors, "unroll") as vector,
            self._code.loop(self.lanes, "vectorize") as lane,
        ):
            yield row, vector, lane

    @contextmanager
    def each(self) -> Iterator[tuple[PrimExpr, PrimExpr]]:
        """Over each row and column."""
        with self.vectors() as (row, vector, lane):
            yield row, vector * self.lanes + lane

    def clear(self) -> None:
        with self.each() as at:
            self.sums[at] = tir.const(0, self.sums.dtype)

    def add_outer(
        self, of_row: Callable[[PrimExpr], PrimExpr], of_column: Callable[[PrimExpr], PrimExpr]
    ) -> None:
        with self.each() as (row, column):
            total = self.sums[row, column]
            self.sums[row, column] = self._add(total, of_row(row), of_column(column))

    def add_dot(self, of_row: _Reader, of_column: _Reader) -> None:
        """Each function also takes the lane."""
        with self.vectors() as (row, column, lane):
            at = row, column * self.lanes + lane
            self.sums[at] = self._add(self.sums[at], of_row(row, lane), of_column(column, lane))


class MatrixTile(RegisterTile):
    """For Arm's `smmla`, which multiplies two rows by two columns, each two words deep.

    It reads the panels of any other tile. While it works, a vector of sums is a 2 by 2 square.
    """

    def __init__(self, code: Procedure, shape: Shape) -> None:
        super().__init__(code, shape, 4, INT32, Dot.S8_S8)

    @contextmanager
    def in_squares(self) -> Iterator[None]:
        self._exchange()
        yield
        self._exchange()

    def _exchange(self) -> None:
        """From two rows to two squares, or back."""
        with self._pairs() as pair, self._code.loop(self.shape.vectors, "unroll") as vector:
            places = [(2 * pair + k, run_of(4 * vector, 4)) for k in range(2)]
            upper, lower = (self._code.let("sums", self.sums[at]) for at in places)
            self.sums[places[0]], self.sums[places[1]] = exchanged(upper, lower, 2)

    def _pairs(self) -> AbstractContextManager[PrimExpr]:
        return self._code.loop(self.shape.rows // 2, "unroll")

    def add_squares(self, of_row: _Reader, of_column: _Reader, words: int) -> None:
        """Two words, or one beside a zero. Each function also takes which word."""
        code, (rows, vectors) = self._code, self.shape
        left = code.scratch("left", INT32, rows * 2)
        right = code.scratch("right", INT32, 2, vectors * 4)
        with code.loop(rows, "unroll") as row:
            left[2 * row + 1] = 0
            with code.loop(words, "vectorize") as word:
                left[2 * row + word] = of_row(row, word)
        with code.loop(2, "unroll") as word, code.across(vectors, 4) as column:
            right[word, column] = of_column(column, word % words)
        columns = [
            zipped
            for k in range(vectors)
            for zipped in interleaved(code, [right[word, run_of(4 * k, 4)] for word in range(2)])
        ]
        with self._pairs() as pair:
            for k, zipped in enumerate(columns):
                at = 2 * pair + k % 2, run_of(k // 2 * 4, 4)
                operands = self.sums[at], left[run_of(4 * pair, 4)], zipped
                self.sums[at] = tir.Call(zipped.dtype, MATRIX_DOT, operands)
        if rows % 2:
            with code.loop(words, "unroll") as word, code.across(vectors, 4) as column:
                at, row_word = (tir.index(rows - 1), column), left[2 * rows - 2 + word]
                self.sums[at] = self._add(self.sums[at], row_word, right[word, column])
