"""An executable: object code, a description of its functions, and weights."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from importlib import import_module
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from treadle.errors import BadKeyError, UnsupportedError
from treadle.runtime import extensions, host
from treadle.runtime.callbacks import CALL_PYTHON, CALL_PYTHON_ADDRESS
from treadle.runtime.calling import ArrayFunction, on_arrays, on_tensors
from treadle.runtime.device import Device
from treadle.runtime.interpreter import Interpreter
from treadle.runtime.interrupts import POLL, poll_address
from treadle.runtime.native import Library
from treadle.runtime.program import Routine, Stretch
from treadle.runtime.stretch import Memory, NativeFunction
from treadle.runtime.systems.triples import platform_of
from treadle.runtime.tensor import tensor
from treadle.runtime.threads import pool_symbols
from treadle.runtime.weights import gathered

if TYPE_CHECKING:
    from treadle.runtime.gpu.calling import Dispatcher
    from treadle.runtime.gpu.program import DeviceCode


@dataclass(frozen=True, eq=False)
class Executable:
    """Plain data, until a function is asked for: then the code is loaded."""

    triple: str
    features: Sequence[str]
    """The instruction-set extensions that the code may use."""
    objects: Sequence[bytes]
    pool: bytes
    """The thread pool's object code."""
    stretches: Sequence[Stretch]
    functions: Mapping[str, Routine]
    constants: Sequence[NDArray[Any]]
    """Each is contiguous, and is only ever read."""
    render: Callable[[str], bytes] | None = None
    """Gives the kernels as LLVM IR, assembly or one object file. It is not saved."""
    device_code: Sequence[DeviceCode] = ()
    """One for each kind of GPU that it uses."""
    has_intrinsics: bool = False
    """Whether a kernel names instructions itself, which may then be of any of the features."""
    attachments: Mapping[str, bytes] = field(default_factory=dict)
    """What a language model needs beside its code, such as its tokenizer."""
    threads: int | None = None
    """How many threads run it, if not as many as the process uses. It is not saved."""

    @property
    def needed_features(self) -> list[str]:
        chosen = extensions.needed(self.triple, self.features)
        named = (name for name in self.features if name in host.features())
        return sorted({*chosen, *named}) if self.has_intrinsics else chosen

    @property
    def keeps_state(self) -> bool:
        return any(routine.state for routine in self.functions.values())

    def __getstate__(self) -> dict[str, Any]:
        """What `multiprocessing` sends to another process, which loads the code for itself."""
        return {f.name: getattr(self, f.name) for f in fields(self) if f.name != "render"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle keeps neither the weights' alignment nor their places side by side."""
        weights = [tensor(weight).array for weight in state["constants"]]
        vars(self).update(state, constants=gathered(weights))

    def routine(self, name: str) -> Routine:
        if name not in self.functions:
            raise BadKeyError(f"there is no function {name!r}; there are {sorted(self.functions)}")
        return self.functions[name]

    def function(self, name: str) -> ArrayFunction:
        """It takes a list of inputs, and gives a list of outputs."""
        routine = self.routine(name)
        if self.device_code:
            return self._dispatcher.on_arrays(name)
        return on_arrays(self.interpreter, name, routine)

    def tvm_function(self, name: str, devices: Sequence[Device] = ()) -> Callable[..., Any]:
        """It takes and gives tensors and tuples. `devices` serve where no argument names one."""
        if (routine := self.routine(name)).state:
            raise UnsupportedError(
                f"{name} keeps state from call to call, which a virtual machine does not hold: "
                "use treadle.compile or treadle.load"
            )
        if self.device_code:
            return self._dispatcher.on_tensors(name, devices)
        return on_tensors(self.interpreter, name, routine)

    @cached_property
    def _dispatcher(self) -> Dispatcher:
        calling = import_module("treadle.runtime.gpu.calling")  # which the CPU does not wait for
        return calling.Dispatcher(self, self._load())  # type: ignore[no-any-return]

    @cached_property
    def interpreter(self) -> Interpreter:
        library, memory = self._load(), Memory(self.constants)
        natives = [NativeFunction(stretch, library, memory) for stretch in self.stretches]
        return Interpreter(self.functions, natives, self.constants)

    def _load(self) -> Library:
        if platform_of(self.triple) != platform_of(host.triple()):
            raise UnsupportedError(
                f"this was compiled for {self.triple}, and cannot run on {host.triple()}"
            )
        if missing := [name for name in self.needed_features if not host.features().get(name)]:
            raise UnsupportedError(
                f"this was compiled for a processor with {', '.join(missing)}, which this one "
                "lacks: compile it again here, or for an older processor, as in 'llvm -mcpu=x86-64'"
            )
        exports = [name for f in self.stretches for name in (f.plan, f.run) if name]
        imports = {**pool_symbols(self.pool, self.threads), CALL_PYTHON: CALL_PYTHON_ADDRESS}
        if POLL.encode() in self.objects[0]:  # which has the stretches
            imports[POLL] = poll_address()
        return Library(self.objects, exports, imports)
