"""One compiled part of a graph. It is built at its first call, when its weights are at hand."""

from __future__ import annotations

import logging
import threading
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from treadle.driver.model import compile
from treadle.frontend.torch.tensors import as_array
from treadle.integrations.torch_backend.calling import Call, Layout, caller
from treadle.integrations.torch_backend.options import Options
from treadle.integrations.torch_backend.sharing import Array, shared, with_weights
from treadle.integrations.torch_backend.subgraph import Subgraph
from treadle.integrations.torch_backend.weights import Frozen, Quantized
from treadle.ir.traversal import find
from treadle.relax.expr import Constant
from treadle.runtime import store
from treadle.runtime.executable import Executable
from treadle.runtime.model import ENTRY
from treadle.runtime.threads import num_threads
from treadle.target import Cpu, Gpu, Target

_log = logging.getLogger("treadle.torch")
_CACHED_BYTES = 4 << 20
"""With more frozen constants, only a part's kernels are cached, since each graph has a copy."""


class Part:
    def __init__(self, subgraph: Subgraph, options: Options, weights: Collection[fx.Node]) -> None:
        self.subgraph, self._options = subgraph, options
        mod = subgraph.converted()
        self._mod = mod if options.pipeline is None else options.pipeline(mod)
        self._weights = [n for n, node in enumerate(subgraph.fixed) if node in weights]
        self._run: Call = self._first_run
        self._lock = threading.Lock()

    def call(self, *args: Any) -> Sequence[torch.Tensor]:
        """No input is written to, so PyTorch can repeat a failed call, and raise its own error."""
        try:
            return self._run(args)
        except RuntimeError as error:  # ours, or PyTorch's for a tensor that has no storage
            _log.info("PyTorch repeats a call that failed: %s", error)
        return self._in_pytorch(args)

    def _in_pytorch(self, args: Sequence[Any]) -> Sequence[torch.Tensor]:
        with torch.no_grad(), torch._C._DisableAutocast():
            return self.subgraph.in_pytorch(*args)  # type: ignore[no-any-return]

    def _first_run(self, args: Sequence[Any]) -> Sequence[torch.Tensor]:
        with self._lock:
            if self._run == self._first_run:
                self._run = self._chosen(args)
        return self._run(args)

    def _chosen(self, args: Sequence[Any]) -> Call:
        if self._weights and self._options.quantize:
            return Quantized(self._built, self._weights, is_trusted=self._options.freeze)
        if self._weights and self._options.freeze:
            return Frozen(self._built, self._weights, args)
        return self._built(args, ())

    def _built(self, args: Sequence[Any], frozen: Sequence[int]) -> Call:
        """With the arguments at the positions `frozen` taken to stay as they are."""
        names = [param.name_hint for param in self._mod[ENTRY].params]
        weights = {
            names[n]: as_array(Layout(self.subgraph.fixed[n]).stored(args[n])) for n in frozen
        }
        try:
            executable, panels = self._compiled(weights)
            taken = executable.routine(ENTRY).parameters
            is_passed = [name in taken or name not in weights for name in names]
            return caller(executable, self.subgraph, panels, is_passed)
        except Exception as error:  # even a bug in the compiler must not stop the program
            _log.warning("PyTorch runs a part of the graph that Treadle cannot compile: %s", error)
            return self._in_pytorch

    def _compiled(self, weights: Mapping[str, Array]) -> tuple[Executable, list[Array]]:
        options, target = self._options, self._options.target or Target(self._device())
        quantize = options.quantize if weights else None
        cpu = None if quantize or Gpu.of(target) else Cpu.of(target)
        mod, panels = with_weights(self._mod, weights, cpu) if weights else (self._mod, [])
        is_light = sum(x.data.array.nbytes for x in find(Constant, mod[ENTRY])) <= _CACHED_BYTES
        cache = options.cache and (is_light or not weights)
        with store.keeping_kernels(options.cache):
            executable = compile(mod, target=target, quantize=quantize, cache=cache)._executable
        if weights:
            executable = replace(executable, constants=shared(executable.constants))
        if torch.get_num_threads() < num_threads():
            executable = replace(executable, threads=torch.get_num_threads())
        return executable, panels

    def _device(self) -> str:
        nodes = *self.subgraph.inputs, *self.subgraph.nodes
        traced = tree_leaves([node.meta.get("val") for node in nodes])
        return "cuda" if any(getattr(x, "is_cuda", False) for x in traced) else "cpu"
