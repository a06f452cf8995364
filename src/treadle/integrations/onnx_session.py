"""`treadle.InferenceSession`: ONNX Runtime's way to run a model."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any

import onnx

from treadle.driver.files import local_path
from treadle.driver.model import compile
from treadle.dtype import DataType
from treadle.errors import BadTypeError, BadValueError, UnsupportedError
from treadle.frontend.onnx.files import parse_model, read_external_data, read_without_external_data
from treadle.frontend.onnx.reading import CODES, dtype_name
from treadle.integrations.onnx_options import check_run_options, obey_session_options
from treadle.runtime.device import Device, device
from treadle.runtime.program import ValueSpec
from treadle.runtime.tensor import Tensor, tensor

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


@dataclass(frozen=True)
class NodeArg:
    """An input or an output. An extent is a number, a name, or None if it has neither."""

    name: str
    type: str
    shape: list[int | str | None]

    @classmethod
    def of(cls, info: onnx.ValueInfoProto, spec: ValueSpec) -> NodeArg:
        """As the model declares it, or else as it was compiled."""
        declared = info.type.tensor_type
        shape: list[int | str | None] = list(spec.shape)
        if declared.HasField("shape") and len(declared.shape.dim) == len(shape):
            shape = [
                dim.dim_param or (extent if isinstance(extent, int) else None)
                for dim, extent in zip(declared.shape.dim, shape, strict=True)
            ]
        return cls(info.name, f"tensor({dtype_name(CODES[DataType(spec.dtype)]).lower()})", shape)


class InferenceSession:
    """Compiles a model, given as a path, as the bytes of its file or as an `onnx.ModelProto`.

    It runs on the first of `providers` that is the CPU, or CUDA with a GPU at hand. Of the
    providers' options only CUDA's `device_id` is read. The weights and sizes that `sess_options`
    sets are obeyed. `dims`, `quantize` and `cache` are as in `treadle.compile`.
    """

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes | onnx.ModelProto,
        sess_options: object = None,
        providers: Sequence[str | tuple[str, Any]] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        dims: Mapping[str, int] | None = None,
        quantize: str | None = None,
        cache: bool = True,
    ) -> None:
        self._device = _chosen(providers or [_CPU], provider_options or [])
        graph = (proto := _model(path_or_bytes, sess_options)).graph
        self._model = compile(
            proto, target=self._device.type, dims=dims, quantize=quantize, cache=cache
        )
        tensors = {spec.name for spec in self._model.outputs}
        for info in graph.output:
            if info.name not in tensors or info.type.HasField("optional_type"):
                raise UnsupportedError(f"the output {info.name!r} must be a tensor")
        declared = {info.name: info for info in graph.input}
        self._inputs = [NodeArg.of(declared[spec.name], spec) for spec in self._model.inputs]
        self._outputs = list(map(NodeArg.of, graph.output, self._model.outputs))

    def get_inputs(self) -> list[NodeArg]:
        return list(self._inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._outputs)

    def get_providers(self) -> list[str]:
        return [_CPU] if self._device.type == "cpu" else [_CUDA, _CPU]

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: object = None,
    ) -> list[Any]:
        """The outputs with these names, or all of them if none is named."""
        if run_options is not None:
            check_run_options(run_options)
        known = [output.name for output in self._outputs]
        if isinstance(output_names, str):
            raise BadTypeError(
                f"`output_names` is a list of names, not the string {output_names!r}"
            )
        for name in output_names or ():
            if name not in known:
                raise BadValueError(f"there is no output {name!r}; the model gives {known}")
        if self._device.index:  # arrays alone would go to the first GPU
            input_feed = {name: tensor(x, self._device) for name, x in input_feed.items()}
        results = self._model.run(input_feed)
        wanted = (results[name] for name in output_names or known)
        return [x.numpy() if isinstance(x, Tensor) else x for x in wanted]


def _chosen(
    providers: Sequence[str | tuple[str, Any]], options: Sequence[Mapping[str, Any]]
) -> Device:
    pairs = [
        (provider, own) if isinstance(provider, str) else provider
        for provider, own in zip(providers, chain(options, repeat({})), strict=False)
    ]
    names = [name for name, _ in pairs]
    for name, own in pairs:
        if name == _CPU:
            return Device()
        if name == _CUDA:
            gpu = device(f"cuda:{own.get('device_id', 0)}")
            if _CPU not in names:
                gpu.require()
            if gpu.exist:
                return gpu
    raise UnsupportedError(f"a session runs on the {_CPU} or the {_CUDA}, not on {names}")


def _model(source: object, options: object) -> onnx.ModelProto:
    file = None
    if isinstance(source, str | os.PathLike):
        model = read_without_external_data(file := local_path(source))
    elif isinstance(source, bytes):
        model = parse_model(source, "what was given")
    elif isinstance(source, onnx.ModelProto):
        model = source if options is None else deepcopy(source)
    else:
        raise BadTypeError(f"expected a path, bytes or a ModelProto, not {type(source).__name__}")
    if options is not None:
        obey_session_options(options, model)
    if file is not None:
        read_external_data(model, file)
    return model
