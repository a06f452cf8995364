"""Has AOTAutograd turn one of Dynamo's graphs into ATen operators, with its gradients' graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.schemas import PlainTensorMeta
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext
from torch.fx.graph import _BoxedCodeGen

from treadle.frontend.torch.aliases import EagerAliases
from treadle.frontend.torch.signature import symbolic_axes
from treadle.frontend.torch.survey import decompositions, tensor_problems
from treadle.integrations.torch_backend.options import Options
from treadle.integrations.torch_backend.partition import is_all_compiled, partitioned


def compile_graph(
    module: fx.GraphModule, examples: Sequence[Any], options: Options
) -> Callable[..., Any]:
    """AOTAutograd's wrappers cost as much as a small model, so they go where they do nothing."""
    unwrapped = []

    def forward(graph: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        return _boxed(partitioned(graph, options, _weights(graph), _may_specialize()))

    def inference(graph: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        result = partitioned(graph, options, _weights(graph), _may_specialize())
        if len(inputs) == len(examples) and is_all_compiled(result) and _needs_no_wrappers(inputs):
            unwrapped.append(result.forward)
            return make_boxed_func(result.forward)
        return _boxed(result)

    def backward(graph: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        """It is compiled at the first `backward()`, when Dynamo takes no more guards."""
        return _boxed(partitioned(graph, replace(options, quantize=None), (), may_specialize=False))

    trace = aot_autograd(
        fw_compiler=forward,
        bw_compiler=backward,
        inference_compiler=inference,
        partition_fn=min_cut_rematerialization_partition,
        decompositions=_decompositions(),
    )
    with EagerAliases():
        wrapped = trace(module, examples)
    is_plain = all(type(x) in _PLAIN_TYPES for x in examples)
    return unwrapped[0] if unwrapped and is_plain else wrapped  # type: ignore[no-any-return]


_PLAIN_TYPES = torch.Tensor, torch.nn.Parameter, torch.SymInt


def _boxed(module: fx.GraphModule) -> Callable[[list[Any]], Any]:
    """It takes a list and empties it, so that each tensor is freed after its last use."""
    module.graph.set_codegen(_BoxedCodeGen())
    module.recompile()

    def call(args: list[Any]) -> Any:
        return module.forward(args)

    call._boxed_call = True  # type: ignore[attr-defined]
    return call


def _needs_no_wrappers(inputs: Sequence[Any]) -> bool:
    """Whether the graph that is being compiled only gives new tensors for its inputs."""
    meta = TracingContext.get().fw_metadata
    tensors = *meta.subclass_inp_meta, *meta.subclass_fw_graph_out_meta
    return (
        not (meta.num_mutated_inp_runtime_indices or meta.num_outputs_aliased or meta.tokens)
        and not meta.dynamic_outputs
        and meta.grad_enabled_mutation is None
        and all(isinstance(x, PlainTensorMeta) for x in tensors)
    )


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
        if torch.Tag.nondeterministic_seeded not in op.tags
    }
