"""The file that a compiled model is saved as. docs/artifact.md gives the layout."""

from __future__ import annotations

import mmap
import os
import struct
import zlib
from io import BufferedReader
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from treadle.errors import BadTypeError, BadValueError, Error
from treadle.runtime import manifest
from treadle.runtime.executable import Executable
from treadle.runtime.saving import replacing
from treadle.runtime.tensor import ALIGNMENT, aligned_empty

MAGIC, VERSION = b"\x89TREADLE", 3
_PREFIX = struct.Struct("<8sII")
"""The magic, the version, and a CRC-32 of the rest of the file."""
_SIZES = struct.Struct("<QQ")
"""The manifest's and the file's."""
_HEADER_BYTES = _PREFIX.size + _SIZES.size
_CHUNK_BYTES = 1 << 18
"""So few that a chunk is still in the cache when its checksum is taken."""


def checked_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise BadTypeError(f"expected the path of a file, not {type(path).__name__}")
    if "\0" in str(path) or (os.path.exists(path) and not os.path.isfile(path)):
        raise BadValueError(f"{os.fspath(path)!r} is not a regular file")
    return Path(path)


def _padding(size: int) -> bytes:
    return bytes(-size % ALIGNMENT)


def save(executable: Executable, path: str | os.PathLike[str], is_durable: bool = True) -> None:
    with replacing(checked_path(path), is_durable=is_durable) as file:
        write(executable, file)


def write(executable: Executable, file: BinaryIO) -> None:
    pieces: list[Any] = []
    end = 0

    def place(content: Any) -> list[int]:
        nonlocal end
        start, size = end, len(content)
        pieces.extend([content, _padding(size)])
        end += size + len(pieces[-1])
        return [start, size]

    text = manifest.written(executable, place)
    pieces[:0] = [text, _padding(_HEADER_BYTES + len(text))]
    pieces.insert(0, _SIZES.pack(len(text), _HEADER_BYTES + sum(map(len, pieces))))
    checksum = 0
    for piece in pieces:
        checksum = zlib.crc32(piece, checksum)
    file.writelines([_PREFIX.pack(MAGIC, _version(executable), checksum), *pieces])


def _version(executable: Executable) -> int:
    """The earliest that can hold it, so that as many readers as possible can open the file."""
    return 3 if executable.keeps_state else 2 if executable.device_code else 1


def is_artifact(path: str | os.PathLike[str]) -> bool:
    """Whether this is a file that starts as a saved model does."""
    try:
        with checked_path(path).open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except (OSError, Error):
        return False


def read(path: str | os.PathLike[str], is_mapped: bool = False) -> Executable:
    """The weights are used where they lie: in a copy of the file, or else in its own pages."""
    try:
        with checked_path(path).open("rb") as file:
            content = _verified_content(file, is_mapped)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    except MemoryError:
        raise Error(f"there is not enough memory to read {path}") from None
    end = _HEADER_BYTES + _SIZES.unpack_from(content, _PREFIX.size)[0]
    try:
        return manifest.read(bytes(content[_HEADER_BYTES:end]), content[end + len(_padding(end)) :])
    except (ValueError, RecursionError, Error) as error:
        raise BadValueError(f"{path} is damaged: its manifest cannot be read: {error}") from None


def _verified_content(file: BufferedReader, is_mapped: bool) -> memoryview:
    header, path = file.read(_HEADER_BYTES), file.name
    if header.startswith(b"\x7fELF"):
        raise BadValueError(f"{path} is a shared library: Python loads a saved .treadle file")
    if len(header) < _HEADER_BYTES or not header.startswith(MAGIC):
        raise BadValueError(f"{path} is not a model that Treadle saved")
    _, version, checksum = _PREFIX.unpack_from(header)
    _, total = _SIZES.unpack_from(header, _PREFIX.size)
    if not 1 <= version <= VERSION:
        raise BadValueError(
            f"{path} has format version {version}, and this Treadle reads 1 to {VERSION}"
        )
    if (size := os.fstat(file.fileno()).st_size) != total:
        raise BadValueError(f"{path} is damaged: it should have {total} bytes, but has {size}")
    found = zlib.crc32(header[_PREFIX.size :])
    if is_mapped:
        # Read the file, not the mapping, so that only the weights a call uses become resident.
        while chunk := file.read(_CHUNK_BYTES):
            found = zlib.crc32(chunk, found)
        content = memoryview(mmap.mmap(file.fileno(), total, access=mmap.ACCESS_READ))
    else:
        content = aligned_empty([total], np.dtype(np.uint8)).data  # on huge pages, if it is large
        content[: (done := _HEADER_BYTES)] = header
        while count := file.readinto(content[done : done + _CHUNK_BYTES]):
            found, done = zlib.crc32(content[done : done + count], found), done + count
    if found != checksum:
        raise BadValueError(f"{path} is damaged: its checksum does not match")
    return content.toreadonly()
