"""The two ways in which a block's threads multiply tiles: each for itself, or on tensor cores."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from treadle import tir
from treadle.autoschedule.choices import choose
from treadle.autoschedule.gpu.writing import Launch
from treadle.dtype import FLOAT32, DataType
from treadle.errors import BadValueError
from treadle.kernels.contraction import Contraction
from treadle.kernels.definition import known
from treadle.lowering.gpu.intrinsics import WARP_DEPTH, WarpTile
from treadle.target import Gpu
from treadle.target.gpu import WARP
from treadle.tir import PrimExpr
from treadle.tir.ir_builder import BufferVar

_ENOUGH_BLOCKS = 128
"""About the number of processors of a large GPU."""
_GUESSED_EXTENT = 256
BITS = DataType("uint16")
"""What holds a 16-bit float until it is computed with."""

_Results = tuple[PrimExpr, PrimExpr, Callable[[PrimExpr], PrimExpr]]
"""A row of the tile, the number of a vector in it, and the sum in each lane of that."""


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int


@dataclass(frozen=True)
class SharedTile:
    """An operand in shared memory, indexed by its side and its depth whichever comes last there."""

    matrix: BufferVar
    is_depth_last: bool

    def load(self, side: PrimExpr, depth: PrimExpr) -> tir.BufferLoad:
        return self.matrix[(side, depth) if self.is_depth_last else (depth, side)]

    def store(self, side: PrimExpr, depth: PrimExpr, value: PrimExpr) -> None:
        self.matrix[self.load(side, depth).indices] = value


@dataclass(frozen=True)
class Multiplier(ABC):
    dtype: DataType
    """That of the operands."""
    tile: Tile
    threads: int

    run: ClassVar[int]
    """How many neighbours in a row of the result one thread has."""
    gap: ClassVar[int]

    @property
    def shared_bytes(self) -> int:
        rows, columns, depth = self.tile
        return (rows + columns + 2 * self.gap) * (depth + self.gap) * self.dtype.itemsize

    @abstractmethod
    def operand(self, launch: Launch, length: int, runs_deep: bool, is_first: bool) -> SharedTile:
        """Allocate a tile, whose side has this length."""

    @abstractmethod
    def zeroed(self, launch: Launch) -> BufferVar:
        """Allocate a thread's sums."""

    @abstractmethod
    def multiply(
        self, launch: Launch, sums: BufferVar, thread: PrimExpr, a: SharedTile, b: SharedTile
    ) -> None:
        """Add one step along the depth."""

    @abstractmethod
    def results(
        self, launch: Launch, sums: BufferVar, thread: PrimExpr, lanes: int
    ) -> AbstractContextManager[_Results]:
        """Loop over a thread's sums, in vectors of so many lanes."""


