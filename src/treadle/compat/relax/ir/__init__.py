"""`tvm.relax.ir`."""

from treadle.relax.well_formed import WellFormedInstrument
