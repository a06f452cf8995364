"""An exported program as a module."""

from __future__ import annotations

import copy
import logging
import os
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from treadle.errors import BadTypeError, BadValueError, UnsupportedError
from treadle.frontend.building.refusal import refuse
from treadle.frontend.torch.aliases import EagerAliases, aliasing_composites
from treadle.frontend.torch.conditions import dim_names, require_conditions
from treadle.frontend.torch.function import Returned, as_module, place_of
from treadle.frontend.torch.signature import SYMBOLIC_NUMBERS, Signature, symbolic_axes
from treadle.frontend.torch.survey import decompositions, is_supported, refuse_unsupported
from treadle.frontend.torch.walk import Custom, Graph, calls
from treadle.ir.module import IRModule
from treadle.tir import PrimExpr

_WEIGHTS = InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR
_STATE = OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION
_CAUSE_SHOWN = 200
"""PyTorch's message may hold the whole graph."""


def read_program(path: str | os.PathLike[str]) -> ExportedProgram:
    """A file that `torch.export.save` wrote. It may hold pickles, so it must be trusted."""
    log = logging.getLogger("torch.export")  # which would show a traceback, and then raise too
    was_disabled, log.disabled = log.disabled, True
    try:
        return torch.export.load(path)
    except Exception as error:  # its reader raises whatever it runs into
        raise BadValueError(f"cannot read {path} as an exported program: {error}") from error
    finally:
        log.disabled = was_disabled


def from_exported_program(
    exported_program: ExportedProgram,
    *,
    keep_params_as_input: bool = False,
    unwrap_unit_return_tuple: bool = False,
    no_bind_return_tuple: bool = False,
    custom_convert_map: Custom | None = None,
    run_ep_decomposition: bool = True,
    dims: Mapping[str, int] | None = None,
    extents: Sequence[Sequence[PrimExpr | str]] = (),
) -> IRModule:
    """Convert a program to a module whose function `main` is one dataflow block.

    It takes the tensors among the inputs, flattened, and returns a tuple of the outputs. With
    `keep_params_as_input` the parameters follow the inputs, and their values are the attribute
    `params`. Unless `run_ep_decomposition` is off, an operator that has no converter is decomposed.
    `dims` pins named sizes. `extents` has, for each input, what to call its symbolic extents.
    If the program writes to its inputs, `R.builtin.write_inputs` follows the block. The
    buffers that it changes become its state, which `relax/state.py` describes.
    """
    if not isinstance(program := exported_program, ExportedProgram):
        raise BadTypeError(f"expected a torch.export.ExportedProgram, not {type(program).__name__}")
    graph = Graph(program.graph_module, custom_convert_map or {})
    if run_ep_decomposition and not is_supported(graph):
        program = _decomposed(program, graph)
        graph = Graph(program.graph_module, graph.custom)
    refuse_unsupported(graph)

    placeholders = program.graph.find_nodes(op="placeholder")
    specs = dict(zip(placeholders, program.graph_signature.input_specs, strict=True))
    others = [
        n.name for n, spec in specs.items() if spec.kind not in (*_WEIGHTS, InputKind.USER_INPUT)
    ]
    refuse("the model", {"an input that is an object or an effect": others} if others else {})
    stored = {**program.state_dict, **program.constants}
    weights = {node: stored[spec.target] for node, spec in specs.items() if spec.kind in _WEIGHTS}
    parameters = {node for node, spec in specs.items() if spec.kind == InputKind.PARAMETER}
    inputs = [node for node in placeholders if node not in weights]
    fed = [n for n in inputs if isinstance(n.meta.get("val"), (torch.Tensor, *SYMBOLIC_NUMBERS))]
    signature = Signature(fed, dim_names(program, inputs) | _labels(fed, extents), dims or {})
    returned: Returned = "tensor if one" if unwrap_unit_return_tuple else "tuple"
    return as_module(
        graph,
        signature,
        weights,
        _outputs(program),
        writes=_writes(program, {n.name: n for n in inputs}, OutputKind.USER_INPUT_MUTATION),
        state=_writes(program, {specs[node].target: node for node in weights}, *_STATE),
        names={node: str(specs[node].target) for node in weights},
        kept=parameters if keep_params_as_input else (),
        returned="unbound tuple" if no_bind_return_tuple else returned,
        check=lambda b: require_conditions(b, program, inputs, signature),
    )


