"""`treadle.LanguageModel`."""

from __future__ import annotations

import os
from collections import abc
from typing import Any

from treadle.language.checkpoints import executable_of
from treadle.language.sequences import Decoder, Logits, Sequence
from treadle.runtime import artifact
from treadle.runtime.distributed import shards
from treadle.runtime.distributed.partition import mesh_shape
from treadle.runtime.executable import Executable


class LanguageModel:
    """A decoder, compiled once for every length and any number of sequences.

    `source` is a name on the Hugging Face hub, a folder, or a transformers model, which then has no
    tokenizer. The other arguments are those of `treadle.compile`.
    """

    def __init__(
        self,
        source: Any,
        *,
        quantize: str | None = None,
        target: Any = "cpu",
        cache: bool = True,
        mesh: int | abc.Sequence[int] | None = None,
        shard: str | abc.Mapping[str, str] | None = None,
    ) -> None:
        shape = None if mesh is None else mesh_shape(mesh)
        self._open(executable_of(source, target, quantize, cache, shape, shard), shape)

    @classmethod
    def of(cls, executable: Executable, mesh: abc.Sequence[int] | None) -> LanguageModel:
        model = cls.__new__(cls)
        model._open(executable, mesh)
        return model

    def _open(self, executable: Executable, mesh: abc.Sequence[int] | None) -> None:
        self._decoder = Decoder(executable, mesh)

    @property
    def context(self) -> int:
        """The most tokens that a sequence can hold."""
        return self._decoder.context

    def sequence(self) -> Sequence:
        """A new, empty place in the key-value cache."""
        return Sequence(self._decoder)

    def feed(
        self,
        sequences: abc.Sequence[Sequence],
        tokens: abc.Sequence[abc.Sequence[int]],
        *,
        all_logits: bool = False,
    ) -> list[Logits]:
        """`Sequence.feed` for several at once, which reads the weights once for them all."""
        return self._decoder.feed(sequences, tokens, all_logits)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the code, the weights and the tokenizer, for `treadle.load`."""
        if (mesh := self._decoder.mesh) is None:
            artifact.save(self._decoder.executable, path)
        else:
            shards.save(self._decoder.executable, mesh, path)

    def __reduce__(self) -> tuple[Any, ...]:
        return LanguageModel.of, (self._decoder.executable, self._decoder.mesh)
