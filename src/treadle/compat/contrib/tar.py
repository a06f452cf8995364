"""`tvm.contrib.tar`."""

import tarfile
from collections.abc import Iterable
from os import PathLike
from pathlib import Path

from treadle.errors import BadValueError

_Path = str | PathLike[str]


def tar(output: _Path, files: Iterable[_Path]) -> None:
    """Write a gzipped archive that holds each file under its last name."""
    members: dict[str, Path] = {}
    for file in map(Path, files):
        if members.setdefault(file.name, file) is not file:
            raise BadValueError(f"an archive cannot hold two files named {file.name!r}")
    with tarfile.open(output, "w:gz", dereference=True) as archive:
        for name, file in members.items():
            archive.add(file, name)


def untar(tar_file: _Path, directory: _Path) -> None:
    """Unpack an archive. A member that would land outside the directory is an error."""
    with tarfile.open(tar_file) as archive:
        archive.extractall(directory, filter="data")
