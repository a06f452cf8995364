"""The files that a model is compiled from: where they are, and a digest of every byte in them."""

from __future__ import annotations

import hashlib
import mmap
import os
import re
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from treadle.codegen.background import Background
from treadle.errors import BadValueError, Error
from treadle.runtime import artifact, host, store
from treadle.runtime.systems import system

HUB = "hf://"
_ADDRESS = re.compile(
    r"""( (?P<type>model|dataset|space|kernel)s/ | (?!(model|dataset|space|kernel|bucket)s/) )
    (?P<repository>[^/@]+/[^/@]+)
    ( @(?P<revision>refs/(pr|convert)/[^/]+ | (?!refs/(pr|convert)/)[^/]+) )?
    /(?P<file>[^/].*)""",
    re.VERBOSE,
)
"""The hub's own parser is in no release that transformers 4 can be installed with."""
_SLICE_BYTES = 8 << 20
"""Threads hash a file in slices of this size."""


def local_path(source: str | os.PathLike[str]) -> Path:
    """The file that a path or an `hf://` address names, downloaded if need be."""
    if "\0" in str(source):
        raise BadValueError(f"{source!r} cannot be the name of a file")
    if not (isinstance(source, str) and source.startswith(HUB)):
        return Path(source)
    if not (address := _ADDRESS.fullmatch(source.removeprefix(HUB))):
        raise BadValueError(
            f"an address looks like {HUB}[TYPE/]OWNER/REPO[@REVISION]/FILE, and {source!r} names "
            "no file of a repository"
        )
    file = PurePosixPath(address["file"])
    path = _downloaded(address, file)
    for name in Snapshot().external_files(path) if file.suffix.lower() == ".onnx" else ():
        _downloaded(address, file.parent / name)
    return path


def _downloaded(address: re.Match[str], file: PurePosixPath) -> Path:
    from huggingface_hub import hf_hub_download  # which is slow to load

    repository, kind = address["repository"], address["type"] or "model"
    revision = address["revision"] and unquote(address["revision"])
    try:
        return Path(hf_hub_download(repository, str(file), repo_type=kind, revision=revision))
    except Exception as error:  # the hub raises its HTTP client's errors as well as its own
        raise Error(f"cannot download {file} of {HUB}{repository}: {error}") from error


def files_of(path: Path) -> list[Path]:
    """A model's file, and those in which it says that it keeps its weights."""
    return [path, *(path.parent / name for name in _external_files(path))]


def _external_files(path: Path) -> list[str]:
    if path.suffix.lower() in (".py", ".pt2") or artifact.is_artifact(path):
        return []
    from treadle.frontend.onnx.files import external_files

    return external_files(path)


def digest(content: Any) -> bytes:
    """A cryptographic hash of some bytes, which all cores work on."""
    with memoryview(content) as view:

        def hashed(start: int) -> bytes:
            return hashlib.sha256(view[start : start + _SLICE_BYTES]).digest()

        starts = range(0, len(view), _SLICE_BYTES)
        with Background(min(len(starts), host.usable_cores())) as threads:
            slices = [threads.submit(hashed, start) for start in starts]
            return hashlib.sha256(b"".join(each.result() for each in slices)).digest()


class Snapshot:
    """The digests of some files. What is made from those may be stored only if none has changed."""

    def __init__(self) -> None:
        self._stamps: dict[Path, object] = {}
        self._digests: dict[Path, bytes | None] = {}

    def watch(self, path: Path) -> None:
        self._stamps.setdefault(path, _stamp(path))

    def digest(self, path: Path) -> bytes | None:
        """None for what is empty or no regular file. One that cannot be mapped is not current."""
        if path not in self._digests:
            self.watch(path)
            self._digests[path] = None
            try:
                if path.is_file() and path.stat().st_size:
                    with path.open("rb") as file, _mapped(file.fileno()) as content:
                        self._digests[path] = digest(content)
            except (OSError, ValueError):  # a build may yet read it, and no key would cover that
                self._stamps[path] = object()
        return self._digests[path]

    def external_files(self, model: Path) -> list[str]:
        """Relative to the model's folder. The cache remembers them, so that no graph is parsed."""
        key = "external files", model.suffix.lower(), self.digest(model)
        if (known := store.recall(*key)) is not None:
            return os.fsdecode(known).split("\0")[:-1]
        names = _external_files(model)
        if self.is_current:
            store.keep(os.fsencode("".join(f"{name}\0" for name in names)), *key)
        return names

    @property
    def is_current(self) -> bool:
        return all(_stamp(path) == stamp for path, stamp in self._stamps.items())


def _mapped(descriptor: int) -> mmap.mmap:
    return mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)


def _stamp(path: Path) -> object:
    with suppress(OSError, ValueError):
        return system.stamp(path)
    return None
