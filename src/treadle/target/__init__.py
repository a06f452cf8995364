"""What a machine has, as far as the compiler cares."""

from treadle.target.cpu import Cpu
from treadle.target.target import Target

__all__ = ["Cpu", "Target"]
