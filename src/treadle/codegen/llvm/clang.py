"""Turns C++ into LLVM IR for `pragma_import_llvm`, on a machine that has Clang."""

from __future__ import annotations

import shutil
import subprocess
from collections.abc import Sequence

import llvmlite.binding as llvm

from treadle.errors import BadValueError, UnsupportedError
from treadle.runtime.saving import write_file


def find_clang(required: bool = True) -> list[str]:
    """The paths of the compilers on `PATH`, the one of our own LLVM's version first."""
    names = f"clang-{llvm.llvm_version_info[0]}", "clang"
    found = [path for path in map(shutil.which, names) if path]
    if required and not found:
        raise UnsupportedError(f"there is no {' or '.join(names)} on the PATH")
    return found


def create_llvm(
    inputs: str, output: str | None = None, options: Sequence[str] = (), cc: str | None = None
) -> str:
    """Compile C++ source text. The IR is returned, and also written to `output` if given."""
    command = [cc or find_clang()[0], "-x", "c++", "-O2", *options, "-S", "-emit-llvm", "-o-", "-"]
    try:
        done = subprocess.run(command, input=inputs, capture_output=True, encoding="utf-8")
    except OSError as error:
        raise BadValueError(f"cannot compile with {command[0]}: {error}") from None
    if done.returncode:
        raise BadValueError(f"Clang refuses the source:\n{done.stderr}")
    if output is not None:
        write_file(output, done.stdout.encode())
    return done.stdout
