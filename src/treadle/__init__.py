"""Treadle compiles deep-learning models to native code."""

from treadle.errors import Error

__version__ = "0.1.0"
__all__ = ["Error"]
