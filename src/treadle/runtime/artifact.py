"""The file that a compiled model is saved as. docs/artifact.md gives the layout."""

from __future__ import annotations

import mmap
import os
import struct
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from treadle.errors import BadTypeError, BadValueError, Error
from treadle.runtime import manifest
from treadle.runtime.executable import Executable
from treadle.runtime.tensor import ALIGNMENT

MAGIC, VERSION = b"\x89TREADLE", 2
_VERSION_WITHOUT_GPU = 1
"""A file has the earliest version that can hold it, so that as many readers as can open it."""
_PREFIX = struct.Struct("<8sII")
"""The magic, the version, and a CRC-32 of the rest of the file."""
_SIZES = struct.Struct("<QQ")
"""The manifest's and the file's."""
_HEADER_BYTES = _PREFIX.size + _SIZES.size
_CHUNK_BYTES = 1 << 16
DRAFT_SUFFIX = ".partial"


def checked_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise BadTypeError(f"expected the path of a file, not {type(path).__name__}")
    if "\0" in str(path) or (os.path.exists(path) and not os.path.isfile(path)):
        raise BadValueError(f"{os.fspath(path)!r} is not a regular file")
    return Path(path)


def _padding(size: int) -> bytes:
    return bytes(-size % ALIGNMENT)


def save(executable: Executable, path: str | os.PathLike[str], is_durable: bool = True) -> None:
    """Write the file whole or not at all. Whoever has the old one open keeps the old one.

    A durable save waits for the disk, so that this holds through a loss of power too.
    """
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
    version = VERSION if executable.device_code else _VERSION_WITHOUT_GPU
    draft = checked_path(path).parent / f".{os.urandom(16).hex()}{DRAFT_SUFFIX}"
    try:
        with draft.open("xb") as file:
            file.writelines([_PREFIX.pack(MAGIC, version, checksum), *pieces])
            if is_durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None
    finally:
        with suppress(OSError):
            draft.unlink()


def is_artifact(path: str | os.PathLike[str]) -> bool:
    """Whether this is a file that starts as a saved model does."""
    try:
        with checked_path(path).open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except (OSError, Error):
        return False


def read(path: str | os.PathLike[str]) -> Executable:
    """Map the file into memory. The weights are used where they lie."""
    try:
        with checked_path(path).open("rb") as file:
            end = _HEADER_BYTES + _verified_manifest_size(file)
            content = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    try:
        return manifest.read(bytes(content[_HEADER_BYTES:end]), content[end + len(_padding(end)) :])
    except (ValueError, RecursionError, Error) as error:
        raise BadValueError(f"{path} is damaged: its manifest cannot be read: {error}") from None


def _verified_manifest_size(file: BinaryIO) -> int:
    header, path = file.read(_HEADER_BYTES), file.name
    if header.startswith(b"\x7fELF"):
        raise BadValueError(f"{path} is a shared library: Python loads a saved .treadle file")
    if len(header) < _HEADER_BYTES or not header.startswith(MAGIC):
        raise BadValueError(f"{path} is not a model that Treadle saved")
    _, version, checksum = _PREFIX.unpack_from(header)
    manifest_size, total = _SIZES.unpack_from(header, _PREFIX.size)
    if not 1 <= version <= VERSION:
        raise BadValueError(
            f"{path} has format version {version}, and this Treadle reads 1 to {VERSION}"
        )
    if (size := os.fstat(file.fileno()).st_size) != total:
        raise BadValueError(f"{path} is damaged: it should have {total} bytes, but has {size}")
    # Read, and not mapped: rows of a table that no call looks up then never become resident.
    found = zlib.crc32(header[_PREFIX.size :])
    while chunk := file.read(_CHUNK_BYTES):
        found = zlib.crc32(chunk, found)
    if found != checksum:
        raise BadValueError(f"{path} is damaged: its checksum does not match")
    return int(manifest_size)
