"""`tvm.dlight.gpu`."""

from treadle.autoschedule.gpu.dlight import (
    GEMV,
    Fallback,
    LowBatchGEMV,
    Matmul,
    Reduction,
    Transpose,
)

GeneralReduction = RMSNorm = Reduction
