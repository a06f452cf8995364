"""A device of OpenCL's, through pyopencl."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from treadle.errors import BadValueError, Error, InternalError, UnsupportedError
from treadle.runtime.device import Device
from treadle.runtime.gpu.commands import Address, Command, Copy, Image, Launch, Space
from treadle.runtime.gpu.driver import Driver, Locator, Program, Step
from treadle.runtime.gpu.memory import Pointer
from treadle.runtime.gpu.program import POINTER, POINTER_ALIGNMENT, DeviceCode

_STATUS = cl.status_code
_OUT_OF_MEMORY = (
    _STATUS.INVALID_BUFFER_SIZE,
    _STATUS.MEM_OBJECT_ALLOCATION_FAILURE,
    _STATUS.OUT_OF_HOST_MEMORY,
    _STATUS.OUT_OF_RESOURCES,
)
_CHANNELS = {"float32": cl.channel_type.FLOAT, "float16": cl.channel_type.HALF_FLOAT}
_COMMON_ARGUMENTS = 3
"""The fault record, the site and the shared memory."""
_int64 = struct.Struct("q").pack
_REMEDY = (
    "install your GPU's OpenCL driver, or run on the CPU with a PoCL that knows this processor, "
    "such as Debian's: apt-get install pocl-opencl-icd"
)


def open_driver(device: Device) -> Driver:
    found = _devices()
    if not found:
        raise UnsupportedError(f"OpenCL finds no device: {_REMEDY}")
    if not 0 <= device.index < len(found):
        listed = ", ".join(f"opencl:{n} ({one.name})" for n, one in enumerate(found))
        raise UnsupportedError(f"there is no {device}; there is {listed}")
    driver = OpenCL(device, found[device.index])
    driver.check_compiler()
    return driver


def _devices() -> list[Any]:
    """Those of every platform, GPUs first."""

    def listed(find: Any) -> Any:
        try:
            return find()
        except cl.Error:  # which is how OpenCL says that there are none
            return []

    found = [one for platform in listed(cl.get_platforms) for one in listed(platform.get_devices)]
    return sorted(found, key=lambda one: not one.type & cl.device_type.GPU)


class OpenCL(Driver):
    warp_size = 1
    """No kernel may count on threads that keep in step."""

    def __init__(self, device: Device, own: Any) -> None:
        super().__init__(device)
        self.own, self.device_name = own, own.name
        self.total_global_memory = own.global_mem_size
        self.max_threads_per_block = own.max_work_group_size
        self.max_thread_dimensions = own.max_work_item_sizes[:3]
        self.max_shared_memory_per_block = own.local_mem_size
        self.multi_processor_count = own.max_compute_units
        self.max_clock_rate = own.max_clock_frequency * 1000
        self.l2_cache_size_bytes = own.global_mem_cache_size
        self.texture_spatial_limit = own.image2d_max_width if own.image_support else 0
        self.compute_version, self.driver_version = own.version.split()[1], own.driver_version

    @cached_property
    def context(self) -> Any:
        return cl.Context([self.own])

    @cached_property
    def queue(self) -> Any:
        return cl.CommandQueue(self.context)

    def check_compiler(self) -> None:
        """A PoCL whose LLVM is older than the processor lists a device, but builds nothing."""
        try:
            cl.Program(self.context, "kernel void empty() {}").build(["-w"])
        except cl.Error as error:
            raise UnsupportedError(
                f"the driver of {self}, version {self.driver_version}, cannot build even an empty "
                f"kernel: {_REMEDY}\n{error}"
            ) from None

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """pyopencl checks every status, and each of its errors leaves through here."""
        super().__exit__(kind, error, traceback)
        if isinstance(error, cl.Error):
            advice = ": it may be out of memory" if _is_out_of_memory(error) else ""
            raise Error(f"{self} failed{advice}: {error}") from None

    def reserve(self, size: int) -> Any:
        with self:
            try:
                return cl.Buffer(self.context, cl.mem_flags.READ_WRITE, size)
            except cl.Error as error:
                if not _is_out_of_memory(error):
                    raise
        return None

    def free(self, handle: Any) -> None:
        with self:
            handle.release()

    def write(self, target: Pointer, source: NDArray[np.uint8]) -> None:
        with self:
            cl.enqueue_copy(self.queue, target.block.handle, source, dst_offset=target.offset)

    def read(self, target: NDArray[np.uint8], source: Pointer) -> None:
        with self:
            cl.enqueue_copy(self.queue, target, source.block.handle, src_offset=source.offset)

    def copy(self, target: Pointer, source: Pointer, size: int) -> None:
        with self:
            buffers = target.block.handle, source.block.handle
            offsets: dict[str, Any] = {"dst_offset": target.offset, "src_offset": source.offset}
            cl.enqueue_copy(self.queue, *buffers, byte_count=size, **offsets)

    def finish(self) -> None:
        with self:
            self.queue.finish()

    def flush(self) -> None:
        with self:
            self.queue.flush()

    def load(self, code: DeviceCode) -> Program:
        return _Program(self, code)


def _is_out_of_memory(error: Any) -> bool:
    return error.code in _OUT_OF_MEMORY


class _Program(Program):
    def __init__(self, driver: OpenCL, code: DeviceCode) -> None:
        self._driver, own = driver, driver.own
        if not code.kernels:
            return
        for name, kernel in code.kernels.items():
            # Each counts as 8 bytes, which may be more than it takes. A pointer has an offset.
            size = 8 * (
                _COMMON_ARGUMENTS + len(kernel.parameters) + kernel.parameters.count(POINTER)
            )
            if size > own.max_parameter_size:
                raise BadValueError(
                    f"the kernel {name} takes {size} bytes of arguments, and {driver} grants "
                    f"{own.max_parameter_size}: split it into kernels of fewer tensors"
                )
        options = ["-cl-std=CL1.2", "-w"]
        if own.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        with driver:
            try:
                self._built = cl.Program(driver.context, code.source).build(options)
            except cl.RuntimeError as error:
                if "double" in code.source and not own.double_fp_config:
                    raise UnsupportedError(
                        f"{driver} has no float64: cast the model to float32"
                    ) from None
                raise InternalError(f"{driver} cannot build the kernels: {error}") from None

    def prepare(self, commands: Sequence[Command], locate: Locator) -> list[Step]:
        image, steps = cache(self._image), []
        for command in commands:
            if isinstance(command, Launch):
                steps.append(self._launch(command, locate, image))
            else:
                assert isinstance(command, Copy)
                steps.append(self._copy(command, locate, image))
        return steps

    def _image(self, image: Image) -> Any:
        driver, own = self._driver, self._driver.own
        most = (own.image2d_max_height, own.image2d_max_width) if own.image_support else (0, 0)
        if image.height > most[0] or image.width > most[1]:
            raise BadValueError(
                f"an image of {image.height}×{image.width} is more than the {most[0]}×{most[1]} "
                f"of {driver}: move the axis separator, or use global scope"
            )
        form = cl.ImageFormat(cl.channel_order.R, _CHANNELS[image.dtype])
        shape = max(image.width, 1), max(image.height, 1)
        return cl.create_image(driver.context, cl.mem_flags.READ_WRITE, form, shape)

    def _launch(self, launch: Launch, locate: Locator, image: Any) -> Step:
        """Each launch has a kernel object of its own, which keeps the arguments that are fixed."""
        driver, info = self._driver, cl.kernel_work_group_info
        kernel = cl.Kernel(self._built, launch.kernel)
        limit = partial(kernel.get_work_group_info, device=driver.own)
        free_bytes = driver.max_shared_memory_per_block - limit(info.LOCAL_MEM_SIZE)
        driver.check_launch(launch, limit(info.WORK_GROUP_SIZE), free_bytes)
        fault, site, *own = launch.arguments
        assert isinstance(fault, Address)
        shared = cl.LocalMemory(max(launch.shared_bytes, POINTER_ALIGNMENT))
        fixed: list[Any] = [locate(fault).block.handle, site, shared]
        moving = []
        for argument in own:
            if not isinstance(argument, Address):
                fixed.append(image(argument) if isinstance(argument, Image) else argument)
            elif argument.space in (Space.OPERAND, Space.NULL):
                if argument.space is Space.OPERAND:
                    moving.append((len(fixed), argument.number, argument.offset))
                fixed += [fixed[0], _int64(0)]  # any buffer, since pyopencl 2025 takes no None
            else:
                pointer = locate(argument)
                fixed += [pointer.block.handle, _int64(pointer.offset)]
        for position, value in enumerate(fixed):
            kernel.set_arg(position, value)
        whole = tuple(b * t for b, t in zip(launch.blocks, launch.threads, strict=True))
        enqueue = partial(cl.enqueue_nd_range_kernel, driver.queue, kernel, whole, launch.threads)

        def step(operands: Sequence[Pointer], images: object = fixed) -> None:
            """It holds on to the images, which a kernel object does not."""
            for position, number, distance in moving:
                block, offset = operands[number]
                kernel.set_arg(position, block.handle)
                kernel.set_arg(position + 1, _int64(offset + distance))
            enqueue()

        return step

    def _copy(self, copy: Copy, locate: Locator, image: Any) -> Step:
        driver, ends = self._driver, (copy.target, copy.source)
        fixed = {
            end: image(end) if isinstance(end, Image) else locate(end)
            for end in ends
            if isinstance(end, Image) or end.space is not Space.OPERAND
        }
        whole: dict[str, Any] = {}
        for end in ends:
            if isinstance(end, Image):
                whole = {"origin": (0, 0), "region": (end.width, end.height)}

        def found(end: Any, operands: Sequence[Pointer]) -> Any:
            return fixed[end] if end in fixed else operands[end.number].advanced(end.offset)

        def step(operands: Sequence[Pointer]) -> None:
            target, source = (found(end, operands) for end in ends)
            if not whole:
                driver.copy(target, source, copy.size)
            elif isinstance(source, Pointer):
                buffer, offset = source.block.handle, source.offset
                cl.enqueue_copy(driver.queue, target, buffer, offset=offset, **whole)
            else:
                buffer, offset = target.block.handle, target.offset
                cl.enqueue_copy(driver.queue, buffer, source, offset=offset, **whole)

        return step
