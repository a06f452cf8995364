"""Notices when a weight that was packed or quantised has changed, and builds the part again."""

from __future__ import annotations

import ctypes
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from treadle.frontend.torch.tensors import as_array
from treadle.integrations.checksum import checksum
from treadle.integrations.torch_backend.calling import Call

_Build = Callable[[Sequence[Any], Sequence[int]], Call]
"""From the arguments, and the positions of those that are to be constants."""
_Stamp = tuple[Callable[[], Any], int, int | bytes]
"""It differs once a weight has changed. A weak reference to the storage tells the weight from a
later one at the same address. That address follows, and then a version or some of the contents."""
_SAMPLE_BYTES = 256
_fused_steps: dict[int, int] = {}
"""By a weight's address. PyTorch counts no version for the step of a fused optimiser."""


@cache
def _count_fused_steps() -> None:
    def count(optimizer: torch.optim.Optimizer, *arguments: Any) -> None:
        for group in optimizer.param_groups:
            for weight in group["params"] if group.get("fused") else ():
                _fused_steps[weight.data_ptr()] = _fused_steps.get(weight.data_ptr(), 0) + 1

    register_optimizer_step_post_hook(count)


def _reported(weight: torch.Tensor) -> _Stamp:
    """PyTorch counts no versions of an inference tensor, so a sample of it has to serve."""
    storage, start = weakref.ref(weight.untyped_storage()), weight.data_ptr()
    if not weight.is_inference():
        return storage, start, weight._version + _fused_steps.get(start, 0)
    size = min(weight.nbytes, _SAMPLE_BYTES) if weight.is_cpu else 0
    return storage, start, ctypes.string_at(start + (weight.nbytes - size) // 2, size)


def _read(weight: torch.Tensor) -> _Stamp:
    return weakref.ref(weight.untyped_storage()), weight.data_ptr(), checksum(as_array(weight))


class Frozen:
    """A frozen weight that is seen to change is an ordinary input from then on.

    So is a buffer that was made in inference mode, since a model may write to it unseen.
    """

    def __init__(self, build: _Build, weights: Sequence[int], args: Sequence[Any]) -> None:
        _count_fused_steps()
        self._build, self._lock = build, threading.Lock()
        self._freeze(args, [n for n in weights if _is_steady(args[n])])

    def _freeze(self, args: Sequence[Any], frozen: Sequence[int]) -> None:
        self._variant = frozen, [_reported(args[n]) for n in frozen], self._build(args, frozen)

    def __call__(self, args: Sequence[Any]) -> Sequence[torch.Tensor]:
        with self._lock:
            frozen, before, _ = self._variant
            if (stamps := [_reported(args[n]) for n in frozen]) != before:
                triples = zip(frozen, before, stamps, strict=True)
                self._freeze(args, [n for n, old, new in triples if old == new])
            call = self._variant[2]
        return call(args)


def _is_steady(weight: torch.Tensor) -> bool:
    return isinstance(weight, torch.nn.Parameter) or not weight.is_inference()


class Quantized:
    """Instances of a class share a graph, so each set of weights has a variant while it lives.

    PyTorch reports no write through `.data` or NumPy, so every call reads the weights for a
    checksum, unless the user `is_trusted` to make none. An inference tensor is always read.
    """

    def __init__(self, build: _Build, weights: Sequence[int], is_trusted: bool) -> None:
        _count_fused_steps()
        self._build, self._weights, self._is_trusted = build, weights, is_trusted
        self._variants: dict[tuple[int, ...], tuple[list[_Stamp], Call]] = {}
        self._lock = threading.Lock()

    def __call__(self, args: Sequence[Any]) -> Sequence[torch.Tensor]:
        weights = (args[n] for n in self._weights)
        stamps = [
            _reported(x) if self._is_trusted and not x.is_inference() else _read(x) for x in weights
        ]
        key = tuple(start for _, start, _ in stamps)
        with self._lock:
            if key not in self._variants or self._variants[key][0] != stamps:
                self._variants = {
                    other: entry
                    for other, entry in self._variants.items()
                    if other != key and all(storage() is not None for storage, *_ in entry[0])
                }
                self._variants[key] = stamps, self._build(args, self._weights)
            call = self._variants[key][1]
        return call(args)
