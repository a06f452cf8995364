"""`tvm.relax.ir`."""

from treadle.relax.well_formed import WellFormedInstrument

from ..._modules import lazy

__getattr__ = lazy(__name__, "instrument")
