"""`tvm.rpc`: a session on this machine. There is none on another."""

import os
from functools import partial
from pathlib import Path

from treadle.errors import BadValueError
from treadle.runtime.device import cpu, device
from treadle.runtime.module import Module, load_module
from treadle.runtime.registry import get_global_func

from .contrib.utils import tempdir


class LocalSession:
    """Its files are in a temporary directory, which is removed with it."""

    get_function = staticmethod(get_global_func)
    cl, cuda = staticmethod(partial(device, "opencl")), staticmethod(partial(device, "cuda"))
    cpu, device = staticmethod(cpu), staticmethod(device)

    def __init__(self) -> None:
        self._folder = tempdir()

    def upload(self, data: bytes | str | os.PathLike[str], target: str | None = None) -> None:
        """Copy a file, under its own name by default, or store bytes as `target`."""
        if isinstance(data, str | os.PathLike):
            file = Path(data)
            data, target = file.read_bytes(), target or file.name
        if not target:
            raise BadValueError("to upload bytes, name their file with `target`")
        (self._folder / target).write_bytes(data)

    def download(self, path: str) -> bytearray:
        return bytearray((self._folder / path).read_bytes())

    def remove(self, path: str) -> None:
        (self._folder / path).unlink()

    def load_module(self, path: str) -> Module:
        return load_module(self._folder / path)
