"""Reads a session's model, changes it as the options say, and compiles it."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from treadle.driver.garbage import rare_collections
from treadle.driver.model import compile
from treadle.errors import UnsupportedError
from treadle.frontend.onnx import files, from_onnx
from treadle.frontend.onnx.package import messages
from treadle.integrations.onnxruntime.describing import declared, is_constant, refined, weights_of
from treadle.integrations.onnxruntime.description import ATTACHMENT, Description
from treadle.integrations.onnxruntime.settings import Settings, Weight
from treadle.runtime.executable import Executable
from treadle.runtime.model import ENTRY
from treadle.runtime.progress import progress_bar, report


def describe(source: Path | bytes) -> Description:
    return declared(files.read_structure(source)[0])


@rare_collections()
@progress_bar(is_lazy=True)
def build(source: Path | bytes, settings: Settings, cache: bool) -> Executable:
    """With the model's description attached. With `cache`, it is kept under its graph's digest."""
    report("Importing", 0, 1)
    model, raw_data = files.read_structure(source)
    graph, overrides = model.graph, settings.overrides
    _pin_sizes(graph, overrides.sizes)
    description = declared(model)

    apart = {graph.initializer[position].name: data for position, data in raw_data.items()}
    _replace_weights(model, overrides.weights)
    _remove_weights(graph, settings.shapes)  # which makes inputs of those that are fed
    kept = apart.keys() - overrides.weights.keys()
    raw_data = {i: apart[x.name] for i, x in enumerate(graph.initializer) if x.name in kept}
    files.supply_external_data(model, overrides.files)
    if overrides.folder:
        files.take_external_data(model, raw_data, Path(overrides.folder, "model"))
    elif isinstance(source, Path):
        files.take_external_data(model, raw_data, source)

    mod = from_onnx(model, settings.shapes, dims=settings.dims, raw_data=raw_data)
    compiled = compile(mod, target=settings.target, quantize=settings.quantize, cache=cache)
    description = refined(description, compiled, mod[ENTRY].attrs["output_names"])
    return replace(compiled._executable, attachments={ATTACHMENT: description.encoded()})


def _pin_sizes(graph: messages.GraphProto, sizes: Mapping[tuple[str, str], int]) -> None:
    for dim in (dim for info in graph.input for dim in info.type.tensor_type.shape.dim):
        if not dim.HasField("dim_value") and (key := (dim.dim_param, dim.denotation)) in sizes:
            dim.dim_value = sizes[key]


def _replace_weights(model: messages.ModelProto, weights: Mapping[str, Weight]) -> None:
    if not weights:
        return
    last = dict(weights_of(model))
    for name, tensor in weights_of(model):
        if name in weights and tensor and files.is_external(tensor) and tensor != last[name]:
            raise UnsupportedError(f"the session options set {name!r}, which names several weights")
    for graph in reversed(files.graphs(model)):
        for name in _remove_weights(graph, weights):
            code, shape, content = weights[name]
            graph.initializer.add(name=name, data_type=code, dims=shape, raw_data=content)


def _remove_weights(graph: messages.GraphProto, names: Collection[str]) -> list[str]:
    """Gives the names of those that this graph had."""
    removed = []
    for items, own in [
        (graph.initializer, [tensor.name for tensor in graph.initializer]),
        (graph.sparse_initializer, [sparse.values.name for sparse in graph.sparse_initializer]),
        (graph.node, [node.output[0] if is_constant(node) else "" for node in graph.node]),
    ]:
        for position in reversed([i for i, name in enumerate(own) if name in names]):
            del items[position]
            removed.append(own[position])
    return removed
