"""`--mesh` and `--shard`: a command starts itself again on each rank."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import typer

from treadle.errors import BadValueError, Error
from treadle.runtime.distributed import launch
from treadle.runtime.distributed.mpi import world
from treadle.runtime.distributed.shards import saved_mesh


def parse_sharding(mesh: str | None, shard: Sequence[str] | None) -> dict[str, Any]:
    """The arguments `mesh` and `shard` of `treadle.compile`."""
    if mesh is not None and not re.fullmatch(r"[1-9]\d{0,4}([x,×][1-9]\d{0,4})*", mesh, re.ASCII):
        raise BadValueError(f"--mesh takes a shape such as 2 or 2x2, not {mesh!r}")
    shape = None if mesh is None else tuple(map(int, re.findall(r"\d+", mesh)))
    if not shard or list(shard) == ["auto"]:
        return {"mesh": shape, "shard": "auto" if shard else None}
    for text in shard:
        if "=" not in text:
            raise BadValueError(f"--shard takes auto alone, or PATTERN=PLACEMENT, not {text!r}")
    return {"mesh": shape, "shard": dict(text.rpartition("=")[::2] for text in shard)}


@contextmanager
def on_ranks(context: typer.Context, path: Path, mesh: Sequence[int] | None) -> Iterator[bool]:
    """Run the body on each rank, if there is a mesh. Give whether this process is to report."""
    saved = saved_mesh(path)
    if saved and mesh and list(mesh) != saved:
        raise BadValueError(f"{path} was saved for the mesh {tuple(saved)}, not {tuple(mesh)}")
    if not (shape := mesh or saved):
        yield True
        return
    if not launch.is_rank():
        status = launch.run_ranks(math.prod(shape), ["-m", "treadle.cli", *context.obj])
        raise typer.Exit(int(status != 0))
    rank = world().rank
    try:
        with world().together():
            yield rank == 0
    except Error:
        if rank:  # all have failed, and the first says why
            raise typer.Exit(1) from None
        raise
