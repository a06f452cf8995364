"""`tvm.arith`."""

from treadle.arith.tvm_api.analyzer import (
    Analyzer,
    ConstIntBound,
    Extension,
    ModularSet,
    ProofStrength,
)
from treadle.arith.tvm_api.int_set import (
    IntSet,
    estimate_region_lower_bound,
    estimate_region_strict_bound,
    estimate_region_upper_bound,
    neg_inf,
    pos_inf,
    union_lower_bound,
)
from treadle.arith.tvm_api.iter_map import (
    IterMapExpr,
    IterMapLevel,
    IterMark,
    IterSplitExpr,
    IterSumExpr,
    detect_iter_map,
)
from treadle.arith.tvm_api.iter_sums import (
    inverse_affine_iter_map,
    iter_map_simplify,
    normalize_iter_map_to_expr,
    normalize_to_iter_sum,
    subspace_divide,
)
from treadle.arith.tvm_api.linear import deduce_bound, detect_clip_bound, detect_linear_equation

IntervalSet = IntSet
