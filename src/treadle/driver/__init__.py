"""Pipelines, `compile` and the cache. `model`, `cache` and `files` import no compiler."""
