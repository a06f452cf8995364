"""The steps of lowering, in order."""

from treadle.lowering.allocations import place_allocations
from treadle.lowering.blocks import remove_blocks
from treadle.lowering.checking import check_accesses, is_checking, poison_allocations
from treadle.lowering.elementary import expand_elementary
from treadle.lowering.flatten import flatten_buffers
from treadle.lowering.guards import hoist_guards, separate_tails
from treadle.lowering.prefetch import insert_prefetches
from treadle.lowering.reductions import vectorize_reductions
from treadle.lowering.signature import flat_parameters, signature_facts
from treadle.lowering.vectorize import vectorize_loops
from treadle.tir import PrimFunc


def lower(func: PrimFunc) -> PrimFunc:
    """Give a function that takes pointers and scalars, and has one-dimensional buffers only.

    Its loops are serial, parallel or unrolled, and its indices are int64.
    """
    facts = signature_facts(func)
    body = remove_blocks(func.body)
    body = place_allocations(body, facts)
    body = hoist_guards(body)
    body = vectorize_reductions(body)
    body = separate_tails(body)
    if is_checking():
        body = poison_allocations(check_accesses(body))
    body = flatten_buffers(body, facts)
    body = insert_prefetches(body)
    body = vectorize_loops(body)
    body = expand_elementary(body)
    return func.replace(params=flat_parameters(func), buffer_map={}, body=body)
