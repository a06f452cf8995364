"""What an export says of its sizes: their names, their ranges, and the guards of its tracing."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from treadle import tir
from treadle.errors import UnsupportedError
from treadle.frontend.building.builder import Builder
from treadle.frontend.torch.formulas import read_formula
from treadle.frontend.torch.signature import Signature

_OF_STORAGE = ".stride()", ".storage_offset()"
_LEAST_CHECKED = 3
"""PyTorch gives a size the least value 2 unless it is told another, and lets 0 and 1 pass."""


def _spellings(program: ExportedProgram, inputs: Sequence[fx.Node]) -> Iterator[tuple[str, Any]]:
    """Each size of the inputs, under every name that PyTorch's tracers have for it."""
    args, kwargs = pytree.tree_unflatten(list(inputs), program.call_spec.in_spec)
    names = program.module_call_graph[0].signature.forward_arg_names or ()
    arguments = dict(zip(names, args, strict=False)) | kwargs
    for path, node in pytree.tree_leaves_with_path(arguments):
        source = f"L{pytree.keystr(path)}"
        starred = re.sub(r"^L\['(\w+)_(\d+)'\]", r"L['\1'][\2]", source)
        for name in source, starred, f"L['flat_args'][{inputs.index(node)}]":
            if isinstance(traced := node.meta.get("val"), torch.Tensor):
                yield from ((f"{name}.size()[{axis}]", n) for axis, n in enumerate(traced.shape))
            elif isinstance(traced, int | torch.SymInt):
                yield name, traced


def dim_names(program: ExportedProgram, inputs: Sequence[fx.Node]) -> dict[str, str]:
    """The name of each symbol's `Dim`. A program that was read from a file has none."""
    names: dict[str, str] = {}
    for source, size in _spellings(program, inputs):
        if isinstance(size, torch.SymInt) and len(size.node.expr.free_symbols) == 1:
            given = size.node.shape_env.source_name_to_debug_name.get(source, "")
            if root := re.search(r"[^\W\d]\w*", given):  # a derived `Dim` is such as "2*half"
                names.setdefault(next(iter(size.node.expr.free_symbols)).name, root[0])
    return names


def require_conditions(
    b: Builder, program: ExportedProgram, inputs: Sequence[fx.Node], signature: Signature
) -> None:
    """Refuse sizes for which the trace may not hold, and build the rest knowing that it does."""

    def require(condition: Any, rule: str, *numbers: tir.PrimExpr) -> None:
        b.require(tir.convert(condition), rule, *numbers)
        b.facts.assume(tir.convert(condition))

    for symbol, bounds in program.range_constraints.items():
        if (size := signature.symbols.get(str(symbol))) is not None:
            title = f"the size {size.name}" if isinstance(size, tir.Var) else "a size"
            if bounds.lower >= _LEAST_CHECKED:
                rule = f"{title} was exported to be at least {bounds.lower}, but is %d"
                require(size >= int(bounds.lower), rule, size)
            if bounds.upper.is_Integer and bounds.upper < 2**62:
                rule = f"{title} was exported to be at most {bounds.upper}, but is %d"
                require(size <= int(bounds.upper), rule, size)
    sizes = {source: tir.index(signature.number(n)) for source, n in _spellings(program, inputs)}
    for guard in program._guards_code:
        if not any(method in guard for method in _OF_STORAGE):
            try:
                condition = read_formula(b, guard, sizes)
            except UnsupportedError as error:
                warnings.warn(f"a condition of the export is not checked: {error}", stacklevel=2)
            else:
                require(condition, f"the model was exported for {guard}".replace("%", "mod"))
