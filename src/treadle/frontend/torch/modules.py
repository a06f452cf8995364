"""A module and some example inputs, as an exported program."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.utils._pytree import tree_map_only

from treadle.errors import UnsupportedError
from treadle.frontend.torch.tensors import as_tensor


def export(module: torch.nn.Module, examples: Any) -> ExportedProgram:
    """`examples` is one argument, a tuple or a list of them, or a dict of them by name."""
    examples = dict(examples) if isinstance(examples, Mapping) else examples
    examples = tree_map_only((np.ndarray, torch.Tensor), _separate, examples)
    if isinstance(examples, dict):
        args, kwargs = (), examples
    else:
        args, kwargs = tuple(examples) if isinstance(examples, tuple | list) else (examples,), {}
    try:
        return torch.export.export(module, args, kwargs)
    except Exception as error:  # the module's own code runs, and may raise anything
        raise UnsupportedError(
            f"torch.export cannot trace this {type(module).__name__} on the example inputs: {error}"
        ) from error


def _separate(example: np.ndarray | torch.Tensor) -> torch.Tensor:
    """A copy. One tensor that is given twice would be traced as one input."""
    if isinstance(example, np.ndarray):
        return as_tensor(example.copy())
    return example.detach().clone()
