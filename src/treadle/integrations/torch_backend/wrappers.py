"""Stands in for AOTAutograd's wrappers around a graph that only makes new tensors of its inputs.

Those wrappers replay writes, aliases and tensor subclasses. They take as long as a small model
does, and refuse to take the gradient of a gradient.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._functorch._aot_autograd.schemas import PlainTensorMeta, ViewAndMutationMeta

from treadle.errors import BadValueError
from treadle.integrations.torch_backend.calling import Layout
from treadle.integrations.torch_backend.renamed import mark_dynamic

_PLAIN_TYPES = {torch.Tensor, torch.nn.Parameter, torch.SymInt}


def is_plain(meta: ViewAndMutationMeta, types: Sequence[type]) -> bool:
    """Whether a graph takes inputs of these types as they are, and only makes new results."""
    tensors = *meta.subclass_inp_meta, *meta.subclass_fw_graph_out_meta
    return (
        len(meta.input_info) == len(types)
        and _PLAIN_TYPES.issuperset(types)
        and all(isinstance(x, PlainTensorMeta) for x in tensors)
        and not any(x.mutates_data or x.mutates_metadata for x in meta.input_info)
        and not (meta.num_outputs_aliased or meta.num_intermediate_bases or meta.tokens)
        and meta.grad_enabled_mutation is None
    )


def _operators(module: fx.GraphModule) -> list[Any]:
    """Those that a partitioned graph leaves to PyTorch."""
    return [x.target for x in module.graph.nodes if isinstance(x.target, torch._ops.OperatorBase)]


def _marking(module: fx.GraphModule, meta: ViewAndMutationMeta) -> Callable[..., Any]:
    """Tell Dynamo which extents of the results are symbolic, which spares it a graph later on."""
    output = module.graph.output_node()
    with module.graph.inserting_before(output):
        for node, info in zip(output.args[0], meta.output_info, strict=False):
            if info.dynamic_dims:
                module.graph.call_function(_mark, (node, *info.dynamic_dims))
    module.recompile()
    return module.forward  # type: ignore[no-any-return]


def _mark(result: torch.Tensor, *axes: int) -> None:
    mark_dynamic(result, set(axes))


def for_inference(module: fx.GraphModule, meta: ViewAndMutationMeta) -> Callable[..., Any] | None:
    """None if PyTorch runs an operator, for which it must turn gradients and autocast off."""
    return None if _operators(module) else _marking(module, meta)


def for_training(
    original: fx.GraphModule,
    forward: fx.GraphModule,
    saved: Sequence[str],
    backward: fx.GraphModule,
    compiled_backward: Callable[[list[Any]], Any],
    meta: ViewAndMutationMeta,
) -> Callable[..., Any] | None:
    """None for a graph that is not simple enough.

    `forward` is partitioned, and gives the results of Dynamo's graph, the `original`. The values
    that follow those are `saved` under these names, by which `backward` takes them.
    """
    count, results = meta.num_outputs, forward.graph.output_node().args[0]
    inputs = backward.graph.find_nodes(op="placeholder")
    kept, tangents = inputs[: len(saved)], inputs[len(saved) :]
    wanted = [n for n, info in enumerate(meta.output_info) if info.requires_grad]
    gradients = zip(meta.input_info, backward.graph.output_node().args[0], strict=False)
    if (
        torch._C._is_any_autocast_enabled()
        or list(original.children())  # such as a user's rule for a gradient
        or not all(map(_is_repeatable, _operators(forward)))
        or not all(map(_is_from_part, results[:count]))
        or {node.name for node in kept} != set(saved)
        or len(tangents) != len(wanted)
        or any(info.requires_grad and gradient is None for info, gradient in gradients)
    ):
        return None
    places = {count + saved.index(node.name): node.meta["val"] for node in kept}
    tensors = [n for n, traced in places.items() if isinstance(traced, torch.Tensor)]
    numbers = [n for n in places if n not in tensors]  # which `backward` takes first
    constant = [n for n in range(count) if n not in wanted]
    run, layouts = _marking(forward, meta), dict(zip(wanted, map(Layout, tangents), strict=True))

    class Compiled(torch.autograd.Function):  # type: ignore[misc]
        @staticmethod
        def forward(ctx: Any, *args: Any) -> Any:
            values = run(*args)
            ctx.save_for_backward(*[values[n] for n in tensors])
            ctx.numbers, ctx.args, ctx.versions = (
                [values[n] for n in numbers],
                args,
                _versions(args),
            )
            if constant:
                ctx.mark_non_differentiable(*[values[n] for n in constant])
            return tuple(values[:count])

        @staticmethod
        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def backward(ctx: Any, *given: torch.Tensor) -> Any:
            args = [*ctx.numbers, *ctx.saved_tensors]
            with torch._C._DisableAutocast():
                if torch.is_grad_enabled():
                    return _differentiable(original, ctx, {n: given[n] for n in wanted})
                if not torch._C._autograd._get_current_graph_task_keep_graph():
                    del ctx.args
                    ctx.maybe_clear_saved_tensors()
                args += (layout.as_traced(given[n]) for n, layout in layouts.items())
                return tuple(compiled_backward(args))

    return Compiled.apply  # type: ignore[no-any-return]


def _versions(args: Sequence[Any]) -> list[int]:
    return [x._version for x in args if type(x) is not int and not x.is_inference()]


def _is_repeatable(op: Any) -> bool:
    is_aten = isinstance(op, torch._ops.OpOverload) and op.namespace == "aten"
    return is_aten and torch.Tag.nondeterministic_seeded not in op.tags


def _is_from_part(node: Any) -> bool:
    is_field = isinstance(node, fx.Node) and node.target is operator.getitem
    return is_field and not isinstance(node.args[0].target, torch._ops.OperatorBase)


def _differentiable(
    graph: fx.GraphModule, ctx: Any, tangents: Mapping[int, torch.Tensor]
) -> tuple[torch.Tensor | None, ...]:
    """The gradients for `create_graph=True`, for which eager PyTorch repeats the forward pass."""
    if _versions(args := ctx.args) != ctx.versions:
        raise BadValueError("`create_graph` needs an input that has since been changed in place")
    # A view of each input keeps apart the gradients of two that depend on each other.
    own = {n: x.view_as(x) for n, x in enumerate(args) if getattr(x, "requires_grad", False)}
    results = graph(*(own.get(n, x) for n, x in enumerate(args)))
    ends = [results[n] for n in tangents], [*own.values()], [*tangents.values()]
    found = torch.autograd.grad(*ends, create_graph=True, allow_unused=True)
    return tuple(map(dict(zip(own, found, strict=True)).get, range(len(args))))
