"""What tuning knows: kernels, and traces that schedule them, with how each one fared."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from treadle import tir
from treadle.autoschedule.choices import Choices, steered
from treadle.autoschedule.rules import default_schedule, is_unscheduled, scheduled_for_gpu
from treadle.errors import BadTypeError, BadValueError, Error
from treadle.ir.module import IRModule
from treadle.ir.serialization import load_json, save_json
from treadle.ir.structural import structural_equal
from treadle.kernels.expansion import expand_kernels
from treadle.kernels.index_types import with_one_index_type
from treadle.runtime.device import GPUS
from treadle.runtime.threads import num_threads
from treadle.schedule import Schedule, Trace
from treadle.target import Cpu, Gpu
from treadle.tir import PrimFunc

Verdict = Literal["won", "lost", "failed"]


def machine_of(device: Cpu | Gpu) -> str:
    """Where a measurement holds. What is best for one thread is not for sixteen."""
    if isinstance(device, Gpu):
        return device.kind
    architecture = device.triple.split("-")[0]
    return f"{architecture} {device.name} vector={8 * device.vector_bytes} threads={num_threads()}"


def signature_of(kernel: PrimFunc) -> str:
    """A key that equal kernels share. Unlike a hash of the IR, it is the same in every release."""

    def spelled(param: tir.Var) -> str:
        if (buffer := kernel.buffer_map.get(param)) is None:
            return str(param.dtype)
        extents = (str(n.value) if isinstance(n, tir.IntImm) else "?" for n in buffer.shape)
        return f"{buffer.dtype}[{','.join(extents)}]"

    return " ".join(map(spelled, kernel.params))


def by_rules(kernel: PrimFunc, device: Cpu | Gpu) -> Schedule:
    """The schedule that a build would give. For a GPU, its trace is empty."""
    if not is_unscheduled(kernel, with_predicates=isinstance(device, Gpu)):
        return Schedule(kernel)
    if isinstance(device, Gpu):
        return Schedule(scheduled_for_gpu(kernel, device))
    return default_schedule(kernel, device)


@dataclass(frozen=True)
class Workload:
    """A kernel before it is scheduled. It is kept as text, and read only if it may be wanted."""

    signature: str
    text: str = field(repr=False)
    name: str = "main"
    """What its traces call it."""

    @classmethod
    def of(cls, program: PrimFunc | IRModule) -> Workload:
        name, kernel = sole_kernel(program)
        return cls(signature_of(kernel), save_json(kernel, spans=False), name)

    @cached_property
    def id(self) -> str:
        return hashlib.sha256(ascii((self.name, self.text)).encode()).hexdigest()[:24]

    @cached_property
    def kernel(self) -> PrimFunc:
        if not isinstance(kernel := load_json(self.text), PrimFunc):
            raise BadValueError(f"a workload is a PrimFunc, not a {type(kernel).__name__}")
        return kernel

    @property
    def mod(self) -> IRModule:
        return IRModule({self.name: self.kernel})

    def schedule(self, seed: int | None = None) -> Schedule:
        """One with no step yet, on the kernel as the rules see it."""
        kernel = with_one_index_type(self.kernel) if is_unscheduled(self.kernel) else self.kernel
        return Schedule(IRModule({self.name: kernel}), seed=seed, error_render_level="fast")

    def matches(self, kernel: PrimFunc) -> bool:
        """Whether a kernel differs from this one in nothing but its names and attributes."""
        try:
            return structural_equal(self.kernel.replace(attrs=kernel.attrs), kernel)
        except Error:  # this release cannot read it, so it is none of this release's kernels
            return False


@dataclass(frozen=True, eq=False)
class Record:
    workload: Workload
    steps: str | None = field(default=None, repr=False)
    """The trace, as `Trace.save_json` writes it. None stands for the rules, with `choices`."""
    machine: str | None = None
    """None stands for any CPU, or for any GPU if the trace binds threads."""
    choices: Choices = field(default_factory=dict)
    """The decisions at which the rules were overruled."""
    sizes: Sequence[int] = ()
    """The values that the kernel's symbolic sizes had."""
    seconds: Sequence[float] = ()
    verdict: Verdict | None = None
    """A record that a user made has none."""

    @property
    def key(self) -> str | None:
        """It tells a workload's schedules apart, and is None for the default."""
        return self.steps or (str(sorted(self.choices.items())) if self.choices else None)

    @cached_property
    def is_for_gpu(self) -> bool:
        """Whether it names a GPU, or has the step that binds a loop to a GPU's threads."""
        return self.machine in GPUS or '["Bind", ' in (self.steps or "")

    def holds_on(self, device: Cpu | Gpu) -> bool:
        if self.is_for_gpu != isinstance(device, Gpu):
            return False
        is_general = self.machine not in GPUS if self.is_for_gpu else self.machine is None
        return is_general or self.machine == machine_of(device)

    def replay(self) -> Schedule:
        """The workload's own kernel after the steps. Each is checked again as it is taken."""
        sch = self.workload.schedule()
        if self.steps is not None:
            Trace.apply_json_to_schedule(self.steps, sch)
        return sch

    def schedule(self, device: Cpu | Gpu) -> Schedule:
        if self.steps is not None:
            return self.replay()
        with steered(self.choices):
            return by_rules(self.workload.kernel, device)

    def scheduled(self, device: Cpu | Gpu) -> PrimFunc:
        return expand_kernels(sole_kernel(self.schedule(device).mod)[1])


def sole_kernel(program: PrimFunc | IRModule) -> tuple[str, PrimFunc]:
    kernels = kernels_of(program)
    if len(kernels) != 1:
        raise BadValueError(f"a workload is one PrimFunc, but this module has {len(kernels)}")
    return kernels.popitem()


def kernels_of(program: PrimFunc | IRModule) -> dict[str, PrimFunc]:
    if isinstance(program, PrimFunc):
        return {"main": program}
    if not isinstance(program, IRModule):
        raise BadTypeError(f"expected a PrimFunc or an IRModule, not {type(program).__name__}")
    return {var.name_hint: f for var, f in program.functions_items() if isinstance(f, PrimFunc)}
