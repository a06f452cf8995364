"""An exported program, as PyTorch runs it one operator at a time."""

from __future__ import annotations

import copy
import operator
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.export import ExportedProgram, ExportGraphSignature
from torch.export.graph_signature import InputKind, OutputKind, OutputSpec, TensorArgument
from torch.utils import _pytree as pytree

from treadle.errors import Error
from treadle.frontend.torch import read_program
from treadle.frontend.torch.program import with_one_name_each
from treadle.frontend.torch.registry import name_of
from treadle.frontend.torch.tensors import as_array, as_tensor
from treadle.inspection.reference import Node, Reference
from treadle.tuning.probes import Feed


class TorchReference(Reference):
    title = "PyTorch"

    def __init__(self, path: Path) -> None:
        self._path, self._program = path, read_program(path)

    def outputs(self, feed: Feed) -> list[Any]:
        values = self._run(self._program, feed)
        results = fx.node.map_arg(_returned(self._program), values.__getitem__)
        return [result for result in results if not isinstance(result, str | None)]

    def nodes(self, feed: Feed) -> tuple[list[Node], list[str]]:
        nodes = []
        for node, value in self._run(self._functional, feed).items():
            if node.op == "call_function":
                maker = node.args[0] if node.target is operator.getitem else node
                reads = [operand.name for operand in node.all_input_nodes]
                nodes.append(Node(maker.name, name_of(maker.target), reads, {node.name: value}))
        return nodes, [n.name for n in _returned(self._functional) if isinstance(n, fx.Node)]

    def cut(self, outputs: Sequence[str]) -> ExportedProgram:
        whole = self._functional
        graph = copy.deepcopy(whole.graph)
        named = {node.name: node for node in graph.nodes}
        graph.output_node().args = (tuple(named[name] for name in outputs),)
        graph.eliminate_dead_code()
        specs = [OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(n), None) for n in outputs]
        root = whole.module_call_graph[0]
        call = replace(root.signature, out_spec=pytree.tree_structure(tuple(outputs)))
        return ExportedProgram(
            whole.graph_module,
            graph,
            ExportGraphSignature(whole.graph_signature.input_specs, specs),
            whole.state_dict,
            whole.range_constraints,
            [replace(root, signature=call)],
            constants=whole.constants,
        )

    @cached_property
    def _functional(self) -> ExportedProgram:
        """No node of it writes to another's result, so each result is what its node made."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # PyTorch's, about its own code
            return with_one_name_each(self._program).run_decompositions({})

    def _run(self, program: ExportedProgram, feed: Feed) -> dict[fx.Node, Any]:
        stored, arguments = {**program.state_dict, **program.constants}, []
        # Each run starts from the initial state, in copies that share whatever memory these do.
        stored |= copy.deepcopy({name: x for name, x in stored.items() if not x.requires_grad})
        inputs = program.graph.find_nodes(op="placeholder")
        for node, spec in zip(inputs, program.graph_signature.input_specs, strict=True):
            if spec.kind != InputKind.USER_INPUT:
                arguments.append(stored[spec.target])
            elif node.name not in feed:
                arguments.append(node.meta.get("val"))
            else:
                tensor = as_tensor(np.array(feed[node.name]))  # a copy, which it may write to
                is_tensor = isinstance(node.meta["val"], torch.Tensor)
                arguments.append(tensor if is_tensor else tensor.item())
        interpreter = fx.Interpreter(program.graph_module, garbage_collect_values=False)
        try:
            with torch.no_grad():
                interpreter.run(*arguments, enable_io_processing=False)
        except Exception as error:  # an operator may raise anything
            raise Error(f"PyTorch cannot run {self._path}: {error}") from None
        values = interpreter.env.items()
        return {node: as_array(x) if isinstance(x, torch.Tensor) else x for node, x in values}


def _returned(program: ExportedProgram) -> list[Any]:
    pairs = zip(
        program.graph.output_node().args[0], program.graph_signature.output_specs, strict=True
    )
    return [result for result, spec in pairs if spec.kind == OutputKind.USER_OUTPUT]
