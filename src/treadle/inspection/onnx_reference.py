"""An ONNX model, as ONNX Runtime runs it with its own optimisations off."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx

from treadle.errors import Error, UnsupportedError
from treadle.frontend.onnx import read_model
from treadle.frontend.onnx.ordering import Named, ordered, reads
from treadle.inspection.reference import Node, Reference
from treadle.tuning.probes import Feed

_ONLY_FATAL = 4
"""A level of its log, which would repeat each error that it raises."""


class OnnxReference(Reference):
    title = "ONNX Runtime"

    def __init__(self, path: Path) -> None:
        self._path = path

    def outputs(self, feed: Feed) -> list[Any]:
        results = self._run(self._path, feed)
        return [x for result in results for x in (result if isinstance(result, list) else [result])]

    def nodes(self, feed: Feed) -> tuple[list[Node], list[str]]:
        names = [name for _, node in self._nodes for name in node.output if name]
        values = dict(zip(names, self._run(self.cut(names), feed) if names else [], strict=True))
        nodes = [
            Node(name, node.op_type, reads(node), {out: values[out] for out in node.output if out})
            for name, node in self._nodes
        ]
        return nodes, [info.name for info in self._model.graph.output]

    def cut(self, outputs: Sequence[str]) -> onnx.ModelProto:
        wanted, model = set(outputs), onnx.ModelProto()
        last = max(i for i, (_, node) in enumerate(self._nodes) if wanted.intersection(node.output))
        model.CopyFrom(self._model)
        del model.graph.node[:], model.graph.output[:]
        model.graph.node.extend(node for _, node in self._nodes[: last + 1])
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
        return model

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
