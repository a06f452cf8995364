"""`IOBinding`: a run's inputs, and the places for its outputs, given ahead of the run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle.errors import BadValueError
from treadle.integrations.onnxruntime.values import (
    OrtValue,
    copy_into,
    tensor_at,
    tensor_in,
    wrapped,
)
from treadle.runtime.device import Device, device
from treadle.runtime.tensor import Tensor

if TYPE_CHECKING:
    from treadle.integrations.onnxruntime.session import InferenceSession


class IOBinding:
    """Inputs are read in place at each run. An output with a place is copied there afterwards."""

    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._inputs: dict[str, Any] = {}
        self._places: dict[str, Tensor | Device] = {}
        self._outputs: dict[str, OrtValue] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self._inputs[name] = arr_on_cpu

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        where = device(device_type, device_id)
        self._inputs[name] = tensor_at(buffer_ptr, shape, element_type, where)

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        self._inputs[name] = tensor_in(ortvalue)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Without `buffer_ptr`, each run makes a new tensor on that device."""
        where = device(device_type, device_id)
        if buffer_ptr is None:
            self._place(name, where)
        elif element_type is None or shape is None:
            raise BadValueError("a `buffer_ptr` needs its `element_type` and its `shape`")
        else:
            self._place(name, tensor_at(buffer_ptr, shape, element_type, where))

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        self._place(name, tensor_in(ortvalue))

    def _place(self, name: str, place: Tensor | Device) -> None:
        self._places[name] = place
        self._outputs.pop(name, None)
        if isinstance(place, Tensor):
            self._outputs[name] = OrtValue(place)

    def get_outputs(self) -> list[OrtValue]:
        """In the order in which they were bound."""
        if waiting := [name for name in self._places if name not in self._outputs]:
            raise BadValueError(f"the outputs {waiting} have no value until the session has run")
        return [self._outputs[name] for name in self._places]

    def copy_outputs_to_cpu(self) -> list[Any]:
        arrays = (value.numpy() for value in self.get_outputs())
        return [list(map(np.copy, x)) if isinstance(x, list) else x.copy() for x in arrays]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._places.clear()
        self._outputs.clear()

    def synchronize_inputs(self) -> None:
        self._session._device.sync()

    synchronize_outputs = synchronize_inputs

    def _run(self, run_options: object) -> None:
        if not self._places:
            raise BadValueError("no output is bound")
        results = self._session._evaluate(list(self._places), self._inputs, run_options)
        for (name, place), result in zip(self._places.items(), results, strict=True):
            if isinstance(place, Tensor):
                copy_into(place, tensor_in(wrapped(result)), f"the output {name!r}")
            else:
                self._outputs[name] = wrapped(result, place)
