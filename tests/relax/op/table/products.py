"""Matrix products."""

import numpy as np

from table import bound, case, ints
from treadle.relax import op

for a, b in [
    ((7, 19), (19, 33)),
    ((5,), (5,)),
    ((5,), (2, 5, 3)),
    ((2, 3, 5), (5,)),
    ((2, 1, 3, 5), (4, 5, 1)),
    ((2, 0), (0, 3)),
    ((0, 2), (2, 3)),
]:
    case(f"matmul-{a}-{b}", op.matmul, np.matmul, a, b)
BYTES = ints(-128, 127, 3, 9, dtype="int8"), ints(-128, 127, 9, 4, dtype="int8")
case("matmul-wider", bound(op.matmul, "int32"), lambda a, b: np.int64(a) @ b, *BYTES)
case("linear", op.linear, lambda x, w, b: x @ w.T + b, (2, 3, 9), (17, 9), (17,))
