"""Pipelines, `compile` and the cache."""

from treadle.driver.build import build

__all__ = ["build"]
