"""The file that a compiled model is saved as. docs/artifact.md gives the layout."""

from __future__ import annotations

import json
import mmap
import os
import struct
import uuid
import zlib
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from treadle.errors import BadTypeError, BadValueError, Error
from treadle.runtime.executable import Executable
from treadle.runtime.program import Routine, Stretch
from treadle.runtime.tensor import ALIGNMENT

MAGIC, VERSION = b"\x89TREADLE", 1
_PREFIX = struct.Struct("<8sII")
"""The magic, the version, and a CRC-32 of the rest of the file."""
_SIZES = struct.Struct("<QQ")
"""The manifest's and the file's."""
_HEADER_BYTES = _PREFIX.size + _SIZES.size
DRAFT_SUFFIX = ".partial"


def _checked_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise BadTypeError(f"expected the path of a file, not {type(path).__name__}")
    if "\0" in str(path) or (os.path.exists(path) and not os.path.isfile(path)):
        raise BadValueError(f"{os.fspath(path)!r} is not a regular file")
    return Path(path)


def _padding(size: int) -> bytes:
    return bytes(-size % ALIGNMENT)


def save(executable: Executable, path: str | os.PathLike[str]) -> None:
    """Write the file whole or not at all. Whoever has the old one open keeps the old one."""
    pieces: list[Any] = []
    end = 0

    def place(content: Any) -> list[int]:
        nonlocal end
        start, size = end, len(content)
        pieces.extend([content, _padding(size)])
        end += size + len(pieces[-1])
        return [start, size]

    manifest = json.dumps(
        {
            "triple": executable.triple,
            "features": list(executable.features),
            "stretches": list(map(asdict, executable.stretches)),
            "functions": {name: asdict(f) for name, f in executable.functions.items()},
            "objects": list(map(place, executable.objects)),
            "pool": place(executable.pool),
            "constants": [place(c.reshape(-1).view(np.uint8)) for c in executable.constants],
        }
    ).encode()
    pieces[:0] = [manifest, _padding(_HEADER_BYTES + len(manifest))]
    pieces.insert(0, _SIZES.pack(len(manifest), _HEADER_BYTES + sum(map(len, pieces))))
    checksum = 0
    for piece in pieces:
        checksum = zlib.crc32(piece, checksum)
    draft = _checked_path(path).parent / f".{uuid.uuid4().hex}{DRAFT_SUFFIX}"
    try:
        with draft.open("xb") as file:
            file.writelines([_PREFIX.pack(MAGIC, VERSION, checksum), *pieces])
        draft.replace(path)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None
    finally:
        with suppress(OSError):
            draft.unlink()


def is_artifact(path: str | os.PathLike[str]) -> bool:
    """Whether this is a file that starts as a saved model does."""
    try:
        with _checked_path(path).open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except (OSError, Error):
        return False


def read(path: str | os.PathLike[str]) -> Executable:
    """Map the file into memory. The weights are used where they lie."""
    try:
        with _checked_path(path).open("rb") as file:
            header = file.read(_HEADER_BYTES)
            if len(header) < _HEADER_BYTES or not header.startswith(MAGIC):
                raise BadValueError(f"{path} is not a model that Treadle saved")
            content = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    _, version, checksum = _PREFIX.unpack_from(header)
    manifest_size, total = _SIZES.unpack_from(header, _PREFIX.size)
    if version != VERSION:
        raise BadValueError(
            f"{path} has format version {version}, and this Treadle reads {VERSION}"
        )
    if len(content) != total:
        raise BadValueError(
            f"{path} is damaged: it should have {total} bytes, but has {len(content)}"
        )
    if zlib.crc32(content[_PREFIX.size :]) != checksum:
        raise BadValueError(f"{path} is damaged: its checksum does not match")
    end = _HEADER_BYTES + manifest_size
    data = content[end + len(_padding(end)) :]
    try:
        manifest = json.loads(bytes(content[_HEADER_BYTES:end]))
        return Executable(
            manifest["triple"],
            manifest["features"],
            [bytes(data[start : start + size]) for start, size in manifest["objects"]],
            bytes(data[manifest["pool"][0] : sum(manifest["pool"])]),
            list(map(Stretch.from_json, manifest["stretches"])),
            {name: Routine.from_json(f) for name, f in manifest["functions"].items()},
            [np.frombuffer(data[at : at + size], np.uint8) for at, size in manifest["constants"]],
        )
    except (ValueError, LookupError, TypeError):
        raise BadValueError(f"{path} is damaged: its manifest cannot be read") from None
