"""A saved sharded model: a folder with `mesh.json`, and an ordinary saved model for each rank."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from pathlib import Path

from treadle.errors import BadValueError, Error
from treadle.runtime import artifact
from treadle.runtime.distributed.collectives import require_workers
from treadle.runtime.distributed.mpi import world
from treadle.runtime.executable import Executable

_INDEX, _VERSION = "mesh.json", 1


def _shard(folder: str | os.PathLike[str], mesh: Sequence[int]) -> Path:
    return Path(folder, f"rank-{require_workers(mesh).rank}.treadle")


def save(executable: Executable, mesh: Sequence[int], folder: str | os.PathLike[str]) -> None:
    """Each rank writes the index too, since ranks need not share a file system."""
    with world().together():
        shard = _shard(folder, mesh)
        draft = shard.with_suffix(artifact.DRAFT_SUFFIX)
        try:
            shard.parent.mkdir(exist_ok=True)
            artifact.save(executable, shard)
            draft.write_text(json.dumps({"version": _VERSION, "mesh": list(mesh)}), "utf-8")
            draft.replace(shard.with_name(_INDEX))
        except OSError as error:
            raise Error(f"cannot write the folder {folder}: {error.strerror}") from None
        world().barrier()


def saved_mesh(folder: object) -> list[int] | None:
    """None if this is no such folder."""
    if not (
        isinstance(folder, str | os.PathLike) and os.path.isfile(index := Path(folder, _INDEX))
    ):
        return None
    try:
        content = json.loads(index.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise BadValueError(f"cannot read {index}: {error}") from None
    match content:
        case {"version": version} if version != _VERSION:
            raise BadValueError(f"{index} has version {version}, and this Treadle reads {_VERSION}")
        case {"version": _, "mesh": [_, *_] as mesh} if all(type(n) is int and n > 0 for n in mesh):
            return list(mesh)
    raise BadValueError(f"{index} is damaged: it gives no mesh")


def read(folder: str | os.PathLike[str], mesh: Sequence[int]) -> Executable:
    """Map this rank's file, and no other."""
    with world().together():
        return artifact.read(_shard(folder, mesh))
