"""A model that is spread over the ranks of a job, and the opening of a saved one that may be."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from treadle.runtime import artifact
from treadle.runtime.calling import ArrayFunction
from treadle.runtime.distributed import mpi, shards
from treadle.runtime.executable import Executable
from treadle.runtime.model import ENTRY, Model


class ShardedModel(Model):
    """One rank's part. All ranks make the same calls, in one order, and each gets whole outputs."""

    def __init__(self, executable: Executable, mesh: Sequence[int]) -> None:
        super().__init__(executable)
        self.mesh = tuple(mesh)

    @cached_property
    def _function(self) -> ArrayFunction:
        return mpi.world().guarded(self._executable.function(ENTRY))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a folder with a file for each rank. Every rank must call this."""
        shards.save(self._executable, self.mesh, path)

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardedModel, (self._executable, self.mesh)


def read_saved(
    path: str | os.PathLike[str], is_mapped: bool
) -> tuple[Executable, list[int] | None]:
    """With its mesh, if it is sharded. It is then this rank's part."""
    if (mesh := shards.saved_mesh(path)) is None:
        return artifact.read(path, is_mapped), None
    return shards.read(path, mesh, is_mapped), mesh


def model_of(executable: Executable, mesh: Sequence[int] | None) -> Model:
    """Its code is not yet loaded."""
    return Model(executable) if mesh is None else ShardedModel(executable, mesh)
