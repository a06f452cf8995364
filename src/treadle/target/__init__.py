"""What a machine has, as far as the compiler cares."""

from treadle.target.cpu import Cpu
from treadle.target.gpu import Gpu
from treadle.target.target import Target

__all__ = ["Cpu", "Gpu", "Target"]
