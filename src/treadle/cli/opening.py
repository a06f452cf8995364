"""From the command's MODEL argument to a model that runs."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import treadle
from treadle.errors import BadKeyError, BadValueError
from treadle.ir.late import late
from treadle.runtime.artifact import is_artifact
from treadle.runtime.distributed.model import model_of, read_saved
from treadle.runtime.distributed.shards import saved_mesh
from treadle.runtime.progress import progress_bar

if TYPE_CHECKING:
    from treadle.driver.kernels import Kernels

_kernels = late("treadle.driver.kernels:Kernels")
_local_path = late("treadle.driver.files:local_path")

_FILE_SUFFIXES = ".onnx", ".pt2", ".py", ".treadle", ".so"
_QUIET = {
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}
"""Keeps those libraries' own bars and advice off ours, unless the user has set these."""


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
    state: str | Mapping[str, str] | None = None,
    **sharding: Any,
) -> treadle.Model:
    """Load a saved model, or compile any other. A saved model's sizes stay as they were saved."""
    set_threads(threads)
    if not _is_saved(path):
        with progress_bar():
            return treadle.compile(
                path,
                target=target,
                dims=dims,
                quantize=quantize,
                state=state,
                cache=cache,
                **sharding,
            )
    _require_as_saved(path, quantize, sharding)
    if state is not None:
        raise BadValueError(f"{path} is already compiled: give --state the model that it came from")
    model = model_of(*read_saved(path, False))  # not loaded yet: it may be for another machine
    require_sizes(model, dims)
    return model


def is_checkpoint(source: str) -> bool:
    """Whether MODEL is a folder of transformers', or else no file and shaped like OWNER/NAME."""
    if os.path.exists(source):
        return os.path.isfile(os.path.join(source, "config.json"))
    return "/" in source and _may_be_on_hub(source)


def _may_be_on_hub(source: str) -> bool:
    is_name = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source)
    return bool(is_name) and not (os.path.exists(source) or source.lower().endswith(_FILE_SUFFIXES))


def open_language_model(
    source: str,
    target: str,
    threads: int | None,
    cache: bool,
    quantize: str | None,
    **sharding: Any,
) -> treadle.LanguageModel:
    """Load a saved language model, or compile a checkpoint."""
    set_threads(threads)
    if _is_saved(path := Path(source)):
        _require_as_saved(path, quantize, sharding)
        if isinstance(model := treadle.load(path), treadle.LanguageModel):
            return model
        raise BadValueError(f"{path} is not a language model: `treadle run` runs it")
    if not (is_checkpoint(source) or _may_be_on_hub(source)):
        raise BadValueError(
            f"{source} is not a language model: give a name on the hub, a folder with a "
            "config.json, or a file that `treadle compile` saved from one"
        )
    os.environ.update({name: x for name, x in _QUIET.items() if name not in os.environ})
    return treadle.LanguageModel(source, target=target, quantize=quantize, cache=cache, **sharding)


def _is_saved(path: Path) -> bool:
    return bool(is_artifact(path) or saved_mesh(path) or path.suffix == ".treadle")


def _require_as_saved(path: Path, quantize: str | None, sharding: Mapping[str, Any]) -> None:
    if sharding.get("shard") or (sharding.get("mesh") and not saved_mesh(path)):
        raise BadValueError(f"{path} is already compiled: shard the model that it came from")
    if quantize is not None:
        raise BadValueError(f"{path} is already compiled: quantise the model that it came from")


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
