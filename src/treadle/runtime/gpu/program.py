"""What the compiler and the runtime agree on about code for a GPU.

The host's part of a kernel is native code that never reads device memory, so what it does depends
on sizes alone. It asks for each piece of work by `call_packed` of one of the names below.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

LAUNCH = "treadle.gpu.launch_v1"
"""`(kernel's name, blocks x y z, threads x y z, bytes of shared memory, *arguments)`.

A launch of no blocks or no threads does nothing.
"""
ALLOCATE = "treadle.gpu.allocate_v1"
"""`(bytes) -> handle`: scratch memory, until the matching `RELEASE`."""
ALLOCATE_IMAGE = "treadle.gpu.allocate_image_v1"
"""`(dtype, height, width) -> handle`: as `ALLOCATE`, but a 2-D image of OpenCL's."""
RELEASE = "treadle.gpu.release_v1"
"""`()`: ends the life of the latest allocation."""
COPY = "treadle.gpu.copy_v1"
"""`(target, source, bytes)`. One of the two may be an image, which is then copied whole."""
MARK = "treadle.gpu.mark_v1"
"""`(where)`: names the part of the model that the next launches stand for."""
REQUESTS = LAUNCH, ALLOCATE, ALLOCATE_IMAGE, RELEASE, COPY, MARK

MOVE = "to_device"
"""The instruction that gives its operand on the device that its one detail names."""

CUBIN, PTX = "cubin", "ptx"
POINTER, IMAGE = "handle", "image"

POINTER_ALIGNMENT = 16
"""Kernels count on this of every pointer, for their widest loads."""


@dataclass(frozen=True)
class DeviceKernel:
    """A function that each thread runs.

    It takes a pointer to the fault record, then an int32 `site`, then its `parameters`. In OpenCL
    it takes the shared memory between `site` and the parameters, and each `POINTER` is a buffer
    followed by an int64 offset in bytes. In CUDA the shared memory is dynamic.

    The fault record is an int32 site, an int32 position in `messages`, and an int64 for each of
    `FAULT_VALUES`. It starts as zeros, and the first thread that fails fills it in. `site` is
    positive, and tells apart the launches that share a record.
    """

    parameters: tuple[str, ...]
    """Each is `POINTER`, `IMAGE`, "int64", "float32" or "float64"."""
    messages: tuple[str, ...] = ()
    """The ways in which it can fail, with a `%d` for each value and `%%` for a `%`."""


@dataclass(frozen=True, eq=False)
class DeviceCode:
    """The kernels of an executable for one kind of device, "cuda" or "opencl"."""

    kind: str
    source: str
    kernels: Mapping[str, DeviceKernel]
    arch: str = ""
    binaries: Mapping[str, bytes] = field(default_factory=dict)
    """In CUDA, the source as a `CUBIN` for `arch`, and as `PTX`."""
    replays_graphs: bool = False
