"""`tvm.tir.schedule`."""

from treadle.errors import ScheduleError
from treadle.schedule import *

Schedule.get_sblock = Schedule.get_block  # type: ignore[attr-defined]