def _decomposed(program: ExportedProgram, graph: Graph) -> ExportedProgram:
    """Tracing it again also turns each write to a tensor or a view into a new tensor."""
    aliases = EagerAliases(aliasing_composites(calls(graph.module)))
    try:
        with warnings.catch_warnings(), aliases:
            warnings.simplefilter("ignore", FutureWarning)  # PyTorch's, about its own code
            return with_one_name_each(program).run_decompositions(decompositions(graph))
    except Exception as error:  # a decomposition may raise anything
        try:
            refuse_unsupported(graph)
        except UnsupportedError as listed:
            cause = textwrap.shorten(str(error), _CAUSE_SHOWN)
            raise UnsupportedError(f"{listed}\nPyTorch could not decompose it: {cause}") from error
        raise


def with_one_name_each(program: ExportedProgram) -> ExportedProgram:
    """The program, with each buffer in place of any constant that is the same tensor.

    A model that reaches a buffer by another path, as through transformers' cache, is exported with
    both. PyTorch then cannot trace a write to it.
    """
    stored, specs = {**program.state_dict, **program.constants}, program.graph_signature.input_specs

    def places(kind: InputKind) -> dict[int, object]:
        return {
            k: place_of(stored[spec.target]) for k, spec in enumerate(specs) if spec.kind == kind
        }

    buffers = {place: k for k, place in places(InputKind.BUFFER).items()}
    twins = {k: buffers[x] for k, x in places(InputKind.CONSTANT_TENSOR).items() if x in buffers}
    if not twins:
        return program
    graph, constants = copy.deepcopy(program.graph), dict(program.constants)
    inputs = graph.find_nodes(op="placeholder")
    for constant, buffer in twins.items():
        inputs[constant].replace_all_uses_with(inputs[buffer])
        constants[specs[constant].target] = torch.empty_like(stored[specs[constant].target])
    parts = program.graph_signature, program.state_dict, program.range_constraints
    options = {"constants": constants, "verifiers": program.verifiers}
    return ExportedProgram(
        program.graph_module, graph, *parts, program.module_call_graph, **options
    )


def _labels(fed: Sequence[fx.Node], extents: Sequence[Sequence[PrimExpr | str]]) -> dict[str, Any]:
    return {
        expr.name: given[axis]
        for node, given in zip(fed, extents, strict=False)
        for axis, expr in symbolic_axes(node.meta["val"]).items()
        if expr.is_Symbol
    }


def _outputs(program: ExportedProgram) -> dict[int, str]:
    """By position in the graph. One that lies in a dict, or in a named field, is named for that."""
    positions = []
    for position, spec in enumerate(program.graph_signature.output_specs):
        if spec.kind == OutputKind.USER_OUTPUT:
            positions.append(position)
        elif spec.kind not in (OutputKind.USER_INPUT_MUTATION, *_STATE):
            raise UnsupportedError(f"the model has an output of the kind {spec.kind.name}")
    results = program.graph.output_node().args[0]
    nested = pytree.tree_unflatten(positions, program.call_spec.out_spec)
    return {
        position: _output_name(path)
        for path, position in pytree.tree_leaves_with_path(nested)
        if not isinstance(results[position], str | None)
    }


def _writes(
    program: ExportedProgram, named: Mapping[str, fx.Node], *kinds: OutputKind
) -> dict[fx.Node, int]:
    """For each node that is written to, the position of the graph's output that it then holds."""
    return {
        named[spec.target]: position
        for position, spec in enumerate(program.graph_signature.output_specs)
        if spec.kind in kinds
    }


def _output_name(path: pytree.KeyPath) -> str:
    if all(isinstance(key, pytree.SequenceKey) for key in path):
        return "output"
    return ".".join(str(key).strip("[].'") for key in path)
