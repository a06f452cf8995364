"""`Module`: compiled functions by name, to call, time, read, save and load."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from treadle.errors import BadKeyError, BadValueError, UnsupportedError
from treadle.runtime import artifact, listing
from treadle.runtime.device import Device, sync_all
from treadle.runtime.executable import Executable
from treadle.runtime.gpu.program import CUBIN, PTX, DeviceCode
from treadle.runtime.registry import get_global_func
from treadle.runtime.saving import write_file
from treadle.runtime.timing import Timer


class DeviceModule:
    """The kernels for one kind of GPU, to read."""

    imports: tuple[DeviceModule, ...] = ()

    def __init__(self, code: DeviceCode) -> None:
        self.kind, self._code = code.kind, code

    def inspect_source(self, fmt: str = "") -> str:
        """CUDA C or OpenCL C, or with "ptx" what NVRTC has made of the former."""
        if fmt == CUBIN:
            raise UnsupportedError("a cubin is not text: use write_to_file")
        return self._rendered(fmt).decode()

    get_source = inspect_source

    def write_to_file(self, file_name: str | os.PathLike[str], fmt: str = "") -> None:
        _write(file_name, fmt, self._rendered)

    def _rendered(self, form: str) -> bytes:
        binaries, own = self._code.binaries, {"cuda": "cu", "opencl": "cl"}[self.kind]
        if form in ("", own, self.kind):
            return self._code.source.encode()
        if form not in binaries:
            raise BadValueError(f"the forms of this code are {[own, *binaries]}, not {form!r}")
        return binaries[form].rstrip(b"\0") if form == PTX else binaries[form]


class Module:
    """`module["name"]` is a function, and `module(...)` calls the only one, or `main`."""

    kind = "llvm"
    _BY_NAME: tuple[str, ...] = "stats", "as_text"
    """The methods that `module[name]` gives, unless a compiled function has that name."""

    def __init__(self, executable: Executable) -> None:
        self.executable = executable
        self._functions: dict[str, Callable[..., Any]] = {}
        self._devices: Sequence[Device] = ()

    @property
    def imports(self) -> tuple[DeviceModule, ...]:
        """The modules of device code. Code for a CPU has none."""
        return tuple(map(DeviceModule, self.executable.device_code))

    imported_modules = imports

    def get_function(self, name: str, query_imports: bool = False) -> Callable[..., Any]:
        if name not in self._functions:
            if name in self._BY_NAME and name not in self.executable.functions:
                return getattr(self, name)  # type: ignore[no-any-return]
            self._functions[name] = self.executable.tvm_function(name, self._devices)
        return self._functions[name]

    def __getitem__(self, name: str) -> Callable[..., Any]:
        return self.get_function(name)

    def implements_function(self, name: str, query_imports: bool = False) -> bool:
        return name in self.executable.functions

    @property
    def entry_name(self) -> str:
        names = list(self.executable.functions)
        if len(names) != 1 and "main" not in names:
            raise BadKeyError(f"say which function to call: there are {names}")
        return names[0] if len(names) == 1 else "main"

    def __call__(self, *args: Any) -> Any:
        return self[self.entry_name](*args)

    def time_evaluator(
        self,
        func_name: str,
        dev: Device,
        number: int = 10,
        repeat: int = 1,
        min_repeat_ms: float = 0,
        *,
        cooldown_interval_ms: float = 0,
        repeats_to_cooldown: int = 1,
        f_preproc: str = "",
    ) -> Timer:
        """A function that takes the same arguments, and gives a `BenchmarkResult`.

        `f_preproc` names a registered function, which runs before each repeat.
        """
        prepare = get_global_func(f_preproc) if f_preproc else None
        pauses = cooldown_interval_ms, repeats_to_cooldown
        wait = sync_all if self.executable.device_code else None
        return Timer(self[func_name], number, repeat, min_repeat_ms, *pauses, prepare, wait)

    def stats(self) -> str:
        """A summary of the functions, the code and the weights."""
        return listing.stats(self.executable)

    def as_text(self) -> str:
        """The virtual machine's instructions."""
        return listing.as_text(self.executable)

    def inspect_source(self, fmt: str = "") -> str:
        """The kernels as optimised LLVM IR ("ll", the default) or as assembly ("s" or "asm")."""
        if fmt == "o":
            raise UnsupportedError("an object file is not text: use write_to_file")
        return self._rendered(fmt or "ll").decode()

    get_source = inspect_source

    def write_to_file(self, file_name: str | os.PathLike[str], fmt: str = "") -> None:
        """Write the kernels as "ll", "s" or an object file, "o": by default, as the suffix says."""
        _write(file_name, fmt, self._rendered)

    def _rendered(self, form: str) -> bytes:
        if self.executable.render is None:
            raise UnsupportedError("a module that was loaded from a file has no source")
        return self.executable.render(form)

    def export_library(
        self,
        file_name: str | os.PathLike[str],
        *,
        workspace_dir: str | None = None,
        **linking: Any,
    ) -> None:
        """Write one file for `load_module`. It is Treadle's own format, whatever its suffix."""
        if asked := sorted(name for name, value in linking.items() if value):
            raise UnsupportedError(f"export_library runs no linker, so it takes no {asked[0]}")
        artifact.save(self.executable, file_name)

    def __repr__(self) -> str:
        return f"<Module with {', '.join(self.executable.functions) or 'no function'}>"


def _write(file_name: str | os.PathLike[str], form: str, render: Callable[[str], bytes]) -> None:
    write_file(file_name, render(form or Path(file_name).suffix.removeprefix(".")))


def load_module(path: str | os.PathLike[str]) -> Module:
    """Open what `export_library` wrote. It holds native code: trust it as a shared library."""
    return Module(artifact.read(path))
