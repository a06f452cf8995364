"""From the command's MODEL argument to a model that runs."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import treadle
from treadle.errors import BadKeyError, BadValueError
from treadle.ir.late import late
from treadle.runtime.artifact import is_artifact
from treadle.runtime.distributed.shards import saved_mesh
from treadle.runtime.model import model_of, read_saved

if TYPE_CHECKING:
    from treadle.driver.kernels import Kernels

_kernels = late("treadle.driver.kernels:Kernels")
_local_path = late("treadle.driver.sources:local_path")


def locate(source: str) -> Path:
    """The model's file. A local one is found without loading the compiler."""
    return Path(source) if os.path.exists(source) else _local_path(source)


def open_model(
    path: Path,
    dims: Mapping[str, int],
    target: str,
    threads: int | None,
    cache: bool,
    quantize: str | None,
    **sharding: Any,
) -> treadle.Model:
    """Load a saved model, or compile any other. A saved model's sizes stay as they were saved."""
    set_threads(threads)
    if not (is_artifact(path) or saved_mesh(path) or path.suffix == ".treadle"):
        with progress_bar():
            return treadle.compile(
                path, target=target, dims=dims, quantize=quantize, cache=cache, **sharding
            )
    if sharding.get("shard") or (sharding.get("mesh") and not saved_mesh(path)):
        raise BadValueError(f"{path} is already compiled: shard the model that it came from")
    if quantize is not None:
        raise BadValueError(f"{path} is already compiled: quantise the model that it came from")
    model = model_of(*read_saved(path, False))  # not loaded yet: it may be for another machine
    require_sizes(model, dims)
    return model


def open_kernels(
    path: Path, dims: Mapping[str, int], target: str, threads: int | None, quantize: str | None
) -> Kernels:
    """Take a model as far as its kernels, for a command that looks inside it."""
    set_threads(threads)
    return _kernels(require_source(path), target, dims, quantize)  # type: ignore[no-any-return]


def set_threads(threads: int | None) -> None:
    if threads is not None:
        treadle.set_num_threads(threads)


def require_source(path: Path) -> Path:
    if is_artifact(path) or saved_mesh(path):
        raise BadValueError(f"{path} is only code and weights: give the model that it came from")
    return path


def require_sizes(model: treadle.Model, names: Iterable[str]) -> None:
    sizes = {n: None for spec in model.inputs for n in spec.shape if isinstance(n, str)}
    for name in names:
        if name not in sizes:
            listed = ", ".join(sizes) or "none"
            raise BadKeyError(f"the model has no size named {name!r}; it has {listed}")


def progress_bar() -> AbstractContextManager[None]:
    """Shows what the compiler reports, if there is a terminal to show it on."""
    return _progress_bar() if sys.stderr.isatty() else nullcontext()


@contextmanager
def _progress_bar() -> Iterator[None]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TimeElapsedColumn

    from treadle.runtime.progress import reporting

    columns = "{task.description:<16}", BarColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("Starting", total=None)

        def update(stage: str, done: int, total: int) -> None:
            bar.update(task, description=stage, completed=done, total=total)

        with reporting(update):
            yield
