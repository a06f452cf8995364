"""`tvm.dlight`."""

from treadle.autoschedule.gpu.dlight import ApplyDefaultSchedule, ScheduleRule

from . import cpu, gpu
