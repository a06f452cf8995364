"""PyTorch's internals that have another name in 2.10 and 2.11."""

from __future__ import annotations

from typing import Any

from torch._functorch._aot_autograd import runtime_wrappers
from torch.fx.experimental import symbolic_shapes


def _required_hint(size: Any, fallback: int) -> Any:
    return size if isinstance(size, int) else size.node.require_hint(fallback)


optimization_hint = getattr(symbolic_shapes, "optimization_hint", _required_hint)
mark_dynamic = (
    getattr(runtime_wrappers, "mark_dynamo_propagated_dynamic_indices", None)
    or runtime_wrappers.maybe_mark_dynamic_helper
)
