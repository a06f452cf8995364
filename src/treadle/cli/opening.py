"""From the command's MODEL argument to a model that runs."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path

import treadle
from treadle.errors import BadKeyError
from treadle.ir.late import late
from treadle.runtime.artifact import is_artifact

_local_path = late("treadle.driver.sources:local_path")


def locate(source: str) -> Path:
    """The model's file. A local one is found without loading the compiler."""
    return Path(source) if os.path.exists(source) else _local_path(source)


def open_model(
    path: Path, dims: Mapping[str, int], target: str, threads: int | None, cache: bool
) -> treadle.Model:
    """Load a saved model, or compile any other. A saved model's sizes stay as they were saved."""
    if threads is not None:
        treadle.set_num_threads(threads)
    if not (is_artifact(path) or path.suffix == ".treadle"):
        with _progress_bar() if sys.stderr.isatty() else nullcontext():
            return treadle.compile(path, target=target, dims=dims, cache=cache)
    model = treadle.load(path)
    sizes = {n: None for spec in model.inputs for n in spec.shape if isinstance(n, str)}
    for name in dims:
        if name not in sizes:
            listed = ", ".join(sizes) or "none"
            raise BadKeyError(f"the model has no size named {name!r}; it has {listed}")
    return model


@contextmanager
def _progress_bar() -> Iterator[None]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TimeElapsedColumn

    from treadle.driver.progress import reporting

    columns = "{task.description:<16}", BarColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("Starting", total=None)

        def update(stage: str, done: int, total: int) -> None:
            bar.update(task, description=stage, completed=done, total=total)

        with reporting(update):
            yield
