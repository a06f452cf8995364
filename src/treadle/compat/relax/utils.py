"""`tvm.relax.utils`."""

from treadle.relax.conversion import to_expr as convert_to_expr
from treadle.relax.substitution import copy_with_new_vars
