"""A primitive that finishes a reduction's result while that is still at hand."""

from __future__ import annotations

from treadle.schedule.base import primitive
from treadle.schedule.handles import BlockRV
from treadle.schedule.legality import require
from treadle.schedule.placement import Placement


class Epilogues(Placement):
    @primitive
    def fuse_reduction_epilogue(
        self, reduction_block: BlockRV | str, epilogue_block: BlockRV | str
    ) -> None:
        """Fuse a reduction with a block that reads its result.

        One that only adds something to a sum is removed, and the sum starts from that; likewise
        for a product, a minimum or a maximum. Any other, such as a ReLU, has to see the finished
        sum: it moves to just after the reduction's loops.
        """
        reduction, site = self._block(reduction_block), self._block(epilogue_block)
        require(reduction.block.init is not None, "{0} is not a reduction", reduction)
        reason = "{1} does not read the result of {0}"
        require(reduction in site.producers(), reason, reduction, site)
        if self._accepts(lambda: self._merge_into_producer(site, into_init=True)):
            self._merge_into_producer(site, into_init=True)
            return
        outer = min(reduction.reduction_loops, key=lambda s: s.order, default=reduction).loops
        require(bool(outer), "{0} finishes no element before its outermost loop ends", reduction)
        self.reverse_compute_at(epilogue_block, self._loop_rv(outer[-1]))
