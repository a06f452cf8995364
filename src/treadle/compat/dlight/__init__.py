"""`tvm.dlight`."""

from treadle.autoschedule.gpu.dlight import ApplyDefaultSchedule, ScheduleRule

from .._modules import or_left_out
from . import cpu, gpu

__getattr__ = or_left_out(__name__)
