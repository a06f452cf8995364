"""Treadle as a back end of ONNX's. The module has the class's methods, so either will serve:

onnx.backend.test.BackendTest(treadle.onnx_backend)
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from treadle.errors import BadTypeError, Error, UnsupportedError
from treadle.frontend.onnx import from_onnx
from treadle.integrations.onnxruntime.session import InferenceSession
from treadle.runtime.device import Device

__all__ = [
    "Backend",
    "BackendRep",
    "is_compatible",
    "prepare",
    "run_model",
    "run_node",
    "supports_device",
]


class BackendRep(base.BackendRep):
    """A compiled model."""

    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._inputs = [each.name for each in session.get_inputs()]
        self._result = base.namedtupledict("Outputs", [each.name for each in session.get_outputs()])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Take a list of inputs, a dict of them or just one. Outputs go by position or name."""
        return self._result(*self._session.run(None, _by_name(self._inputs, inputs)))


def _by_name(names: Sequence[str], inputs: Any) -> dict[str, Any]:
    if not isinstance(inputs, Mapping):
        listed = inputs if isinstance(inputs, list | tuple) else [inputs]
        if len(listed) != len(names):
            raise BadTypeError(f"expected the inputs {names}, but {len(listed)} were given")
        inputs = dict(zip(names, listed, strict=True))
    return {name: np.asarray(x) if isinstance(x, np.generic) else x for name, x in inputs.items()}


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        """The CPU, or a GPU that is at hand, as in "CUDA" or "CUDA:1"."""
        kind, _, number = device.partition(":")
        is_gpu = kind == "CUDA" and (number.isdecimal() or not number)
        return kind == "CPU" or (is_gpu and Device("cuda", int(number or 0)).exist)

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        """Whether the model can be imported."""
        try:
            from_onnx(model)
        except Error:
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """Of the options, `dims`, `quantize` and `cache` are those of `treadle.compile`."""
        if not cls.supports_device(device):
            raise UnsupportedError(
                f"the device must be 'CPU', or 'CUDA' with a GPU, not {device!r}"
            )
        options = {name: kwargs[name] for name in ("dims", "quantize", "cache") if name in kwargs}
        kind, _, number = device.partition(":")
        provider = (
            f"{kind}ExecutionProvider",
            {"device_id": int(number or 0)} if kind == "CUDA" else {},
        )
        return BackendRep(InferenceSession(model, providers=[provider], **options))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Run one node, at `opset_version` or else the newest."""
        given = _by_name([name for name in node.input if name], inputs)
        feed = {name: np.asarray(value) for name, value in given.items()}
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feed.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid("", kwargs.get("opset_version", onnx.defs.onnx_opset_version()))
        graph = helper.make_graph([node], "node", declared, outputs)
        return cls.run_model(
            helper.make_model(graph, opset_imports=[opset]), feed, device, **kwargs
        )


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
