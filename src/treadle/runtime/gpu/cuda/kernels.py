"""Loads CUDA's kernels, and launches them one by one or as a graph."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from treadle.errors import BadValueError, UnsupportedError
from treadle.runtime.gpu.commands import Address, Command, Copy, Graph, Launch, Space
from treadle.runtime.gpu.cuda.calls import STREAM, Status, api, call, failure
from treadle.runtime.gpu.cuda_versions import Release, driver_too_old
from treadle.runtime.gpu.driver import Locator, Program, Step
from treadle.runtime.gpu.memory import Pointer
from treadle.runtime.gpu.program import CUBIN, PTX, DeviceCode
from treadle.runtime.tensor import address

if TYPE_CHECKING:
    from treadle.runtime.gpu.cuda.context import Cuda

_Attribute = api.CUfunction_attribute
_DYNAMIC_SHARED = _Attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
_UNFIT = (
    Status.CUDA_ERROR_NO_BINARY_FOR_GPU,
    Status.CUDA_ERROR_INVALID_IMAGE,
    Status.CUDA_ERROR_INVALID_PTX,
    Status.CUDA_ERROR_UNSUPPORTED_PTX_VERSION,
    Status.CUDA_ERROR_JIT_COMPILER_NOT_FOUND,
    Status.CUDA_ERROR_JIT_COMPILATION_DISABLED,
)
"""The ways in which a driver says that code is for another GPU, or for a later driver."""
_OWN_STREAM = api.CUstream(STREAM)
"""A launch takes less time if it has nothing to convert."""


class _Step(Protocol):
    def __call__(self, operands: Sequence[Pointer], stream: Any = ...) -> None: ...


class CudaProgram(Program):
    def __init__(self, driver: Cuda, code: DeviceCode) -> None:
        self._driver = driver
        if code.kernels:
            self._module = _loaded(driver, code)
            # Its last launches may still be running when it is dropped.
            chores: list[Any] = [driver.finish, partial(call, api.cuModuleUnload, self._module)]
            weakref.finalize(self, driver.chores.extend, chores)

    def prepare(self, commands: Sequence[Command], locate: Locator) -> list[Step]:
        return [self._step(command, locate) for command in commands]

    def _step(self, command: Command, locate: Locator) -> _Step:
        if isinstance(command, Graph):
            return _Graph(self._driver, [self._step(inner, locate) for inner in command.commands])
        if isinstance(command, Copy):
            return _copy(command, locate)
        return _launch(self._function(command), command, locate)

    def _function(self, launch: Launch) -> Any:
        """The kernel, once it is known to allow this launch."""
        driver = self._driver
        function = call(api.cuModuleGetFunction, self._module, launch.kernel.encode())

        def attribute(key: Any) -> Any:
            return call(api.cuFuncGetAttribute, key, function)

        static_bytes = attribute(_Attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)
        most_threads = attribute(_Attribute.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)
        driver.check_launch(
            launch, most_threads, driver.max_shared_memory_on_request - static_bytes
        )
        for axis, count, most in zip(
            "xyz", launch.blocks, driver.max_block_dimensions, strict=True
        ):
            if count > most:
                raise BadValueError(
                    f"{launch} has {count} blocks along blockIdx.{axis}, and {driver} grants "
                    f"{most}: use smaller inputs, or bind fewer to that axis"
                )
        if launch.shared_bytes > attribute(_DYNAMIC_SHARED):  # 48 KB, unless more is asked for
            call(api.cuFuncSetAttribute, function, _DYNAMIC_SHARED, launch.shared_bytes)
        return function


def _loaded(driver: Cuda, code: DeviceCode) -> Any:
    for form in CUBIN, PTX:
        status, module = api.cuModuleLoadData(code.binaries[form])
        if not status:
            return module
        if status not in _UNFIT:
            raise failure("cuModuleLoadData", status)
    installed, needed = Release.of_driver(driver.api_version), Release.of_ptx(code.binaries[PTX])
    if installed.major < needed.major:
        raise UnsupportedError(driver_too_old(installed, needed))
    own = f"sm_{driver.compute_version.replace('.', '')}"
    raise UnsupportedError(
        f"this was compiled for {code.arch}, and {driver}, an {own}, cannot load it "
        f"({status.name}): compile it again with -arch={own}"
        + f", or update NVIDIA's driver from {installed} to {needed}"
        * (status == Status.CUDA_ERROR_UNSUPPORTED_PTX_VERSION)
    )


def _launch(function: Any, launch: Launch, locate: Locator) -> _Step:
    """Each argument starts a word of its own, and the driver reads as much as the kernel takes."""
    words, moving = np.zeros(len(launch.arguments), np.uint64), []
    for position, argument in enumerate(launch.arguments):
        if isinstance(argument, bytes):
            words[position] = int.from_bytes(argument, "little")
            continue
        assert isinstance(argument, Address)
        if argument.space is Space.OPERAND:
            moving.append((position, argument.number, argument.offset))
        elif argument.space is not Space.NULL:
            words[position] = locate(argument).address
    table = np.array([address(words) + words.itemsize * n for n in range(words.size)], np.uint64)
    start = partial(
        api.cuLaunchKernel, function, *launch.blocks, *launch.threads, launch.shared_bytes
    )
    slots, parameters = words.data, address(table)

    def step(operands: Sequence[Pointer], stream: Any = _OWN_STREAM, keep: object = table) -> None:
        for position, number, distance in moving:
            slots[position] = operands[number].address + distance
        [status] = start(stream, parameters, 0)
        if status:
            raise failure(str(launch), status)

    return step


def _copy(copy: Copy, locate: Locator) -> _Step:
    def finder(end: Any) -> Any:
        if end.space is Space.OPERAND:
            return lambda operands: operands[end.number].address + end.offset
        fixed = locate(end).address
        return lambda operands: fixed

    target, source = finder(copy.target), finder(copy.source)

    def step(operands: Sequence[Pointer], stream: Any = _OWN_STREAM) -> None:
        call(api.cuMemcpyDtoDAsync, target(operands), source(operands), copy.size, stream)

    return step


class _Graph:
    """Runs its steps plainly once, since sizes that never return would not repay a graph."""

    def __init__(self, driver: Cuda, steps: Sequence[_Step]) -> None:
        self._driver, self._steps, self._has_run = driver, steps, False
        self._executable: Any = None

    def __call__(self, operands: Sequence[Pointer], stream: Any = _OWN_STREAM) -> None:
        if not self._has_run:
            for step in self._steps:
                step((), stream)
            self._has_run = True
            return
        if self._executable is None:
            self._executable = self._captured()
            destroy = partial(call, api.cuGraphExecDestroy, self._executable)
            weakref.finalize(self, self._driver.chores.append, destroy)
        call(api.cuGraphLaunch, self._executable, stream)

    def _captured(self) -> Any:
        stream = self._driver.capturing_stream
        # A stricter mode would forbid what another library's finaliser might do meanwhile.
        call(
            api.cuStreamBeginCapture, stream, api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        )
        graph = None
        try:
            try:
                for step in self._steps:
                    step((), stream)
            finally:
                graph = call(api.cuStreamEndCapture, stream)
            return call(api.cuGraphInstantiate, graph, 0)
        finally:
            if graph is not None:
                call(api.cuGraphDestroy, graph)
