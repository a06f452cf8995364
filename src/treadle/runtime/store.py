"""The on-disk cache, which holds executables by key. It can be deleted at any time."""

from __future__ import annotations

import hashlib
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite

import treadle
from treadle.errors import Error
from treadle.runtime import artifact
from treadle.runtime.executable import Executable

CAPACITY = 8 << 30
"""Past this many bytes, the entries that were used longest ago are removed."""


def directory() -> Path:
    from platformdirs import user_cache_dir  # which a saved model does without

    return Path(os.environ.get("TREADLE_CACHE_DIR") or user_cache_dir("treadle")).expanduser()


def entry(*key: object) -> Path:
    """Where the executable belongs that these things, and this compiler, decide."""
    return directory() / f"{hashlib.sha256(repr((*key, _compiler())).encode()).hexdigest()}.cached"


def read(path: Path) -> Executable | None:
    """None if it is missing or damaged."""
    with suppress(Error):
        executable = artifact.read(path)
        with suppress(OSError):
            path.touch()
        return executable
    return None


def write(path: Path, executable: Executable) -> None:
    with suppress(Error, OSError):  # a full or read-only cache costs only time
        path.parent.mkdir(parents=True, exist_ok=True)
        artifact.save(executable, path, is_durable=False)
        _evict(path.parent)


@cache
def _compiler() -> str:
    """Identifies the compiler by its source, since a checkout changes under one version number."""
    summary = hashlib.sha256(llvmlite.__version__.encode())
    for file in sorted(Path(treadle.__file__).parent.rglob("*")):
        if file.suffix in (".py", ".ll"):
            summary.update(file.read_bytes())
    return summary.hexdigest()


def _evict(folder: Path) -> None:
    """Other processes may be adding and removing entries meanwhile."""
    total = 0
    for rank, (status, path) in enumerate(_newest_first(folder)):
        total += status.st_size
        if total > CAPACITY and rank > 0:
            path.unlink(missing_ok=True)


def _newest_first(folder: Path) -> list[tuple[os.stat_result, Path]]:
    entries = []
    for path in folder.glob("*.cached"):
        with suppress(FileNotFoundError):
            entries.append((path.stat(), path))
    return sorted(entries, key=lambda entry: -entry[0].st_mtime)
