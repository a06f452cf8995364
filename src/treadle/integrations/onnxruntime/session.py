"""`InferenceSession`: ONNX Runtime's way to run a model."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from treadle.driver.files import local_path
from treadle.errors import BadTypeError, BadValueError
from treadle.integrations.onnxruntime import obeying
from treadle.integrations.onnxruntime.binding import IOBinding
from treadle.integrations.onnxruntime.description import ModelMetadata, NodeArg
from treadle.integrations.onnxruntime.options import SessionOptions
from treadle.integrations.onnxruntime.providers import (
    ProviderOptions,
    Providers,
    first_available,
    options_of,
    requested,
)
from treadle.integrations.onnxruntime.settings import NO_OVERRIDES, Settings
from treadle.integrations.onnxruntime.values import OrtValue, as_input, on_host, wrapped
from treadle.integrations.onnxruntime.variants import Variants
from treadle.runtime.device import Device
from treadle.runtime.tensor import device_of, tensor


class InferenceSession:
    """Compiles a model, given as a path, as the bytes of its file or as an `onnx.ModelProto`.

    It runs on the first of `providers` that is the CPU, or CUDA with a GPU at hand, and else on the
    CPU. `sess_options` are Treadle's or ONNX Runtime's. `dims`, `quantize` and `cache` are as in
    `treadle.compile`. ONNX Runtime's other keywords do not change the answer.

    Libraries read private attributes of ONNX Runtime's class, so these have the same names.
    """

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Providers = None,
        provider_options: ProviderOptions = None,
        *,
        dims: Mapping[str, int] | None = None,
        quantize: str | None = None,
        cache: bool = True,
        **keywords: Any,
    ) -> None:
        if not isinstance(dims, Mapping | None):
            raise BadTypeError(f"`dims` is a dict from a size's name to its value, not {dims!r}")
        self._source = _source(path_or_bytes)
        self._model_bytes = self._source if isinstance(self._source, bytes) else None
        self._model_path = os.fspath(path_or_bytes) if self._model_bytes is None else None
        self._sess_options = SessionOptions() if sess_options is None else sess_options
        obeying.check_session_options(self._sess_options)
        self._settings = Settings("", dict(dims or {}), quantize, NO_OVERRIDES, {})
        self._cache = cache
        self._enable_fallback = bool(keywords.get("enable_fallback", True))
        self.set_providers(providers, provider_options)

    def set_providers(
        self, providers: Providers = None, provider_options: ProviderOptions = None
    ) -> None:
        """The model is compiled again only for another kind of device."""
        asked = requested(providers, provider_options)
        if not asked and isinstance(self._sess_options, SessionOptions):
            asked = self._sess_options._providers
        if (device := first_available(asked)) is None and asked:
            warnings.warn(f"none of {list(asked)} is available, so the CPU is used", stacklevel=2)
        self._compile_for(device or Device())

    def _compile_for(self, device: Device) -> None:
        if device.type != self._settings.target:
            settings, options = self._settings._replace(target=device.type), self._sess_options
            overrides, threads = partial(obeying.overrides_of, options), obeying.threads_of(options)
            self._variants = Variants(self._source, settings, overrides, threads, self._cache)
            self._settings = settings
        self._device, model = device, self._variants.description
        self._provider_options = options_of(device)
        self._providers = list(self._provider_options)
        self._inputs_meta, self._outputs_meta = model.inputs, model.outputs
        self._overridable_initializers, self._model_meta = model.overridable, model.metadata
        self._required = {arg.name for arg in model.inputs}
        self._accepted = {arg.name: arg for arg in model.inputs + model.overridable}
        self._positions = {arg.name: position for position, arg in enumerate(model.outputs)}

    @property
    def _sess(self) -> InferenceSession:
        """In ONNX Runtime, the object behind the session, which has a `run` of its own."""
        return self

    def get_inputs(self) -> list[NodeArg]:
        return list(self._inputs_meta)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._outputs_meta)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(self._overridable_initializers)

    def get_modelmeta(self) -> ModelMetadata:
        return self._model_meta

    def get_session_options(self) -> Any:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return self._provider_options

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: object = None,
    ) -> list[Any]:
        """The outputs with these names, or all of them. A sequence is a list of arrays."""
        results = self._evaluate(output_names, input_feed, run_options)
        return results if self._device.type == "cpu" else list(map(on_host, results))

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: object = None,
    ) -> list[OrtValue]:
        return list(map(wrapped, self._evaluate(output_names, input_dict_ort_values, run_options)))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: object = None,
    ) -> None:
        """Another thread calls `callback(outputs, user_data, error)`. The error is a message."""

        def report(future: Any) -> None:
            error = future.exception()
            callback([] if error else future.result(), user_data, str(error or ""))

        self._check_inputs(input_feed)
        task = self._executor.submit(self.run, output_names, dict(input_feed), run_options)
        task.add_done_callback(report)

    @cached_property
    def _executor(self) -> Any:
        from concurrent.futures import ThreadPoolExecutor

        return ThreadPoolExecutor()

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: object = None) -> None:
        if getattr(iobinding, "_session", None) is not self:
            raise BadValueError("a binding serves only the session that made it")
        iobinding._run(run_options)

    create_ortvalue_from_shape_and_type = OrtValue.ortvalue_from_shape_and_type

    def enable_fallback(self) -> None:
        """This is about providers that fail in the middle of a run, which these do not."""
        self._enable_fallback = True

    def disable_fallback(self) -> None:
        self._enable_fallback = False

    def get_profiling_start_time_ns(self) -> int:
        return 0

    def end_profiling(self) -> str:
        """No file is written, so the name is empty. `treadle profile` times a model's nodes."""
        return ""

    def _evaluate(
        self, output_names: Sequence[str] | None, feed: Mapping[str, Any], run_options: object
    ) -> list[Any]:
        """Every way to run comes here. The outputs are on the GPU if an input is."""
        if run_options is not None:
            obeying.check_run_options(run_options)
        if type(feed) is not dict or feed.keys() != self._required:
            self._check_inputs(feed)
        if output_names:
            self._check_outputs(output_names)
        tensors = {}
        for name, value in feed.items():
            if type(value) is not np.ndarray:
                value = as_input(value, name, self._accepted[name].type)
            if self._device.index and device_of(value) != self._device:
                value = tensor(value, self._device)  # arrays alone would go to the first GPU
            tensors[name] = value
        results = self._variants.run(tensors)
        return [results[self._positions[n]] for n in output_names] if output_names else results

    def _check_inputs(self, feed: object) -> None:
        if not isinstance(feed, Mapping):
            raise BadTypeError(f"a run takes a dict of inputs by name, not {type(feed).__name__}")
        names = [arg.name for arg in self._inputs_meta]
        problems = [f"there is no input {name!r}" for name in feed if name not in self._accepted]
        problems += [f"input {name!r} is missing" for name in names if name not in feed]
        if problems:
            raise BadValueError(f"{'; '.join(problems)}; the model takes {names}")

    def _check_outputs(self, names: Sequence[str]) -> None:
        if isinstance(names, str):
            raise BadTypeError(f"`output_names` is a list of names, not the string {names!r}")
        for name in names:
            if name not in self._positions:
                known = list(self._positions)
                raise BadValueError(f"there is no output {name!r}; the model gives {known}")


def _source(given: Any) -> Path | bytes:
    if isinstance(given, str | os.PathLike):
        return local_path(given).absolute()
    if "onnx" in sys.modules and isinstance(given, sys.modules["onnx"].ModelProto):
        try:
            return bytes(given.SerializeToString())
        except Exception as error:  # whose class depends on protobuf's version
            raise BadValueError(f"give the path of a model that is over 2 GB: {error}") from None
    if not isinstance(given, bytes):
        raise BadTypeError(f"expected a path, bytes or a ModelProto, not {type(given).__name__}")
    return given
