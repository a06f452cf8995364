"""The order in which a traced tensor's axes lie in memory, which compiled code keeps.

These go by the sizes of the example, since to compare symbols would add to PyTorch's guards.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from treadle.integrations.torch_backend.renamed import optimization_hint

_UNKNOWN_SIZE = 1 << 10
"""Stands for a size that comes from data."""


def _example(size: Any) -> int:
    return optimization_hint(size, _UNKNOWN_SIZE)  # type: ignore[no-any-return]


def example_bytes(traced: torch.Tensor) -> int:
    return math.prod(map(_example, traced.shape), start=int(traced.itemsize))


def memory_order(traced: torch.Tensor) -> tuple[int, ...]:
    """From the outermost axis to the innermost."""
    sizes, strides = list(map(_example, traced.shape)), list(map(_example, traced.stride()))
    axes = range(traced.ndim)
    if 0 in strides or tuple(strides) == dense_strides(sizes, axes):
        return tuple(axes)
    return tuple(sorted(axes, key=lambda axis: (-strides[axis], sizes[axis] == 1)))


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    inner = {axis: order[position + 1 :] for position, axis in enumerate(order)}
    return tuple(math.prod(max(shape[k], 1) for k in inner[axis]) for axis in range(len(shape)))


def is_dense(traced: torch.Tensor) -> bool:
    """Whether its elements fill its storage from the start, with no gap and no overlap."""
    sizes, strides = list(map(_example, traced.shape)), map(_example, traced.stride())
    triples = zip(sizes, strides, dense_strides(sizes, memory_order(traced)), strict=True)
    has_no_gap = all(size == 1 or own == dense for size, own, dense in triples)
    return has_no_gap and not _example(traced.storage_offset())


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def is_permuted(order: Sequence[int]) -> bool:
    return list(order) != sorted(order)
