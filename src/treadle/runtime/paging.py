"""A paged key-value cache: each sequence's pages, and the tables that attention's kernel reads.

A page is an array of its own, with every layer's keys and values for `PAGE` tokens. So memory
follows the tokens that are held, and a page is freed when no sequence has it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.errors import Error
from treadle.runtime.tensor import address, aligned_empty

PAGE = 64
TILE = 24
"""The most tokens whose queries one task takes."""
SEGMENT = 4 * PAGE
"""A lone query's keys are shared out between tasks, so many to each."""
WHOLE = -1
EVICTED = np.empty(0, np.uint8)
"""It stands for a page that a sliding window has left, and no kernel reads."""


class Tile(NamedTuple):
    """Neighbouring tokens of one sequence. The kernel reads a table with these columns."""

    token: Any
    """The first of them, among the step's."""
    tokens: Any
    position: Any
    """That of the first, in its sequence."""
    table: Any
    """Where the sequence starts in the list of pages."""
    segment: Any
    """Which of the keys it meets, or `WHOLE`. A token's segments follow each other."""


@dataclass(frozen=True)
class Pages:
    """The keys and values of the first `length` tokens of a sequence.

    Only the pages past the `shared` ones may be written to, and only past the `length`.
    """

    page_bytes: int
    pages: tuple[NDArray[Any], ...] = ()
    length: int = 0
    shared: int = 0

    def forked(self) -> Pages:
        """It is to take the place of this one too, since both then share the pages."""
        return Pages(self.page_bytes, self.pages, self.length, len(self.pages))

    def cut(self, length: int) -> Pages:
        kept = self.pages[: -(-length // PAGE)]
        return Pages(self.page_bytes, kept, length, min(self.shared, len(kept)))

    def evicted(self, first: int) -> Pages:
        """Without the pages that end before this position."""
        gone = first // PAGE
        return replace(self, pages=(EVICTED,) * gone + self.pages[gone:])

    def holds(self, first: int) -> bool:
        """Whether it has all the pages from this position on."""
        return all(page is not EVICTED for page in self.pages[first // PAGE :])

    def grown(self, count: int) -> Pages:
        """With room for more tokens, which a step is then to write."""
        pages, shared, length = list(self.pages), self.shared, self.length + count
        try:
            if count and self.length < shared * PAGE:
                pages[-1], shared = self._page(), shared - 1
                pages[-1][...] = self.pages[-1]
            pages += (self._page() for _ in range(len(pages), -(-length // PAGE)))
        except MemoryError:
            raise Error(
                f"the key-value cache cannot grow to {length} tokens: there is not enough memory"
            ) from None
        return Pages(self.page_bytes, tuple(pages), length, shared)

    def _page(self) -> NDArray[Any]:
        return aligned_empty([self.page_bytes], np.dtype(np.uint8))


class Run(NamedTuple):
    """The tokens that a step gives one sequence: those from `start` up to `end`."""

    pages: Pages
    start: int
    end: int


def tables(runs: Sequence[Run]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """A step's tiles, and the addresses of its pages. The caller keeps those alive."""
    tiles: list[Tile] = []
    addresses: list[int] = []
    token = 0
    for pages, start, end in runs:
        if end - start == 1 and start >= SEGMENT:
            segments = range(start // SEGMENT + 1)
            tiles += (Tile(token, 1, start, len(addresses), segment) for segment in segments)
        else:
            tiles += (
                Tile(token + first - start, min(end - first, TILE), first, len(addresses), WHOLE)
                for first in range(start, end, TILE)
            )
        addresses += map(address, pages.pages)
        token += end - start
    return np.array(tiles, np.int64).reshape(-1, len(Tile._fields)), np.array(addresses, np.int64)
