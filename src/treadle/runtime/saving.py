"""How Treadle writes a file: whole or not at all, through links, and with the old one's mode.

The content goes into a draft in the same folder, which is then renamed over the file. On Linux a
draft has no name until it is complete, so a killed process leaves none. A draft that has a name is
claimed by its writer, and a later save into that folder removes those whose writers have died.
"""

from __future__ import annotations

import errno
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from treadle.errors import BadValueError, Error
from treadle.runtime.systems import system

_DRAFT = ".treadle-{}.partial"
_OPEN_FILES = "/proc/self/fd"
"""The only way to reach a file that has no name."""


def write_file(path: str | os.PathLike[str], content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


@contextmanager
def replacing(
    path: str | os.PathLike[str], mode: int = 0o666, is_durable: bool = True
) -> Iterator[BinaryIO]:
    """A file to write, which takes the place of `path` if the block ends well.

    `mode`, less the umask, is for a file that is new. A durable save waits for the disk, so that
    it holds through a loss of power too. A pipe or a device is written to directly.
    """
    with _reporting(path):
        target, old = Path(os.path.realpath(path)), _status(path)
        if old and not (stat.S_ISREG(old.st_mode) and old.st_nlink):
            with open(path, "wb") as file:
                yield file
            return
        if old and not os.access(target, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        with _draft(target.parent, 0o600 if old else mode) as (file, name):
            if old:
                system.copy_permissions(target, name, file.fileno())
            yield file
            file.flush()
            if is_durable:
                system.flush(file.fileno())
            if not name.exists():  # any `src_dir_fd` makes Python ask the system to follow the link
                os.link(f"{_OPEN_FILES}/{file.fileno()}", name, src_dir_fd=file.fileno())
            system.rename(file, name, target)


@contextmanager
def scratch_folder(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A private folder for the tools that make the file `path`. It is removed as a draft is."""

    def create(name: Path) -> int:
        name.mkdir(0o700)
        return os.open(name, os.O_RDONLY)

    with _reporting(path):
        folder = Path(os.path.realpath(path)).parent
        _remove_abandoned(folder)
        descriptor, name = _claimed(folder, create)
        try:
            yield name
        finally:
            _remove(name)
            os.close(descriptor)


@contextmanager
def _reporting(path: str | os.PathLike[str]) -> Iterator[None]:
    if "\0" in os.fspath(path):
        raise BadValueError(f"{os.fspath(path)!r} cannot be the name of a file")
    try:
        yield
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None


def _status(path: str | os.PathLike[str]) -> os.stat_result | None:
    try:
        return os.stat(path)
    except FileNotFoundError:
        return None


@contextmanager
def _draft(folder: Path, mode: int) -> Iterator[tuple[BinaryIO, Path]]:
    """An empty file, and the name that it has or is to get."""
    _remove_abandoned(folder)
    if (descriptor := _unnamed(folder, mode)) is not None:
        system.claim(descriptor)
        name = _fresh_name(folder)
    else:
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        descriptor, name = _claimed(folder, lambda name: os.open(name, flags, mode))
    try:
        with open(descriptor, "wb") as file:
            yield file, name
    finally:
        _remove(name)


def _unnamed(folder: Path, mode: int) -> int | None:
    """None where the system or the file system has no such files."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir(_OPEN_FILES):
        with suppress(OSError):
            return os.open(folder, os.O_WRONLY | os.O_TMPFILE, mode)
    return None


def _claimed(folder: Path, create: Callable[[Path], int]) -> tuple[int, Path]:
    """A new draft. Another save may take one for abandoned just before it is claimed."""
    while True:
        system.claim(descriptor := create(name := _fresh_name(folder)))
        if name.exists():
            return descriptor, name
        os.close(descriptor)


def _fresh_name(folder: Path) -> Path:
    return folder / _DRAFT.format(os.urandom(8).hex())


def _remove_abandoned(folder: Path) -> None:
    for name in folder.glob(_DRAFT.format("[0-9a-f]" * 16)):
        with suppress(OSError), system.unclaimed(name):
            _remove(name)


def _remove(name: Path) -> None:
    with suppress(OSError):
        if name.is_dir():
            shutil.rmtree(name)
        else:
            name.unlink()
