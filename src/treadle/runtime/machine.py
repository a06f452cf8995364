"""`VirtualMachine`: a module whose functions can also be called with arguments that it keeps."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from treadle.errors import BadTypeError, BadValueError, UnsupportedError
from treadle.runtime.calling import flat_arguments, nested
from treadle.runtime.device import Device
from treadle.runtime.device import device as named_device
from treadle.runtime.executable import Executable
from treadle.runtime.interpreter import wrong_count
from treadle.runtime.module import Module
from treadle.runtime.primitives import as_tensor, check_function
from treadle.runtime.program import ValueSpec
from treadle.runtime.tensor import device_of


class VirtualMachine(Module):
    """`vm["name"]` is a function of the executable, or one that `save_function` made."""

    _BY_NAME = *Module._BY_NAME, "set_input", "invoke_stateful", "invoke_closure"

    def __init__(
        self,
        rt_mod: Module | Executable,
        device: Device | Sequence[Device] = (),
        memory_cfg: object = None,
        profile: bool = False,
    ) -> None:
        """`memory_cfg` changes nothing, since each stretch plans its own memory."""
        if not isinstance(rt_mod, Module | Executable):
            raise BadTypeError(f"expected what a build gives, not {type(rt_mod).__name__}")
        devices: Sequence[Any] = device if isinstance(device, list | tuple) else [device]
        for one in devices:
            if not isinstance(one, Device):
                raise BadTypeError(f"expected a device, not {type(one).__name__}")
            one.require()
        if profile:
            raise UnsupportedError("the virtual machine has no profiler: use time_evaluator")
        super().__init__(rt_mod.executable if isinstance(rt_mod, Module) else rt_mod)
        kinds = _kinds(self.executable)
        if devices and not any(one.type in kinds for one in devices):
            raise BadValueError(
                f"this was compiled for {' and '.join(kinds)}, and cannot run on {devices[0]}: "
                f"give tvm.{kinds[0]}(), or compile for {devices[0].type}"
            )
        self._devices = devices
        self._inputs: dict[str, list[Any]] = {}
        self._outputs: dict[str, Any] = {}

    @property
    def module(self) -> Module:
        return self

    def _arguments(self, name: str, args: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        routine = self.executable.routine(name)
        if len(args) + len(named) != len(routine.parameters):
            raise wrong_count(name, routine, len(args) + len(named))
        # As in TVM, the positional arguments fill the places that no name has taken.
        if unknown := [key for key in named if key not in routine.parameters]:
            raise BadValueError(f"{name} has no parameter {unknown[0]!r}: {routine.parameters}")
        remaining, unused = iter(args), dict(named)
        return [unused.pop(p) if p in unused else next(remaining) for p in routine.parameters]

    def _kept(self, name: str, args: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        """Arguments for many calls, which are copied to their GPU once."""
        routine, arguments = self.executable.routine(name), self._arguments(name, args, named)
        if not self.executable.device_code:
            return arguments
        inputs = list(map(self._placed, routine.inputs, flat_arguments(routine, arguments)))
        return list(nested(routine.input_layout, inputs))

    def _placed(self, spec: ValueSpec, value: Any) -> Any:
        if spec.kind != "tensor" or spec.device in ("", "cpu") or device_of(value).type != "cpu":
            return value
        given = (one for one in self._devices if one.type == spec.device)
        return as_tensor(value).copyto(next(given, named_device(spec.device)))

    def set_input(self, func_name: str, /, *args: Any, **kwargs: Any) -> None:
        """Keep these arguments for `invoke_stateful`."""
        self._inputs[func_name] = self._kept(func_name, args, kwargs)

    def invoke_stateful(self, func_name: str) -> None:
        """Call a function on what `set_input` gave it, and keep its result for `get_outputs`."""
        if func_name not in self._inputs and self.executable.routine(func_name).parameters:
            raise BadValueError(f"{func_name} has no inputs: call set_input first")
        self._outputs.pop(func_name, None)
        self._outputs[func_name] = self[func_name](*self._inputs.get(func_name, ()))

    def get_outputs(self, func_name: str) -> Any:
        if func_name not in self._outputs:
            raise BadValueError(f"{func_name} has no outputs: call invoke_stateful first")
        return self._outputs[func_name]

    def save_function(
        self,
        func_name: str,
        saved_name: str,
        /,
        *args: Any,
        include_return: bool = True,
        **kwargs: Any,
    ) -> None:
        """Make `vm[saved_name]()` a call of the function on these arguments."""
        if saved_name in self.executable.functions:
            raise BadValueError(f"there is a function named {saved_name!r} already")
        call = partial(self[func_name], *self._kept(func_name, args, kwargs))

        def for_effect() -> None:
            call()

        self._functions[saved_name] = call if include_return else for_effect

    def invoke_closure(self, closure: Callable[..., Any], *args: Any) -> Any:
        check_function("a closure", closure)
        return closure(*args)


def _kinds(executable: Executable) -> list[str]:
    """The kinds of device that hold its functions' tensors."""
    gpus = [code.kind for code in executable.device_code]
    specs = (spec for f in executable.functions.values() for spec in f.inputs + f.outputs)
    uses_cpu = not gpus or any(spec.kind == "tensor" and spec.device == "cpu" for spec in specs)
    return [*gpus, "cpu"] if uses_cpu else gpus
