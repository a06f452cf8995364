"""A device of CUDA's, through the driver API."""

from treadle.runtime.gpu.cuda.context import open_driver

__all__ = ["open_driver"]
