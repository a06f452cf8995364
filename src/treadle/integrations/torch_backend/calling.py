"""Calls a compiled part on PyTorch's tensors.

For a small model this is most of the time. So a part that is one stretch on the CPU gets the
tensors' addresses, with no array made of any, and one call of PyTorch's checks all the weights.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import compress
from typing import Any, cast

import numpy as np
import torch
from torch import fx
from torch._C._dynamo.guards import TensorGuards, _empty_strided_cpu

from treadle.errors import BadValueError
from treadle.frontend.torch.tensors import as_array, as_tensor
from treadle.integrations.torch_backend.layouts import (
    dense_strides,
    inverse,
    is_permuted,
    memory_order,
)
from treadle.integrations.torch_backend.subgraph import Subgraph
from treadle.runtime.executable import Executable
from treadle.runtime.model import ENTRY
from treadle.runtime.stretch import REMEMBERED_PLANS, NativeFunction
from treadle.runtime.tensor import address

Call = Callable[[Sequence[Any]], Sequence[torch.Tensor]]
"""From a value for each of a subgraph's inputs to a new tensor for each of its outputs."""

_data_ptr = torch.Tensor.data_ptr
_workspaces: list[Any] = []
"""Parts run one after another, so they share their arenas."""


def caller(
    executable: Executable, subgraph: Subgraph, packed: Sequence[Any], is_passed: Sequence[bool]
) -> Call:
    """The function takes the arrays `packed`, then each of the parameters that `is_passed`."""
    stretch = executable.routine(ENTRY).sole_stretch
    if stretch is None or executable.device_code or not _is_on_host(subgraph):
        return partial(_through_arrays, executable.function(ENTRY), subgraph, packed, is_passed)
    native = cast(NativeFunction, executable.interpreter.natives[stretch])
    native.memory.idle = _workspaces
    return _ByAddress(native, subgraph, packed, is_passed).call


def _is_on_host(subgraph: Subgraph) -> bool:
    """Whether it takes and gives only integers, and tensors on the CPU."""
    traced = (node.meta["val"] for node in (*subgraph.params, *subgraph.outputs))
    return all(isinstance(x, torch.SymInt) or getattr(x, "is_cpu", False) for x in traced)


class Layout:
    """How compiled code takes or gives a tensor."""

    def __init__(self, node: fx.Node) -> None:
        traced = node.meta["val"]
        self.dtype, self.device, self.order = traced.dtype, traced.device, memory_order(traced)
        self._is_permuted = is_permuted(self.order)

    def stored(self, x: torch.Tensor) -> torch.Tensor:
        """Contiguous, with its axes in the order of memory. It is a copy only if need be."""
        if x.dtype is not self.dtype or x.is_cpu != (self.device.type == "cpu"):
            raise BadValueError(f"a tensor of {x.dtype} on {x.device} is not as PyTorch traced it")
        x = x.permute(self.order) if self._is_permuted else x
        if x.is_contiguous() and not (x.is_neg() or x._is_zerotensor()):
            return x
        return torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(x.detach())

    def as_traced(self, x: torch.Tensor) -> torch.Tensor:
        """Dense, with the strides that the code which reads it was traced for."""
        return self.stored(x).permute(inverse(self.order)) if self._is_permuted else self.stored(x)

    def allocation(self, stored: Sequence[int]) -> tuple[Any, ...]:
        """The shape, the strides and the dtype of a result that is stored in this shape."""
        shape = tuple(stored[axis] for axis in inverse(self.order))
        return shape, dense_strides(shape, self.order), self.dtype


class _ByAddress:
    def __init__(
        self,
        native: NativeFunction,
        subgraph: Subgraph,
        packed: Sequence[Any],
        is_passed: Sequence[bool],
    ) -> None:
        self._native, self._packed = native, packed
        self._packed_addresses = list(map(address, packed))
        self._is_passed = None if all(is_passed) else is_passed
        self._fixed = list(map(Layout, compress(subgraph.fixed, is_passed)))
        self._varying = list(map(Layout, subgraph.varying))
        self._outputs = list(map(Layout, subgraph.outputs))
        self._count, self._numbers = len(self._fixed), len(subgraph.numbers)
        self._shapes = [spec.shape for spec in native.stretch.inputs[: len(packed) + self._count]]
        self._are_as_before: Callable[..., bool] = lambda *fixed: False
        self._plan = lru_cache(REMEMBERED_PLANS)(self._planned)

    def call(self, args: Sequence[Any]) -> Sequence[torch.Tensor]:
        if self._is_passed:
            args = tuple(compress(args, self._is_passed))
        tensors, words = args[: (position := self._count)], []
        if not self._are_as_before(*tensors):
            tensors = self._admitted(tensors)
        for layout in self._varying:
            tensors += (x := layout.stored(args[position]),)  # type: ignore[operator]
            words.append(x.shape)
            position += 1
        if self._numbers:
            words += zip(args[position : position + self._numbers])
        plan, allocations = self._plan(*words)
        addresses, results = [*self._packed_addresses, *map(_data_ptr, tensors)], []
        for allocation in allocations:
            results.append(result := _empty_strided_cpu(*allocation))
            addresses.append(result.data_ptr())
        self._native.launch(plan, addresses)
        return results

    def _planned(self, *words: tuple[int, ...]) -> tuple[Any, list[tuple[Any, ...]]]:
        plan = self._native.plan(*self._shapes, *map(tuple, words))
        return plan, list(map(Layout.allocation, self._outputs, plan.shapes))

    def _admitted(self, tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        """Check the fixed tensors one by one. If none needs a copy, any like them will pass."""
        stored = tuple(map(Layout.stored, self._fixed, tensors))
        if [x.shape for x in stored] != self._shapes[len(self._packed) :]:
            raise BadValueError("a tensor does not have the shape that PyTorch traced")
        if all(x.data_ptr() == y.data_ptr() for x, y in zip(tensors, stored, strict=True)):
            self._are_as_before = TensorGuards(
                *tensors,
                dynamic_dims_sizes=[list(x.shape) for x in tensors],
                dynamic_dims_strides=[list(x.stride()) for x in tensors],
            ).check
        return stored


def _through_arrays(
    function: Callable[[Sequence[Any]], Sequence[Any]],
    subgraph: Subgraph,
    packed: Sequence[Any],
    is_passed: Sequence[bool],
    args: Sequence[Any],
) -> Sequence[torch.Tensor]:
    inputs = map(_input, compress(subgraph.params, is_passed), compress(args, is_passed))
    return list(map(_result, subgraph.outputs, function([*packed, *inputs])))


def _input(node: fx.Node, value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        stored = Layout(node).stored(value)
        return stored if stored.is_cuda else as_array(stored)
    return np.array(value) if isinstance(value, float) else value


def _result(node: fx.Node, value: Any) -> torch.Tensor:
    layout = Layout(node)
    made = as_tensor(value) if isinstance(value, np.ndarray) else torch.from_dlpack(value)
    return made.to(layout.device).permute(inverse(layout.order)).detach()
