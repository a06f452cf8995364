"""All that a target decides: algorithms, layouts, weight packing and default schedules."""

from treadle.autoschedule.algorithms import ChooseAlgorithms
from treadle.autoschedule.layouts import ChannelsLast
from treadle.autoschedule.rules import ApplyDefaultSchedules

__all__ = ["ApplyDefaultSchedules", "ChannelsLast", "ChooseAlgorithms"]
