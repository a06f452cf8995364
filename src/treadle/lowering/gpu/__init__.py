"""From TensorIR with loops that are bound to threads, to a host function and device functions."""

from treadle.lowering.gpu.pipeline import STEPS, lower_for_gpu
from treadle.lowering.gpu.split import DeviceFunction

__all__ = ["STEPS", "DeviceFunction", "lower_for_gpu"]
