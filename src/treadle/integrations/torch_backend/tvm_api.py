"""TVM's two functions for `torch.compile`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from treadle.frontend.torch.traced import from_fx
from treadle.integrations.torch_backend.options import Options
from treadle.integrations.torch_backend.tracing import compile_graph
from treadle.ir.module import IRModule
from treadle.ir.transform import Pass
from treadle.runtime.model import ENTRY


def relax_dynamo(pipeline: Pass | None = None) -> Callable[..., Any]:
    """TVM's way to ask for the back end. `pipeline` is applied to each graph before its build."""
    return lambda module, examples: compile_graph(module, examples, Options(pipeline=pipeline))


def dynamo_capture_subgraphs(model: Callable[..., Any], *params: Any, **kwargs: Any) -> IRModule:
    """Call a model, and give each graph that PyTorch finds in it as a function `subgraph_N`.

    Weights are among the parameters, whatever `keep_params_as_input` says.
    """
    kwargs.pop("keep_params_as_input", None)
    captured = []

    def capture(module: fx.GraphModule, examples: Sequence[Any]) -> Any:
        captured.append((module, [(x.shape, x.dtype) for x in examples]))
        return module.forward

    torch.compiler.reset()  # or a graph that was compiled before would be missed
    with torch.no_grad():
        torch.compile(model, backend=capture, dynamic=False)(*params, **kwargs)
    whole = IRModule()
    for number, graph in enumerate(captured):
        mod = from_fx(*graph, unwrap_unit_return_tuple=True)
        names = {var.name_hint: f"{var.name_hint}_{number}" for var in mod.functions}
        whole.update(mod.replace_global_vars(names | {ENTRY: f"subgraph_{number}"}))
    return whole
