"""`Trainer`: holds a model's parameters and states, and runs what `SetupTrainer` wrote."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from treadle.errors import BadKeyError, BadValueError
from treadle.ir.module import IRModule
from treadle.relax.expr import Var
from treadle.relax.struct_info import TensorStructInfo
from treadle.runtime.device import Device
from treadle.runtime.machine import VirtualMachine
from treadle.runtime.tensor import Tensor, as_array, tensor
from treadle.te.topi.shapes import constants


class _Tensors:
    """The values of some of the backbone's parameters. Each is None until it is set."""

    def __init__(self, kind: str, variables: Sequence[Var], device: Device) -> None:
        self._kind, self._variables, self._device = kind, variables, device
        self.names = [var.name_hint for var in variables]
        self.values: list[Tensor | None] = [None] * len(variables)

    def described(self, position: int) -> tuple[tuple[int, ...], np.dtype[Any]]:
        info = self._variables[position].struct_info
        if (
            not isinstance(info, TensorStructInfo)
            or info.extents is None
            or (shape := constants(info.extents)) is None
        ):
            name = self.names[position]
            raise BadValueError(f"the {self._kind} {name} needs a constant shape, but is {info}")
        return tuple(shape), info.dtype.numpy

    def zero(self) -> None:
        self.load([np.zeros(*self.described(n)) for n in range(len(self.names))])

    def load(self, given: Sequence[Any] | Mapping[str, Any]) -> None:
        if isinstance(given, Mapping):
            if unknown := [name for name in given if name not in self.names]:
                raise BadKeyError(f"there is no {self._kind} {unknown[0]!r}, only {self.names}")
            self._require_distinct_names()
            arrays = {self.names.index(name): as_array(value) for name, value in given.items()}
        elif len(given) != len(self.names):
            raise BadValueError(f"there are {len(self.names)} {self._kind}s, not {len(given)}")
        else:
            arrays = dict(enumerate(map(as_array, given)))
        for position, array in arrays.items():
            shape, dtype = self.described(position)
            if (array.shape, array.dtype) != (shape, dtype):
                raise BadValueError(
                    f"the {self._kind} {self.names[position]} is {dtype} of the shape {shape}, "
                    f"not {array.dtype} of {array.shape}"
                )
        for position, array in arrays.items():
            self.values[position] = tensor(array, self._device)

    def complete(self) -> list[Tensor]:
        if unset := [name for name, x in zip(self.names, self.values, strict=True) if x is None]:
            raise BadValueError(
                f"the {self._kind}s {unset} have no values: load or initialise them"
            )
        return [value for value in self.values if value is not None]

    def by_name(self) -> dict[str, Tensor]:
        self._require_distinct_names()
        return dict(zip(self.names, self.complete(), strict=True))

    def _require_distinct_names(self) -> None:
        if len(set(self.names)) < len(self.names):
            raise BadValueError(f"the {self._kind}s must have distinct names, not {self.names}")


class Trainer:
    """`train_mod` is the result of `SetupTrainer`, and `vm` runs it."""

    def __init__(
        self,
        train_mod: IRModule,
        vm: VirtualMachine,
        device: Device = Device(),
        zero_init_param_state: bool = True,
    ) -> None:
        if "optim_state" not in train_mod.attrs:
            raise BadValueError("a Trainer takes a module that SetupTrainer has transformed")
        self.mod, self.vm, self.device = train_mod, vm, device
        self._inputs, count = (int(train_mod.attrs[name]) for name in ("input_num", "param_num"))
        held = train_mod["backbone"].params[self._inputs :]
        self._params = _Tensors("parameter", held[:count], device)
        self._states = _Tensors("state", held[count:], device)
        self._optimizer_state = tuple(tensor(x, device) for x in train_mod.attrs["optim_state"])
        if zero_init_param_state:
            self.zero_init_params()
            self.zero_init_states()

    def zero_init_params(self) -> None:
        self._params.zero()

    def zero_init_states(self) -> None:
        self._states.zero()

    def xaiver_uniform_init_params(self) -> None:
        """Glorot's initialisation, from NumPy's global generator. Vectors and scalars become 0."""
        arrays = []
        for shape, dtype in map(self._params.described, range(len(self._params.names))):
            fans = sum(shape[:2]) * math.prod(shape[2:]) if len(shape) > 1 else 0
            bound = math.sqrt(6 / fans) if fans else 0
            arrays.append(np.random.uniform(-bound, bound, shape).astype(dtype))
        self._params.load(arrays)

    def load_params(self, params: Sequence[Any] | Mapping[str, Any]) -> None:
        """Copy in all the parameters in order, or any of them by name."""
        self._params.load(params)

    def load_states(self, states: Sequence[Any] | Mapping[str, Any]) -> None:
        self._states.load(states)

    def export_params(self) -> dict[str, Tensor]:
        return self._params.by_name()

    def export_states(self) -> dict[str, Tensor]:
        return self._states.by_name()

    def predict(self, *input_instances: Any) -> Any:
        """The backbone's predictions. The states stay as they are."""
        results = self.vm["backbone"](*self._arguments(input_instances))
        if not (states := len(self._states.names)):
            return results
        return results[0] if len(results) == states + 1 else tuple(results)[:-states]

    def update(self, input_instances: Any, targets: Any) -> Tensor:
        """Take one step of the optimiser, and return the loss before it."""
        arguments = self._arguments(_listed(input_instances), _listed(targets))
        results, gradients = self.vm["backbone_loss_adjoint"](*arguments)
        loss, *states = results if self._states.names else [results]
        params, self._optimizer_state = self.vm["optimizer"](
            self._params.values, gradients, self._optimizer_state
        )
        self._params.values, self._states.values = list(params), states
        assert isinstance(loss, Tensor)
        return loss

    def profile_adjoint(self, input_instances: Any, targets: Any) -> Any:
        """The time of one forward and backward pass."""
        arguments = self._arguments(_listed(input_instances), _listed(targets))
        return self.vm.time_evaluator("backbone_loss_adjoint", self.device)(*arguments)

    def _arguments(self, inputs: Sequence[Any], targets: Sequence[Any] = ()) -> list[Any]:
        if len(inputs) != self._inputs:
            raise BadValueError(f"the backbone takes {self._inputs} inputs, not {len(inputs)}")
        return [*inputs, *self._params.complete(), *self._states.complete(), *targets]


def _listed(values: Any) -> Sequence[Any]:
    return values if isinstance(values, list | tuple) else [values]