@dataclass(frozen=True)
class _Threads(Multiplier):
    """A thread has squares of 4×4 sums, which lie apart so that a warp reads whole lines."""

    squares: int = 1
    """Along each side."""
    run = gap = 4

    def operand(self, launch: Launch, length: int, runs_deep: bool, is_first: bool) -> SharedTile:
        matrix = launch.matrix("ab"[not is_first], self.dtype, self.tile.depth, length, self.gap)
        return SharedTile(matrix, is_depth_last=False)

    def zeroed(self, launch: Launch) -> BufferVar:
        return launch.zeros("sums", self.dtype, self.squares * self.run, self.squares * self.run)

    def _corner(self, thread: PrimExpr, square: PrimExpr) -> list[PrimExpr]:
        """The first row of a thread's nth square down, and the first column of its nth across."""
        down, across = (n // self.run // self.squares for n in self.tile[:2])
        firsts = square * down + thread // across, square * across + thread % across
        return [first * self.run for first in firsts]

    def multiply(
        self, launch: Launch, sums: BufferVar, thread: PrimExpr, a: SharedTile, b: SharedTile
    ) -> None:
        count = self.squares * self.run
        with launch.loop(self.tile.depth) as depth:
            x, y = (launch.registers(name, self.dtype, count) for name in "xy")
            for side, (held, tile) in enumerate([(x, a), (y, b)]):
                with launch.unrolled(self.squares) as [square], launch.lanes(self.run) as lane:
                    first = self._corner(thread, square)[side]
                    held[square * self.run + lane] = tile.load(first + lane, depth)
            with launch.unrolled(count, count) as (i, j):
                sums[i, j] += x[i] * y[j]

    @contextmanager
    def results(
        self, launch: Launch, sums: BufferVar, thread: PrimExpr, lanes: int
    ) -> Iterator[_Results]:
        run, squares = self.run, self.squares
        with launch.unrolled(squares, run, squares, run // lanes) as (down, i, across, j):
            row, column = self._corner(thread, down)[0] + i, self._corner(thread, across)[1]
            first = across * run + j * lanes
            yield row, column // lanes + j, lambda lane: sums[down * run + i, first + lane]


@dataclass(frozen=True)
class _TensorCores(Multiplier):
    """Four warps each have a quarter of the tile. The operands stay 16 bits wide."""

    run, gap = 2, 8

    def operand(self, launch: Launch, length: int, runs_deep: bool, is_first: bool) -> SharedTile:
        is_depth_last, depth = is_first or runs_deep, self.tile.depth
        lines, line = (length, depth) if is_depth_last else (depth, length)
        matrix = launch.matrix("ab"[not is_first], BITS, lines, line, self.gap)
        return SharedTile(matrix, is_depth_last)

    def zeroed(self, launch: Launch) -> BufferVar:
        return launch.zeros("sums", FLOAT32, self.tile.rows // 32, self.tile.columns // 16, 4)

    def _corner(self, thread: PrimExpr) -> tuple[PrimExpr, PrimExpr]:
        warp = thread // WARP
        return warp // 2 * (self.tile.rows // 2), warp % 2 * (self.tile.columns // 2)

    def multiply(
        self, launch: Launch, sums: BufferVar, thread: PrimExpr, a: SharedTile, b: SharedTile
    ) -> None:
        rows, columns, depth = self.tile
        quarter = WarpTile(self.dtype, rows // 2, columns // 2, b.is_depth_last)
        with launch.unrolled(depth // WARP_DEPTH) as [step]:
            pairs = zip((a, b), self._corner(thread), strict=True)
            x, y = (tile.load(first, step * WARP_DEPTH) for tile, first in pairs)
            launch.code.emit(quarter.product(sums[0, 0, 0], thread % WARP, x, y))

    @contextmanager
    def results(
        self, launch: Launch, sums: BufferVar, thread: PrimExpr, lanes: int
    ) -> Iterator[_Results]:
        (top, left), (rows, columns, _) = self._corner(thread), self.tile
        with launch.unrolled(rows // 32, 2, columns // 16, self.run // lanes) as (i, half, j, k):
            row, column = WarpTile.position(thread % WARP, i, j, half)
            yield top + row, (left + column) // lanes + k, lambda n: sums[i, j, half * 2 + k + n]


def multiplier_for(product: Contraction, gpu: Gpu) -> Multiplier:
    """The largest tile that leaves blocks enough, and wastes little at the edges."""
    batch, rows, columns, depth = (
        known(axes.count) or _GUESSED_EXTENT
        for axes in (product.batch, product.a.side, product.b.side, product.depth)
    )
    batch = batch if known(product.batch.count) else 1
    fitting = [
        unit
        for unit in _candidates(product, gpu, depth)
        if unit.threads <= gpu.max_threads and unit.shared_bytes <= gpu.shared_bytes
    ]
    if not fitting:
        raise BadValueError(f"no tile of a product fits a block of {gpu.max_threads} threads")

    def suits(tile: Tile) -> bool:
        down, across = -(-rows // tile.rows), -(-columns // tile.columns)
        covered = down * tile.rows * across * tile.columns
        return batch * down * across >= _ENOUGH_BLOCKS and 3 * covered <= 4 * rows * columns

    least = next(unit for unit in fitting if unit.tile[:2] == fitting[-1].tile[:2])
    guess = next((unit for unit in fitting if suits(unit.tile)), least)
    units = {tuple(unit.tile): unit for unit in [guess, *sorted(fitting, key=_deepest_first)]}
    return units[choose("tile", units)]


def _deepest_first(unit: Multiplier) -> int:
    return -unit.tile.depth


def _candidates(product: Contraction, gpu: Gpu, depth: int) -> Iterator[Multiplier]:
    """Largest first. A small tile takes deep steps, since each must outlast a fetch."""

    def tiles(rows: int, columns: int, deepest: int, least: int) -> Iterator[Tile]:
        steps = (deepest >> halvings for halvings in range((deepest // least).bit_length()))
        return (Tile(rows, columns, step) for step in steps if step < 2 * depth or step == least)

    a, b = product.a.narrow, product.b.narrow
    is_half = a is not None and b is not None and a.dtype is b.dtype
    if gpu.uses_tensor_cores and is_half and gpu.max_threads >= 4 * WARP:
        assert a is not None
        for shape in (128, 128, 32), (128, 64, 64), (64, 64, 64), (32, 32, 128):
            yield from (_TensorCores(a.dtype, x, 4 * WARP) for x in tiles(*shape, WARP_DEPTH))
        return
    for side, squares, deepest in (128, 2, 16), (64, 1, 32), (32, 1, 32), (16, 1, 16):
        threads = (side // squares // _Threads.run) ** 2
        if side > 16 or gpu.max_threads < 64:
            for tile in tiles(side, side, deepest, _Threads.run):
                yield _Threads(product.a.value.dtype, tile, threads, squares)
