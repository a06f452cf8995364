"""PyTorch models as Relax functions. Importing this package imports `torch`."""

from treadle.frontend.torch.program import from_exported_program, read_program
from treadle.frontend.torch.traced import from_fx

__all__ = ["from_exported_program", "from_fx", "read_program"]
