"""Finds a checkpoint's executable in the cache, with no need of PyTorch, or else compiles it."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from treadle.errors import UnsupportedError
from treadle.runtime import store
from treadle.runtime.distributed.collectives import require_workers
from treadle.runtime.executable import Executable
from treadle.runtime.systems import system
from treadle.target import Cpu, Gpu, Target


def executable_of(
    source: Any,
    target: Any,
    quantize: str | None,
    cache: bool,
    mesh: Sequence[int] | None,
    shard: str | Mapping[str, str] | None,
) -> Executable:
    chosen = Target(target)
    if gpu := Gpu.of(chosen):
        raise UnsupportedError(f"a language model runs on the CPU, not on {gpu.kind}")
    source = os.fspath(source) if isinstance(source, os.PathLike) else source
    options = Cpu.of(chosen).identity, quantize, mesh and (mesh, require_workers(mesh).rank), shard
    before = _identity(source) if cache else None
    if before and (executable := store.read(store.entry(before, *options))):
        return executable

    from treadle.driver.language import compile_decoder

    with store.keeping_kernels(cache):
        executable, is_cacheable = compile_decoder(source, chosen, quantize, mesh, shard)
    after = _identity(source) if cache and is_cacheable else None
    if after and (after == before or not os.path.isdir(source)):
        store.write(store.entry(after, *options), executable)
    return executable


def _identity(source: Any) -> object:
    """It changes when a folder's files do, or when the hub's cache has another revision."""
    if not isinstance(source, str):
        return None
    with suppress(OSError, ValueError):  # transformers will say what is wrong
        if (folder := Path(source)).is_dir():
            return [(x.name, system.stamp(x)) for x in sorted(folder.iterdir()) if x.is_file()]

        from huggingface_hub.constants import HF_HUB_CACHE  # its client takes 0.1 s to import

        repository = Path(HF_HUB_CACHE, f"models--{source.replace('/', '--')}")
        return str(repository), (repository / "refs" / "main").read_bytes()
    return None
