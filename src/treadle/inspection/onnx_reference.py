"""An ONNX model, as ONNX Runtime runs it with its own optimisations off."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from treadle.errors import Error, UnsupportedError
from treadle.frontend.onnx import read_model
from treadle.frontend.onnx.ordering import Named, ordered, reads
from treadle.inspection.reference import Node, RoundingReference
from treadle.tuning.probes import Feed

_ONLY_FATAL = 4
"""A level of its log, which would repeat each error that it raises."""
_ROUND_RESULTS = "QuantizeLinear", "DynamicQuantizeLinear", "QLinear", "QGemm"
"""The starts of their names."""
_ROUNDS_OPERAND = "DynamicQuantizeMatMul"
_OWN, _FLOAT = " as computed", onnx.TensorProto.FLOAT


class OnnxReference(RoundingReference):
    title = "ONNX Runtime"

    def __init__(self, path: Path) -> None:
        self._path = path

    def outputs(self, feed: Feed) -> list[Any]:
        return _tensors(self._run(self._path, feed))

    def nodes(self, feed: Feed) -> tuple[list[Node], list[str]]:
        names = [name for _, node in self._nodes for name in node.output if name]
        values = dict(zip(names, self._run(self.cut(names), feed) if names else [], strict=True))
        nodes = [
            Node(name, node.op_type, reads(node), {out: values[out] for out in node.output if out})
            for name, node in self._nodes
        ]
        return nodes, [info.name for info in self._model.graph.output]

    def cut(self, outputs: Sequence[str], given: Mapping[str, np.ndarray] = {}) -> onnx.ModelProto:
        wanted, model = set(outputs), onnx.ModelProto()
        last = max(i for i, (_, node) in enumerate(self._nodes) if wanted.intersection(node.output))
        model.CopyFrom(self._model)
        del model.graph.node[:], model.graph.output[:]
        model.graph.node.extend(node for _, node in self._nodes[: last + 1])
        _detach(model.graph, given)
        for name, x in given.items():
            code = helper.np_dtype_to_tensor_dtype(x.dtype)
            model.graph.input.append(helper.make_tensor_value_info(name, code, x.shape))
        for name in outputs:
            model.graph.output.add(name=name + _OWN if name in given else name)
        return model

    def rounded(self, feed: Feed) -> dict[str, np.ndarray]:
        nodes = [node for _, node in self._nodes]
        operands = {node.input[0] for node in nodes if node.op_type == _ROUNDS_OPERAND}
        names = [
            name
            for node in nodes
            for name in filter(None, node.output)
            if name in operands or node.op_type.startswith(_ROUND_RESULTS)
        ]
        values = zip(names, self._run(self.cut(names), feed) if names else [], strict=True)
        return {name: x for name, x in values if name in operands or x.dtype.kind in "iu"}

    def outputs_with(self, feed: Feed, changed: Mapping[str, np.ndarray]) -> list[Any]:
        model, usual = deepcopy(self._model), self.rounded(feed)
        _detach(graph := model.graph, changed)
        for name, x in changed.items():
            # ONNX Runtime's `Where` lacks some narrow integers, and a float holds them all.
            parts = (f"{name} {part}" for part in ("places", "values", "wide", "mixed"))
            places, values, wide, mixed = parts
            for tensor, array in (places, x != usual[name]), (values, x.astype(np.float32)):
                constant = numpy_helper.from_array(np.asarray(array))
                graph.node.append(helper.make_node("Constant", [], [tensor], value=constant))
            code = helper.np_dtype_to_tensor_dtype(x.dtype)
            graph.node.append(helper.make_node("Cast", [name + _OWN], [wide], to=_FLOAT))
            graph.node.append(helper.make_node("Where", [places, values, wide], [mixed]))
            graph.node.append(helper.make_node("Cast", [mixed], [name], to=code))
        return _tensors(self._run(model, feed))

    @cached_property
    def _model(self) -> onnx.ModelProto:
        return read_model(self._path)

    @cached_property
    def _nodes(self) -> list[Named]:
        graph = self._model.graph
        sparse = (tensor.values for tensor in graph.sparse_initializer)
        given = [*graph.input, *graph.initializer, *sparse]
        return ordered(graph.node, {value.name for value in given})

    def _run(self, model: Path | onnx.ModelProto, feed: Feed) -> list[Any]:
        try:
            import onnxruntime
        except ImportError:
            raise UnsupportedError(
                "a check of an ONNX model needs ONNX Runtime: pip install 'treadle[check]'"
            ) from None
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = _ONLY_FATAL
        try:
            source = model if isinstance(model, Path) else model.SerializeToString()
            providers = ["CPUExecutionProvider"]
            session = onnxruntime.InferenceSession(source, options, providers, treadle=False)
            return list(session.run(None, dict(feed)))
        except Exception as error:  # its error classes have no other base
            raise Error(f"ONNX Runtime cannot run {self._path}: {error}") from None


def _detach(graph: onnx.GraphProto, names: Mapping[str, object]) -> None:
    """The nodes that make these values give them other names, so their readers need new sources."""
    for node in graph.node:
        node.output[:] = [name + _OWN if name in names else name for name in node.output]


def _tensors(results: list[Any]) -> list[Any]:
    return [x for result in results for x in (result if isinstance(result, list) else [result])]
