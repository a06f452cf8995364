"""Primitives that find loops and blocks."""

from __future__ import annotations

from treadle.analysis.nest import BlockSite
from treadle.schedule.base import ScheduleBase, query
from treadle.schedule.handles import BlockRV, LoopRV


class Queries(ScheduleBase):
    @query
    def get_loops(self, block: BlockRV | str) -> list[LoopRV]:
        """The loops around a block in its scope, outermost first."""
        return list(map(self._loop_rv, self._block(block, root=True).loops))

    @query
    def get_child_blocks(self, block_or_loop: LoopRV | BlockRV | str) -> list[BlockRV]:
        """The outermost blocks inside a block or a loop."""
        return list(map(self._block_rv, self._site(block_or_loop).blocks))

    @query
    def get_producers(self, block: BlockRV | str) -> list[BlockRV]:
        return list(map(self._block_rv, self._block(block).producers()))

    @query
    def get_consumers(self, block: BlockRV | str) -> list[BlockRV]:
        return list(map(self._block_rv, self._block(block).consumers()))

    @query
    def get_output_blocks(self, scope_block: BlockRV | str) -> list[BlockRV]:
        """The blocks, at any depth inside one, that write a buffer which it does not allocate."""
        scope = self._block(scope_block, root=True)
        inner = (site for site in scope.descendants if isinstance(site, BlockSite))
        return [self._block_rv(s) for s in inner if not all(map(scope.allocates, s.outputs))]
