"""A graph that `torch.fx` traced, by way of an export."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from numbers import Integral
from typing import Any, Literal

import torch
from torch import fx

from treadle import tir
from treadle.dtype import DataType
from treadle.errors import BadTypeError, BadValueError
from treadle.frontend.torch.program import from_exported_program
from treadle.frontend.torch.tensors import torch_dtype
from treadle.frontend.torch.walk import Custom
from treadle.ir.module import IRModule

_EXAMPLE_SIZE = 32
"""Symbolic sizes are traced at multiples of this, which suit most strides and numbers of heads."""


def from_fx(
    model: fx.GraphModule,
    input_info: Sequence[tuple[Sequence[Any], Any]],
    *,
    keep_params_as_input: bool = False,
    unwrap_unit_return_tuple: bool = False,
    no_bind_return_tuple: bool = False,
    custom_convert_map: Custom | None = None,
    default_image_layout: Literal["NCHW", "NHWC"] = "NCHW",
) -> IRModule:
    """As `from_exported_program`. `input_info` has the shape and the dtype of each input.

    An extent is a number, a name or a `tir.Var`. `default_image_layout` is that of the images
    which the model interpolates. The function returns a tuple only if the model does.
    """
    if not isinstance(model, fx.GraphModule):
        raise BadTypeError(f"expected a torch.fx.GraphModule, not {type(model).__name__}")
    if default_image_layout not in ("NCHW", "NHWC"):
        raise BadValueError(f"the layout must be NCHW or NHWC, not {default_image_layout!r}")
    for key in custom_convert_map or ():
        if "." not in str(key) or not isinstance(key, str):
            raise BadValueError(
                f"a converter is named for an overload, as 'relu.default', not {key!r}"
            )
    examples: dict[object, int] = {}

    def example(extent: Any) -> int:
        if isinstance(extent, Integral | tir.IntImm):
            return int(extent)
        return examples.setdefault(extent, _EXAMPLE_SIZE * (len(examples) + 1))

    inputs, varying = [], []
    for shape, dtype in input_info:
        kind = dtype if isinstance(dtype, torch.dtype) else torch_dtype(DataType(dtype))
        inputs.append(torch.empty(list(map(example, shape)), dtype=kind))
        varying.append({i: torch.export.Dim.DYNAMIC for i, n in enumerate(shape) if n in examples})
    model = _interpolating_channels_last(model) if default_image_layout == "NHWC" else model
    try:
        program = torch.export.export(model, tuple(inputs), dynamic_shapes=tuple(varying))
    except Exception as error:  # the model's own code runs here
        raise BadValueError(f"PyTorch cannot export the model for these inputs: {error}") from error
    return from_exported_program(
        program,
        keep_params_as_input=keep_params_as_input,
        unwrap_unit_return_tuple=unwrap_unit_return_tuple or program.call_spec.out_spec.is_leaf(),
        no_bind_return_tuple=no_bind_return_tuple and not program.call_spec.out_spec.is_leaf(),
        custom_convert_map=custom_convert_map,
        extents=[shape for shape, _ in input_info],
    )


def _interpolating_channels_last(model: fx.GraphModule) -> fx.GraphModule:
    def interpolate(images: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        resized = torch.nn.functional.interpolate(images.movedim(-1, 1), *args, **kwargs)
        return resized.movedim(1, -1)

    graph = copy.deepcopy(model.graph)
    for node in graph.find_nodes(op="call_function", target=torch.nn.functional.interpolate):
        node.target = interpolate
    return fx.GraphModule(model, graph)
