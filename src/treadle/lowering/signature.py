"""How a kernel is called: a pointer for each buffer, then the sizes that its buffers mention."""

from treadle.arith import Facts
from treadle.tir import PrimFunc, Var, variables


def size_parameters(func: PrimFunc) -> list[Var]:
    """The variables in the buffers' shapes, strides and offsets that are not parameters already."""
    buffers = [func.buffer_map[param] for param in func.params if param in func.buffer_map]
    parts = [part for b in buffers for part in (*b.shape, *b.strides, b.elem_offset)]
    explicit = set(func.params)
    return [var for var in variables(*parts) if var not in explicit]


def flat_parameters(func: PrimFunc) -> list[Var]:
    pointers = [func.buffer_map[p].data if p in func.buffer_map else p for p in func.params]
    return pointers + size_parameters(func)


def signature_facts(func: PrimFunc) -> Facts:
    """What holds throughout a function: no extent of an argument is negative."""
    facts = Facts()
    for buffer in func.buffer_map.values():
        for extent in buffer.shape:
            facts.suppose(facts.poly(extent))
    return facts
