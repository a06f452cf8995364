"""A session's model, compiled for the inputs that it is given.

One compilation serves nearly every model. But ONNX Runtime takes three things that a compiled
signature cannot: an input whose rank the model does not state, a value for an initialiser, and
different extents for sizes of one name. Each gets a variant of the model, when it is first met.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from treadle.driver.cache import Entry
from treadle.driver.files import Snapshot
from treadle.errors import BadValueError, Error
from treadle.integrations.onnxruntime.description import ATTACHMENT, Description, NodeArg, Shape
from treadle.integrations.onnxruntime.settings import Overrides, Settings
from treadle.runtime.executable import Executable
from treadle.runtime.model import Model
from treadle.target import Target


class _Variant:
    def __init__(self, executable: Executable, threads: int | None) -> None:
        self.description = Description.decoded(executable.attachments[ATTACHMENT])
        self._model = Model(replace(executable, threads=threads))

    def run(self, feed: dict[str, Any]) -> list[Any]:
        results = self._model.run(feed)
        return [
            results[names] if isinstance(names, str) else [results[name] for name in names]
            for names in self.description.tensors
        ]


class Variants:
    """`read_overrides` says what the session's options change in the model that it is shown."""

    def __init__(
        self,
        source: Path | bytes,
        settings: Settings,
        read_overrides: Callable[[Description], Overrides],
        threads: int | None,
        cache: bool,
    ) -> None:
        self._source, self._threads, self._cache = source, threads, cache
        self._files, self._variants = Snapshot(), dict[str, _Variant]()
        if isinstance(source, Path):
            self._files.watch(source)
        entry = self._entry(settings)
        self._usual = self._found(entry)
        with entry.workers() if entry and not self._usual else nullcontext():
            declared = self._usual.description if self._usual else _describe(source)
            self._settings = settings._replace(overrides=read_overrides(declared))
            self._watch_weights(declared)
            if self._settings != settings:
                self._usual = self._found(entry := self._entry(self._settings))
            if not self._usual and all(arg.extents is not None for arg in declared.inputs):
                self._usual = self._built(entry, self._settings)
        self.description = self._usual.description if self._usual else declared

    def _watch_weights(self, model: Description) -> None:
        if isinstance(self._source, Path):
            folder = self._settings.overrides.folder or self._source.parent
            for name in {place.location for place in model.weights.values() if place}:
                self._files.watch(Path(folder, name))

    def run(self, feed: dict[str, Any]) -> list[Any]:
        """A value for each output. `feed` has each input's tensor, and perhaps initialisers'."""
        if self._usual and len(feed) == len(self.description.inputs):
            try:
                return self._usual.run(feed)
            except BadValueError:
                if not self._unusual_shapes(feed):
                    raise
        shapes = self._unusual_shapes(feed)
        if (key := repr(shapes)) not in self._variants:
            self.require_same_files()
            entry = self._entry(settings := self._settings._replace(shapes=shapes))
            self._variants[key] = self._found(entry) or self._built(entry, settings)
        return self._variants[key].run(feed)

    @property
    def has_same_files(self) -> bool:
        return self._files.is_current

    def require_same_files(self) -> None:
        if not self.has_same_files:
            raise Error(
                "this needs the model to be read again, but its files have changed since the "
                "session was made"
            )

    def _unusual_shapes(self, feed: Mapping[str, Any]) -> dict[str, Shape]:
        """The inputs that must be declared otherwise for this feed."""
        defaults = [arg for arg in self.description.overridable if arg.name in feed]
        given = [(arg, np.shape(feed[arg.name])) for arg in self.description.inputs + defaults]
        sizes = {pair for arg, shape in given for pair in zip(arg.shape, shape, strict=False)}
        names = [name for name, _ in sizes if isinstance(name, str)]
        unequal = {name for name in names if names.count(name) > 1} - self._settings.dims.keys()

        def loosened(arg: NodeArg, rank: int) -> Shape:
            stated = [None] * rank if arg.extents is None else arg.extents
            return [None if extent in unequal else extent for extent in stated]

        return {
            arg.name: loosened(arg, len(shape))
            for arg, shape in given
            if arg in defaults or arg.extents is None or unequal.intersection(arg.extents)
        }

    def _entry(self, settings: Settings) -> Entry | None:
        """The model's files do not identify it if the options supply weights."""
        if not self._cache or settings.overrides.supply_weights:
            return None
        return Entry(self._source, Target(settings.target), settings)

    def _found(self, entry: Entry | None) -> _Variant | None:
        executable = entry.read() if entry else None
        return _Variant(executable, self._threads) if executable else None

    def _built(self, entry: Entry | None, settings: Settings) -> _Variant:
        from treadle.integrations.onnxruntime.building import build

        if entry is None:
            return _Variant(build(self._source, settings, self._cache), self._threads)
        return _Variant(entry.fill(lambda: build(self._source, settings, False)), self._threads)


def _describe(source: Path | bytes) -> Description:
    from treadle.integrations.onnxruntime.building import describe

    return describe(source)
