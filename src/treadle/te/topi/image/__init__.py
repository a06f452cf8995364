"""The lowerings that resample images."""

from treadle.te.topi.image.resizing import Resampling, resize, resize1d, resize2d, resize3d
from treadle.te.topi.image.sampling import grid_sample

__all__ = ["Resampling", "grid_sample", "resize", "resize1d", "resize2d", "resize3d"]
