"""A device's memory, and the pool that recycles it.

All of a device's work goes through one queue, in order. So a block can be given out again as soon
as Python drops it: what is still queued for its last owner runs before anything of its next.
"""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING, Any, NamedTuple

from treadle.errors import Error

if TYPE_CHECKING:
    from treadle.runtime.gpu.driver import Driver

_LEAST_BYTES = 512
_MOST_LENT_BYTES = 64 << 20
"""How much waits for other streams before the pool waits for them, and takes it back."""


class Block:
    """Memory on a device. `handle` is an address in CUDA, and a buffer in OpenCL."""

    __slots__ = ("driver", "handle")

    def __init__(self, driver: Driver, handle: Any) -> None:
        self.driver, self.handle = driver, handle

    def after_use(self) -> None:
        """Called when work that touches the block has been queued."""

    def lend(self) -> None:
        """Called when a stream that is not the driver's own is about to use the block."""


class Pointer(NamedTuple):
    block: Block
    offset: int = 0

    @property
    def address(self) -> int:
        """Where handles are addresses."""
        return self.block.handle + self.offset  # type: ignore[no-any-return]

    def advanced(self, distance: int) -> Pointer:
        return Pointer(self.block, self.offset + distance)


class _Pooled(Block):
    __slots__ = ("_shelf", "_size")

    def __init__(self, driver: Driver, handle: Any, size: int, shelf: list[Any]) -> None:
        self.driver, self.handle, self._size, self._shelf = driver, handle, size, shelf

    def lend(self) -> None:
        with self.driver:
            self._shelf = self.driver.pool.lent[self._size]

    def __del__(self) -> None:
        self._shelf.append(self.handle)  # no lock and no driver call: this can run anywhere


class Pool:
    """Keeps idle blocks by size. The driver's lock is held around each method."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._idle: defaultdict[int, list[Any]] = defaultdict(list)
        self.lent: defaultdict[int, list[Any]] = defaultdict(list)
        """Dropped, but another library's stream may still be at work on them."""

    def take(self, size: int) -> Block:
        size = _rounded(size)
        shelf = self._idle[size]
        if not shelf and _bytes_in(self.lent) > _MOST_LENT_BYTES:
            self._reclaim()
        return _Pooled(self._driver, shelf.pop() if shelf else self._new(size), size, shelf)

    def _new(self, size: int) -> Any:
        driver = self._driver
        if _bytes_in(self._idle) > driver.total_global_memory // 8:
            self._empty()
        if size <= driver.total_global_memory:
            if (handle := driver.reserve(size)) is not None:
                return handle
            self._empty()
            if (handle := driver.reserve(size)) is not None:
                return handle
        raise Error(
            f"there is not enough memory on {driver.device} for {size:,} more bytes: use smaller "
            "inputs, or drop the tensors and models that are no longer needed"
        )

    def _reclaim(self) -> None:
        # Counted first: a block that another thread drops during the wait is not covered by it.
        counts = {size: len(handles) for size, handles in self.lent.items()}
        self._driver.finish()
        for size, count in counts.items():
            self._idle[size].extend(self.lent[size][:count])
            del self.lent[size][:count]

    def _empty(self) -> None:
        dropped = [shelf.pop() for shelf in self._idle.values() for _ in range(len(shelf))]
        dropped += [shelf.pop() for shelf in self.lent.values() for _ in range(len(shelf))]
        self._driver.finish()
        for handle in dropped:
            self._driver.free(handle)


def _bytes_in(shelves: dict[int, list[Any]]) -> int:
    return sum(size * len(handles) for size, handles in shelves.items())


def _rounded(size: int) -> int:
    """Up by at most an eighth, so that near sizes share their blocks."""
    step = max(1 << size.bit_length() >> 4, _LEAST_BYTES)
    return max(size + -size % step, _LEAST_BYTES)
