"""`tvm.tir.schedule`."""

from treadle.errors import ScheduleError
from treadle.schedule import *

from ..._modules import lazy

__getattr__ = lazy(__name__, "block_scope instruction schedule state trace")
