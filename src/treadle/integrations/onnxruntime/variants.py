"""A session's model, compiled for the inputs that it is given.

One compilation serves nearly every model. But ONNX Runtime takes some things that a compiled
signature cannot: an input whose rank the model does not state, a value for an initialiser,
different extents for sizes of one name, and an extent of 0 or 1 that changes what an operator
means. Each gets a variant of the model, when it is first met.
"""

from __future__ import annotations

from collections import Counter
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
from treadle.runtime.program import PIN_IT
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
            self.settings = settings._replace(overrides=read_overrides(declared))
            self._watch_weights(declared)
            if self.settings != settings:
                self._usual = self._found(entry := self._entry(self.settings))
            if not self._usual and all(arg.extents is not None for arg in declared.inputs):
                self._usual = self._built(entry, self.settings)
        self.description = self._usual.description if self._usual else declared

    def _watch_weights(self, model: Description) -> None:
        if isinstance(self._source, Path):
            folder = self.settings.overrides.folder or self._source.parent
            for name in {place.location for place in model.weights.values() if place}:
                self._files.watch(Path(folder, name))

    def run(self, feed: dict[str, Any]) -> list[Any]:
        """A value for each output. `feed` has each input's tensor, and perhaps initialisers'."""
        is_usual = len(feed) == len(self.description.inputs)
        tried = [self._usual if self._usual and is_usual else self._variant(self._shapes(feed))]
        while True:
            try:
                return tried[-1].run(feed)
            except BadValueError as error:
                other = self._variant(self._shapes(feed, pins_small=str(error).endswith(PIN_IT)))
                if other in tried:
                    raise
                tried.append(other)

    def require_same_files(self) -> None:
        if not self._files.is_current:
            raise Error(
                "this needs the model to be read again, but its files have changed since the "
                "session was made"
            )

    def _shapes(self, feed: Mapping[str, Any], pins_small: bool = False) -> dict[str, Shape]:
        """How the inputs must be declared to take this feed."""
        defaults = [arg for arg in self.description.overridable if arg.name in feed]
        given = [(arg, np.shape(feed[arg.name])) for arg in self.description.inputs + defaults]
        pairs = {pair for arg, shape in given for pair in zip(arg.shape, shape, strict=False)}
        values_of = Counter(stated for stated, _ in pairs)

        def extent(stated: int | str | None, actual: int) -> int | str | None:
            if isinstance(stated, int):
                return stated
            if stated and stated in self.settings.dims:
                return self.settings.dims[stated]
            if pins_small and actual <= 1:
                return actual
            return stated if values_of[stated] == 1 else None

        def shape_of(arg: NodeArg, actual: tuple[int, ...]) -> Shape:
            stated = [None] * len(actual) if arg.extents is None else arg.shape
            return list(map(extent, stated, actual)) if len(stated) == len(actual) else stated

        return {arg.name: shape_of(arg, shape) for arg, shape in given}

    def _variant(self, shapes: dict[str, Shape]) -> _Variant:
        if self._usual and shapes == {arg.name: arg.shape for arg in self.description.inputs}:
            return self._usual
        if (key := repr(shapes)) not in self._variants:
            self.require_same_files()
            entry = self._entry(settings := self.settings._replace(dims={}, shapes=shapes))
            self._variants[key] = self._found(entry) or self._built(entry, settings)
        return self._variants[key]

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
