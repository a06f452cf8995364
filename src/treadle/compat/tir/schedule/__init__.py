"""`tvm.tir.schedule`."""

from treadle.errors import ScheduleError
from treadle.schedule import *

from ..._modules import lazy

Schedule.get_sblock = Schedule.get_block  # type: ignore[attr-defined]
__getattr__ = lazy(__name__, "block_scope instruction schedule state trace")
