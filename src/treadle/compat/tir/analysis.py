"""`tvm.tir.analysis`."""

from treadle.analysis import (
    assert_pure_function,
    get_block_access_region,
    get_block_read_write_region,
    is_pure_function,
    verify_ssa,
    verify_well_formed,
)
from treadle.ir.structural import structural_equal as expr_deep_equal

from .._modules import lazy

__getattr__ = lazy(__name__)
