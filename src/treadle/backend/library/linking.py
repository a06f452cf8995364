"""Has the system's C compiler link a library, and puts that and its header in place."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.backend.library import tables
from treadle.backend.library.header import EXPORTS, FIRST_LINE, header, prefix_of
from treadle.codegen.llvm.builder import Unit
from treadle.codegen.llvm.machine import compile_ir
from treadle.codegen.llvm.types import quoted
from treadle.errors import BadTypeError, BadValueError, Error, UnsupportedError
from treadle.runtime import host
from treadle.runtime.artifact import checked_path
from treadle.runtime.callbacks import CALL_PYTHON
from treadle.runtime.executable import Executable
from treadle.runtime.model import ENTRY, Model
from treadle.runtime.saving import replacing, scratch_folder
from treadle.runtime.systems import system
from treadle.runtime.systems.triples import LINUX, platform_of
from treadle.runtime.tensor import ALIGNMENT
from treadle.target import Cpu

_FLAGS = [
    *("-std=gnu11", "-O1", "-fPIC", "-shared", "-pthread", "-lm"),
    "-Wl,--version-script=exports.map",  # so that the kernels of two libraries cannot meet
    "-Wl,-z,defs",
    "-Wl,-z,nodelete",  # the pool's threads and the outputs' deleters outlive a dlclose
]


def export_library(model: Model, path: str | os.PathLike[str]) -> Path:
    """Write a shared library with the code and the weights, and a C header. Give the header's path.

    This needs a C compiler for the model's target: `$CC`, or else `cc` or Debian's cross compiler.
    """
    if not isinstance(model, Model):
        raise BadTypeError(f"expected a treadle.Model, not {type(model).__name__}")
    system.require_posix("linking a C library")
    executable, library = model._executable, checked_path(path)
    if library.suffix != ".so":
        raise BadValueError(f"the name of a library ends in .so, and {library.name!r} does not")
    for device_code in executable.device_code:
        raise UnsupportedError(
            f"a library runs on the CPU only, and the model was compiled for {device_code.kind}: "
            "save it as a .treadle file"
        )
    if any(CALL_PYTHON.encode() in code for code in executable.objects):
        raise UnsupportedError("a kernel of the model calls Python, so it cannot be a library")
    declarations, prefix = checked_path(library.with_suffix(".h")), prefix_of(library.stem)
    if os.path.realpath(declarations) == os.path.realpath(library):
        raise BadValueError(f"{library} and its header {declarations} are links to one file")
    with replacing(library, 0o777) as library_file, replacing(declarations) as header_file:
        if declarations.exists() and not declarations.read_bytes().startswith(FIRST_LINE.encode()):
            raise BadValueError(
                f"{declarations} would be overwritten, and Treadle did not write it"
            )
        header_file.write(header(prefix, executable.routine(ENTRY)).encode("ascii"))
        with scratch_folder(library) as folder, open(_link(executable, prefix, folder), "rb") as so:
            shutil.copyfileobj(so, library_file)
    return declarations


def _link(executable: Executable, prefix: str, folder: Path) -> Path:
    compiler = _compiler(executable.triple)
    offsets = _write_weights(executable.constants, folder / tables.WEIGHTS_FILE)
    (folder / "model.c").write_text(tables.source(executable, prefix, offsets), "ascii")
    exports = "".join(f"{prefix}_{name}; " for name in EXPORTS)
    (folder / "exports.map").write_text(f"{{ global: {exports} local: *; }};", "ascii")
    objects = [*executable.objects, executable.pool, _natives(executable)]
    names = [f"{number}.o" for number in range(len(objects))]
    for name, code in zip(names, objects, strict=True):
        (folder / name).write_bytes(code)
    command = [*compiler, f"-I{Path(__file__).parent}", "model.c", *names, *_FLAGS, "-omodel.so"]
    try:
        done = subprocess.run(
            command, cwd=folder, capture_output=True, text=True, errors="replace", check=False
        )
    except OSError as error:
        raise UnsupportedError(
            f"linking a library needs a C compiler for {executable.triple}, and {compiler[0]} "
            f"cannot be run: {error.strerror}. Install it, or name another in CC"
        ) from None
    if done.returncode:
        raise Error(f"{compiler[0]} cannot link for {executable.triple}:\n{done.stderr.strip()}")
    return folder / "model.so"


def _compiler(triple: str) -> list[str]:
    architecture, target_system = platform_of(triple)
    if target_system != LINUX:
        raise UnsupportedError(f"Treadle links libraries for Linux only, not for {triple}")
    is_native = platform_of(triple) == platform_of(host.triple())
    try:
        named = shlex.split(os.environ.get("CC", ""))
    except ValueError as error:
        raise BadValueError(f"cannot read CC as a command: {error}") from None
    program, *options = named or ["cc" if is_native else f"{architecture}-linux-gnu-gcc"]
    return [os.path.abspath(program) if os.sep in program else program, *options]


def _write_weights(constants: Sequence[NDArray[Any]], path: Path) -> list[int]:
    offsets = []
    with path.open("wb") as file:
        for constant in constants:
            offsets.append(file.tell())
            file.write(constant.reshape(-1).view(np.uint8).data)
            file.write(bytes(-file.tell() % ALIGNMENT))
    return offsets


def _natives(executable: Executable) -> bytes:
    """An object file that lists the stretches' functions, whose names C could not spell."""
    names = [name for stretch in executable.stretches for name in (stretch.plan, stretch.run)]
    symbols = [f'@"{quoted(name)}"' if name else "null" for name in names]
    lines = [f"declare i32 {symbol}()" for symbol in symbols if symbol != "null"]
    items = ", ".join(f"ptr {symbol}" for symbol in symbols)
    lines.append(f"@{tables.NATIVES} = constant [{len(symbols)} x ptr] [{items}]")
    return compile_ir(Unit("\n".join(lines)), Cpu(executable.triple, "generic", frozenset()), 0)
