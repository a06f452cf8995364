"""The on-disk cache, which holds executables and their parts by key. It may be deleted at any time.

Other processes may be adding and removing entries meanwhile. A cache that is full, read-only or
damaged costs only time.
"""

from __future__ import annotations

import hashlib
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path

import llvmlite

import treadle
from treadle.errors import Error
from treadle.runtime import artifact
from treadle.runtime.executable import Executable
from treadle.runtime.saving import replacing

CAPACITY = 8 << 30
"""Past this many bytes of executables, those that were used longest ago are removed."""
PARTS_CAPACITY = 256 << 20
"""The same for parts. They are spread over many folders, so that a write lists only a few."""
_PARTS_FOLDERS = 256

_keeps_kernels = ContextVar("keeps_kernels", default=False)


def directory() -> Path:
    if named := os.environ.get("TREADLE_CACHE_DIR"):
        return Path(named).expanduser()
    from platformdirs import user_cache_dir  # which a saved model does without

    return Path(user_cache_dir("treadle"))


def tuning_directory() -> Path:
    return Path(os.environ.get("TREADLE_TUNING_DIR") or directory() / "tuning").expanduser()


def entry(*key: object) -> Path:
    """Where the executable belongs that these things, and this compiler, decide."""
    return directory() / _name(key)


def read(path: Path) -> Executable | None:
    """None if it is missing or damaged."""
    with suppress(Error):
        executable = artifact.read(path)
        _touch(path)
        return executable
    return None


def write(path: Path, executable: Executable) -> None:
    with suppress(Error, OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        artifact.save(executable, path, is_durable=False)
        _evict(path.parent, CAPACITY)


def recall(*key: object) -> bytes | None:
    """The part that was kept under this key, such as a kernel. None if it is missing or damaged."""
    with suppress(OSError):
        stored = (path := _part(key)).read_bytes()
        if stored == _sealed(stored[4:]):
            _touch(path)
            return stored[4:]
    return None


def keep(content: bytes, *key: object) -> None:
    with suppress(Error, OSError):
        (path := _part(key)).parent.mkdir(parents=True, exist_ok=True)
        with replacing(path, is_durable=False) as file:
            file.write(_sealed(content))
        _evict(path.parent, PARTS_CAPACITY // _PARTS_FOLDERS)


@contextmanager
def keeping_kernels(is_wanted: bool = True) -> Iterator[None]:
    """Within this, every build looks for its kernels in the cache, and leaves them there."""
    token = _keeps_kernels.set(is_wanted)
    try:
        yield
    finally:
        _keeps_kernels.reset(token)


def keeps_kernels() -> bool:
    return _keeps_kernels.get()


def _name(key: tuple[object, ...]) -> str:
    return f"{hashlib.sha256(ascii((*key, _compiler())).encode()).hexdigest()}.cached"


def _part(key: tuple[object, ...]) -> Path:
    name = _name(key)
    return directory() / "parts" / name[:2] / name


def _sealed(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(4) + content


@cache
def _compiler() -> str:
    """Identifies the compiler by its source, since a checkout changes under one version number."""
    summary = hashlib.sha256(llvmlite.__version__.encode())
    for folder, inner, names in os.walk(os.path.dirname(treadle.__file__)):
        inner[:] = sorted(set(inner) - {"__pycache__"})
        for name in sorted(name for name in names if name.endswith((".py", ".ll"))):
            with open(f"{folder}/{name}", "rb", buffering=0) as file:
                summary.update(file.read())
    return summary.hexdigest()


def _touch(path: Path) -> None:
    with suppress(OSError):
        os.utime(path)


def _evict(folder: Path, capacity: int) -> None:
    entries, total = [], 0
    for path in folder.glob("*.cached"):
        with suppress(FileNotFoundError):
            entries.append((path.stat(), path))
    for rank, (status, path) in enumerate(sorted(entries, key=lambda entry: -entry[0].st_mtime)):
        total += status.st_size
        if total > capacity and rank > 0:
            path.unlink(missing_ok=True)
