"""Facts about TensorIR: access regions, dependences and well-formedness."""

from treadle.analysis.access import (
    get_block_access_region,
    get_block_read_write_region,
    with_signature,
)
from treadle.analysis.effects import assert_pure_function, is_pure_function
from treadle.analysis.well_formed import undefined_vars, verify_ssa, verify_well_formed

__all__ = [
    "assert_pure_function",
    "get_block_access_region",
    "get_block_read_write_region",
    "is_pure_function",
    "undefined_vars",
    "verify_ssa",
    "verify_well_formed",
    "with_signature",
]
