"""Keeps a command from writing over a file that it reads, under whatever name."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from inspect import getattr_static
from pathlib import Path
from typing import Any

from treadle.cli.feeds import input_files
from treadle.errors import BadValueError
from treadle.ir.late import late
from treadle.runtime.artifact import is_artifact
from treadle.runtime.distributed import shards

_files_of = late("treadle.driver.files:files_of")
_tuning_directory = late("treadle.runtime.store:tuning_directory")


@contextmanager
def sparing(model: Path, inputs: Sequence[str], *outputs: Path | None) -> Iterator[None]:
    """Refuse `outputs` if one is among the files of the model or of `--input`.

    The block opens the model, and writes nothing. Which files a script reads is known only then.
    """
    existing = [file for output in outputs if output for file in _files_at(output)]
    if not existing:
        yield
        return
    _refuse(existing, [*input_files(inputs), *_files_at(model)])
    if os.path.isfile(model / "config.json"):  # a checkpoint, beside which a model may be saved
        _refuse(existing, [file for file in model.iterdir() if not is_artifact(file)])
    if is_artifact(model) or model.is_dir() or not model.exists():
        yield
        return
    _refuse(existing, [*_files_of(model), *_tuning_directory().glob("*")])
    if model.suffix.lower() != ".py":
        yield
        return
    with _files_opened() as opened:
        yield
    modules = [getattr_static(module, "__file__", None) for module in list(sys.modules.values())]
    _refuse(existing, [*opened, *(file for file in modules if isinstance(file, str))])


def _files_at(path: Path) -> list[Path]:
    """A sharded model is a folder of files."""
    files = shards.files(path) if os.path.isdir(path) else [path]
    return [file for file in files if os.path.isfile(file)]


def _refuse(outputs: Sequence[Path], reads: Iterable[Any]) -> None:
    for read in filter(os.path.isfile, reads):
        for output in outputs:
            if os.path.samefile(read, output):
                alias = "" if str(read) == str(output) else f" as {os.fsdecode(read)}"
                raise BadValueError(
                    f"{output} would be overwritten, and the command reads it{alias}: "
                    "choose another name for the output"
                )


@contextmanager
def _files_opened() -> Iterator[list[Any]]:
    opened: list[Any] = []
    is_watching = True

    def watch(event: str, arguments: tuple[Any, ...]) -> None:
        if is_watching and event == "open" and not isinstance(arguments[0], int):
            opened.append(os.path.abspath(arguments[0]))

    sys.addaudithook(watch)  # which cannot be taken back
    try:
        yield opened
    finally:
        is_watching = False
