"""The back end of `torch.compile(model, backend="treadle")`.

`tracing.py` has PyTorch turn a graph into ATen operators, and `partition.py` cuts that into parts
that compile and nodes that PyTorch runs. `part.py` builds a part, and `calling.py` calls it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from treadle.integrations.torch_backend.options import Options
from treadle.integrations.torch_backend.tracing import compile_graph


def backend(
    module: fx.GraphModule,
    examples: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str = "default",
) -> Callable[..., Any]:
    return compile_graph(module, examples, Options.read(options or {}, mode))
