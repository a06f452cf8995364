"""From TensorIR's blocks and buffers to flat loops over vectors."""

from treadle.lowering.pipeline import lower
from treadle.lowering.signature import size_parameters

__all__ = ["lower", "size_parameters"]
