"""PyTorch's internals that have another name in its older releases."""

from __future__ import annotations

from torch._functorch._aot_autograd import runtime_wrappers
from torch.fx.experimental import symbolic_shapes

optimization_hint = getattr(symbolic_shapes, "optimization_hint", None) or symbolic_shapes.hint_int
mark_dynamic = (
    getattr(runtime_wrappers, "mark_dynamo_propagated_dynamic_indices", None)
    or runtime_wrappers.maybe_mark_dynamic_helper
)
