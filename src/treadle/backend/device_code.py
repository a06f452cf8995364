"""Splits kernels for GPUs from their host functions, and gathers them into one source a kind."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from treadle.backend import nvrtc
from treadle.ir.late import late
from treadle.ir.names import NameSupply
from treadle.runtime.gpu.program import DeviceCode
from treadle.target.gpu import Gpu
from treadle.tir import PrimFunc

# A build for the CPU does not wait for these to be imported.
_lower_for_gpu = late("treadle.lowering.gpu:lower_for_gpu")
_print_code = late("treadle.codegen.gpu:print_code")


class DeviceSources:
    def __init__(self) -> None:
        self._names = NameSupply()
        self._functions: defaultdict[str, list[Any]] = defaultdict(list)

    def lower(self, name: str, kernel: PrimFunc, gpu: Gpu) -> PrimFunc:
        """Keep what runs on the device, and give the host function that launches it."""
        host, functions = _lower_for_gpu(name, kernel, gpu, self._names)
        self._functions[gpu.kind] += functions
        return host  # type: ignore[no-any-return]

    def compiled(self, gpus: Iterable[Gpu]) -> list[DeviceCode]:
        """OpenCL's source is left for the device's own driver to compile."""
        codes = []
        for gpu in gpus:
            if gpu.kind == "cuda":
                gpu = replace(gpu, arch=nvrtc.architecture(gpu))
            code: DeviceCode = _print_code(self._functions[gpu.kind], gpu)
            if gpu.kind == "cuda":
                binaries = nvrtc.compile_cuda(code.source, gpu.arch)
                code = replace(
                    code, arch=gpu.arch, binaries=binaries, replays_graphs=gpu.replays_graphs
                )
            codes.append(code)
        return codes
