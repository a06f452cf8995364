"""`tvm.tir.analysis`."""

from treadle.analysis import (
    assert_pure_function,
    get_block_access_region,
    get_block_read_write_region,
    is_pure_function,
    undefined_vars,
    verify_ssa,
    verify_well_formed,
)
from treadle.analysis.costs import calculate_allocated_bytes, estimate_tir_flops, find_anchor_block
from treadle.ir.structural import structural_equal as expr_deep_equal
