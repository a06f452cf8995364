"""`tvm.topi`: tensor operations written as tensor expressions."""

from treadle.te.topi import *

from .._modules import ALIASES, lazy, left_out

del image, nn  # noqa: F821  (TVM's modules of these names hold more than ours)

globals().update(
    left_out(
        __name__,
        "ceil_log2 dft expand_like fixed_point_multiply fixed_point_multiply_per_axis "
        "matrix_set_diag sequence_mask sliding_window sparse_reshape sparse_to_dense stft "
        "strided_set unravel_index",
    )
)

ALIASES[f"{__name__}.vision"] = "treadle.te.topi.vision"
__getattr__ = lazy(
    __name__,
    "broadcast einsum index_put math reduction scan scatter scatter_elements searchsorted "
    "slice_scatter sort tensor transform unique",
)
