"""The algorithms and default schedules of a GPU."""

from treadle.autoschedule.gpu.algorithms import ChooseAlgorithms
from treadle.autoschedule.gpu.rules import scheduled

__all__ = ["ChooseAlgorithms", "scheduled"]
