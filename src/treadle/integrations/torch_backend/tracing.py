"""Has AOTAutograd turn one of Dynamo's graphs into ATen operators, with its gradients' graph."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import RestartAnalysis
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import GlobalStateSource
from torch._functorch import config as functorch_config
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext
from torch.fx.graph import _BoxedCodeGen

from treadle.frontend.torch.aliases import EagerAliases
from treadle.frontend.torch.signature import symbolic_axes
from treadle.frontend.torch.survey import decompositions, tensor_problems
from treadle.integrations.torch_backend import wrappers
from treadle.integrations.torch_backend.options import Options
from treadle.integrations.torch_backend.partition import partitioned
from treadle.integrations.torch_backend.writes import write_in_place

_log = logging.getLogger("treadle.torch")

_MAKE_COMPLEX = torch.ops.aten.complex.default, torch.ops.aten.polar.default
"""Their decompositions write to the result, which a traced graph may not do."""


def compile_graph(
    module: fx.GraphModule, examples: Sequence[Any], options: Options
) -> Callable[..., Any]:
    install_guard(GlobalStateSource().make_guard(GuardBuilder.DUAL_LEVEL))
    if torch.autograd.forward_ad._current_level >= 0:  # compiled code would drop the tangents
        return module.forward  # type: ignore[no-any-return]
    compiler = _Compiler(module, examples, options)
    trace = aot_autograd(
        inference_compiler=compiler.inference,
        fw_compiler=compiler.forward,
        bw_compiler=lambda graph, _: compiler.backward(graph),
        partition_fn=compiler.split,
        decompositions=_decompositions(),
        keep_inference_input_mutations=True,
    )
    try:
        # A graph with donated buffers refuses `retain_graph`.
        with functorch_config.patch(donated_buffer=False), EagerAliases():
            wrapped = trace(module, examples)
    except Exception as error:  # a decomposition or an operator's own rule may raise anything
        if isinstance(error, RestartAnalysis) or options.pipeline is not None:
            raise
        _log.warning("PyTorch runs a whole graph, which it cannot trace for Treadle: %s", error)
        return module.forward  # type: ignore[no-any-return]
    return compiler.unwrapped or wrapped


class _Compiler:
    """What AOTAutograd calls with the graphs that it makes of one of Dynamo's."""

    def __init__(self, module: fx.GraphModule, examples: Sequence[Any], options: Options) -> None:
        self._original, self._types, self._options = module, list(map(type, examples)), options
        self.unwrapped: Callable[..., Any] | None = None
        """The whole function, if it needs none of AOTAutograd's wrappers."""

    def inference(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> _Boxed:
        write_in_place(graph.graph)
        result, meta = self._partitioned(graph), TracingContext.get().fw_metadata
        if wrappers.is_plain(meta, self._types):
            self.unwrapped = wrappers.for_inference(result, meta)
        return _Boxed(lambda: result)

    def split(self, *args: Any, **kwargs: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
        forward, self._backward = min_cut_rematerialization_partition(*args, **kwargs)
        return forward, self._backward

    def forward(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> _Boxed:
        result, meta = self._partitioned(graph), TracingContext.get().fw_metadata
        if wrappers.is_plain(meta, self._types):
            saved = [node.name for node in graph.graph.output_node().args[0][meta.num_outputs :]]
            backward = self._backward, self.backward(self._backward)
            self.unwrapped = wrappers.for_training(self._original, result, saved, *backward, meta)
        return _Boxed(lambda: result)

    def backward(self, graph: fx.GraphModule) -> _Boxed:
        """Dynamo takes no more guards by the time that it is called."""
        return _Boxed(partial(partitioned, graph, self._options, (), may_specialize=False))

    def _partitioned(self, graph: fx.GraphModule) -> fx.GraphModule:
        return partitioned(graph, self._options, _weights(graph), _may_specialize())


class _Boxed:
    """A graph that takes a list and empties it, so that each tensor is freed after its last use."""

    def __init__(self, make: Callable[[], fx.GraphModule]) -> None:
        self._make, self._boxed_call = make, True

    @cached_property
    def _forward(self) -> Callable[[list[Any]], Any]:
        (module := self._make()).graph.set_codegen(_BoxedCodeGen())
        module.recompile()
        return module.forward  # type: ignore[no-any-return]

    def __call__(self, args: list[Any]) -> Any:
        return self._forward(args)


def _weights(graph: fx.GraphModule) -> list[fx.Node]:
    """The parameters and buffers that could be constants."""
    meta, inputs = TracingContext.get().fw_metadata, graph.graph.find_nodes(op="placeholder")
    steady = (inputs[n] for n in meta.static_input_indices if not meta.input_info[n].mutates_data)
    return [node for node in steady if not symbolic_axes(node.meta["val"])]


def _may_specialize() -> bool:
    """Each value takes a graph, and Dynamo gives up on a function that needs too many."""
    graph = torch._guards.CompileContext.current_compile_id()
    return graph is not None and graph.frame_compile_id < torch._dynamo.config.recompile_limit // 2


@cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    """A call that PyTorch will run stays whole, and so keeps its speed and its random numbers."""

    def if_compiled(rule: Callable[..., Any]) -> Callable[..., Any]:
        def decompose(*args: Any, **kwargs: Any) -> Any:
            is_refused = tensor_problems((args, kwargs))
            return NotImplemented if is_refused else rule(*args, **kwargs)

        return decompose

    return {
        op: if_compiled(rule)
        for op, rule in decompositions().items()
        if torch.Tag.nondeterministic_seeded not in op.tags and op not in _MAKE_COMPLEX
    }
