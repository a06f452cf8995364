"""Pipelines, `compile` and the cache."""
