"""`tvm.tir.schedule.analysis`."""

from treadle import tir
from treadle.ir.traversal import find
from treadle.schedule import BlockRV, Schedule


def has_block(sch: Schedule, block_name: str) -> bool:
    func = sch.mod[sch.func_working_on or "main"]
    return any(block.name_hint == block_name for block in find(tir.Block, func))


def is_output_block(sch: Schedule, block: BlockRV) -> bool:
    params = [b for func in find(tir.PrimFunc, sch.mod) for b in func.buffer_map.values()]
    return any(region.buffer in params for region in sch.get(block).writes)
