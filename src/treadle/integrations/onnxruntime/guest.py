"""The session and the binding that serve objects of ONNX Runtime's classes.

They take and give its `OrtValue`s, and hand it what only it can do.
"""

from __future__ import annotations

import logging
import sys
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from treadle.errors import Error, UnsupportedError
from treadle.integrations.onnxruntime.binding import IOBinding
from treadle.integrations.onnxruntime.obeying import overrides_of
from treadle.integrations.onnxruntime.probing import native_session
from treadle.integrations.onnxruntime.providers import (
    ProviderOptions,
    Providers,
    first_available,
    options_of,
    requested,
)
from treadle.integrations.onnxruntime.session import InferenceSession
from treadle.integrations.onnxruntime.values import OrtValue, on_host
from treadle.runtime.device import Device

log = logging.getLogger("treadle.onnxruntime")

_REMOTE = "AzureExecutionProvider"
"""ONNX Runtime lists it first among those available, though it runs no ordinary operator."""


def title_of(source: object) -> str:
    return f"a model of {len(source)} bytes" if isinstance(source, bytes) else str(source)


class GuestSession(InferenceSession):
    """Unless it `is_strict`, a run that Treadle refuses goes to ONNX Runtime."""

    def __init__(self, source: Any, options: Any, *providers: Any, is_strict: bool) -> None:
        theirs = _ort().SessionOptions() if options is None else options
        if theirs.optimized_model_filepath or theirs.enable_profiling:
            raise UnsupportedError("the session is to write an optimised model or a profile")
        if hasattr(theirs, "has_providers") and theirs.has_providers():
            raise UnsupportedError("the session options name providers")
        self._is_strict, self._has_warned, self._has_given_up = is_strict, False, False
        super().__init__(source, options, *providers)
        self._sess_options = theirs

    def set_providers(
        self, providers: Providers = None, provider_options: ProviderOptions = None
    ) -> None:
        asked = requested(providers, provider_options)
        asked.pop(_REMOTE, None)
        first = next((name for name in asked if name in _ort().get_available_providers()), None)
        if first and first not in options_of(first_available(asked) or Device()):
            raise UnsupportedError(f"Treadle has no {first}")
        super().set_providers(list(asked.items()))

    @cached_property
    def native(self) -> Any:
        """ONNX Runtime's session of the same model."""
        self._variants.require_same_files()
        weights = overrides_of(self._sess_options, self._variants.description).weights
        if weights != self._variants.settings.overrides.weights:
            raise Error("this needs ONNX Runtime, but the session's options now set other weights")
        providers = list(self._provider_options.items())
        return native_session(self._source, self._sess_options, providers)

    def _evaluate(
        self, output_names: Sequence[str] | None, feed: Mapping[str, Any], run_options: object
    ) -> list[Any]:
        refusal = None
        if not self._has_given_up:
            try:
                return super()._evaluate(output_names, feed, run_options)
            except Error as error:
                if self._is_strict:
                    raise
                refusal = error
        arrays = {name: on_host(x) for name, x in feed.items()}
        results = self.native.run(output_names, arrays, run_options)
        if refusal and not self._has_warned:
            log.warning("ONNX Runtime runs %s on some inputs: %s", title_of(self._source), refusal)
        self._has_warned = True
        self._has_given_up |= isinstance(refusal, UnsupportedError)  # each try would compile again
        return list(results)

    def run_with_ort_values(self, *args: Any, **kwargs: Any) -> list[Any]:
        return list(map(_theirs, super().run_with_ort_values(*args, **kwargs)))

    def run_with_iobinding(self, iobinding: Any, run_options: object = None) -> None:
        super().run_with_iobinding(iobinding.treadle, run_options)

    def create_ortvalue_from_shape_and_type(self, *args: Any, **kwargs: Any) -> Any:
        return _ort().OrtValue.ortvalue_from_shape_and_type(*args, **kwargs)


class GuestBinding(IOBinding):
    def get_outputs(self) -> list[Any]:
        return list(map(_theirs, super().get_outputs()))


def _theirs(value: OrtValue) -> Any:
    """It shares the memory. Python can make no sequence of ONNX Runtime's, so that stays ours."""
    if value.is_tensor_sequence():
        return value
    if value.device_name() != "cpu":
        return _ort().OrtValue.from_dlpack(value)
    array = value.numpy()
    bits = array.view(f"u{array.itemsize}")  # since it does not know NumPy's bfloat16
    return _ort().OrtValue.ortvalue_from_numpy_with_onnx_type(bits, value.element_type())


def _ort() -> Any:
    return sys.modules["onnxruntime"]
