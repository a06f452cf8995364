"""`tvm.ir.instrument` and `tvm.instrument`."""

from treadle.ir.instrument import (
    PassInstrument,
    PassTimingInstrument,
    PrintAfterAll,
    PrintBeforeAll,
    pass_instrument,
)
