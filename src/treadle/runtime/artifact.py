"""The file that a compiled model is saved as. docs/artifact.md gives the layout."""

from __future__ import annotations

import json
import mmap
import os
import struct
import uuid
import zlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from treadle.errors import BadValueError, Error
from treadle.runtime.executable import Executable
from treadle.runtime.program import Routine, Stretch
from treadle.runtime.tensor import ALIGNMENT

MAGIC, VERSION = b"\x89TREADLE", 1
_HEADER = struct.Struct("<8sIIQQ")
"""The magic, the version, a CRC-32 of the rest of the file, the manifest's size, the file's."""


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
    pieces[:0] = [manifest, _padding(_HEADER.size + len(manifest))]
    checksum = 0
    for piece in pieces:
        checksum = zlib.crc32(piece, checksum)
    total = _HEADER.size + sum(map(len, pieces))
    draft = Path(path).parent / f".{uuid.uuid4().hex}.partial"
    try:
        with draft.open("xb") as file:
            file.writelines([_HEADER.pack(MAGIC, VERSION, checksum, len(manifest), total), *pieces])
        draft.replace(path)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None
    finally:
        if draft.exists():
            draft.unlink()


def is_artifact(path: str | os.PathLike[str]) -> bool:
    """Whether this is a file that starts as a saved model does."""
    try:
        with open(path, "rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError:
        return False


def read(path: str | os.PathLike[str]) -> Executable:
    """Map the file into memory. The weights are used where they lie."""
    try:
        with open(path, "rb") as file:
            header = file.read(_HEADER.size)
            if len(header) < _HEADER.size or not header.startswith(MAGIC):
                raise BadValueError(f"{path} is not a model that Treadle saved")
            content = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    _, version, checksum, manifest_size, total = _HEADER.unpack(header)
    if version != VERSION:
        raise BadValueError(
            f"{path} has format version {version}, and this Treadle reads {VERSION}"
        )
    if len(content) != total:
        raise BadValueError(
            f"{path} is damaged: it should have {total} bytes, but has {len(content)}"
        )
    if zlib.crc32(content[_HEADER.size :]) != checksum:
        raise BadValueError(f"{path} is damaged: its checksum does not match")
    end = _HEADER.size + manifest_size
    data = content[end + len(_padding(end)) :]
    try:
        manifest = json.loads(bytes(content[_HEADER.size : end]))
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
