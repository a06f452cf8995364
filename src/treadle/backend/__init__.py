"""From a module of kernels and their calls to an executable."""

from treadle.backend.link import link

__all__ = ["link"]
