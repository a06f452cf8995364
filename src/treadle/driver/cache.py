"""Finds a build in the on-disk cache. For a file, that imports no compiler and parses no graph."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

from treadle.driver.files import Snapshot, digest
from treadle.runtime import store
from treadle.runtime.executable import Executable
from treadle.target import Cpu, Gpu, Target

if TYPE_CHECKING:
    from treadle.ir.module import IRModule

_BYTES_FOR_WORKERS = 2 << 20
"""A model of this size is all but sure to need workers."""


def cached(
    source: Path | bytes | IRModule,
    target: Target,
    settings: object,
    build: Callable[[], Executable],
) -> Executable:
    """What `build` makes of a model, from the cache if it is there and whole.

    `source` is the model's file, the bytes of one, or a module. The `repr` of `settings` must cover
    all else that the caller lets `build` depend on, and be the same in every process.
    """
    entry = Entry(source, target, settings)
    return entry.read() or entry.fill(build)


class Entry:
    """The two steps of `cached`, for a caller that has something to decide between them."""

    def __init__(self, source: Path | bytes | IRModule, target: Target, settings: object) -> None:
        self._source, self._files, self._path = source, (files := Snapshot()), None
        if (surroundings := _surroundings(source, target, files)) is not None:
            key = _content(source, files), _machine(target), settings, surroundings
            self._path = store.entry(*key)

    def read(self) -> Executable | None:
        return store.read(self._path) if self._path else None

    def workers(self) -> AbstractContextManager[object]:
        """For a large model, these start while the compiler and the model are imported."""
        from treadle.codegen.workers import worker_pool

        return worker_pool(_size(self._source) >= _BYTES_FOR_WORKERS)

    def fill(self, build: Callable[[], Executable]) -> Executable:
        if self._path is None:
            return build()
        with store.keeping_kernels(), self.workers():
            executable = build()
        if self._files.is_current:
            store.write(self._path, executable)
        return executable


def _content(source: Path | bytes | IRModule, files: Snapshot) -> object:
    if isinstance(source, bytes):
        return digest(source)
    if isinstance(source, Path):
        others = (source.parent / name for name in files.external_files(source))
        return source.suffix.lower(), files.digest(source), *map(files.digest, others)
    from treadle.ir import serialization

    return serialization.digest(source)


def _size(source: Path | bytes | IRModule) -> int:
    if isinstance(source, Path):
        return source.stat().st_size if source.is_file() else 0
    return len(source) if isinstance(source, bytes) else 0


def _machine(target: Target) -> list[object]:
    machine = Cpu.of(target).identity
    if gpu := Gpu.of(target):
        machine.append(gpu)
    if gpu and gpu.kind == "cuda":
        from treadle.backend import nvrtc

        machine += [nvrtc.architecture(gpu), nvrtc.release()]
    return machine


def _surroundings(source: object, target: Target, files: Snapshot) -> object:
    """The tuning records and pass options in force, or None where no key can cover a build."""
    records = [files.digest(path) for path in sorted(store.tuning_directory().glob("*.json"))]
    if "treadle.ir.expr" not in sys.modules:  # so the program can have changed nothing in it
        return records, []
    from treadle.driver.customization import customization

    return None if (changed := customization(source, target)) is None else (records, changed)
