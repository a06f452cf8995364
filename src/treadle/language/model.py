"""`treadle.LanguageModel`."""

from __future__ import annotations

import os
from collections import abc
from typing import Any, Unpack

from treadle.errors import BadValueError
from treadle.language.checkpoints import executable_of
from treadle.language.generation import Generator, Stream, as_list
from treadle.language.sequences import Decoder, Logits, Sequence
from treadle.language.settings import Options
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
        model._decoder._step  # noqa: B018 - a processor that cannot run it is reported now
        return model

    def _open(self, executable: Executable, mesh: abc.Sequence[int] | None) -> None:
        self._decoder = Decoder(executable, mesh)
        self._generator = Generator(self._decoder)

    @property
    def context(self) -> int:
        """The most tokens that a sequence can hold."""
        return self._decoder.context

    @property
    def has_chat_template(self) -> bool:
        """Whether a prompt may be chat messages."""
        return bool(self._generator.config.get("chat_template"))

    def generate(
        self, prompt: Any, *, sequence: Sequence | None = None, **options: Unpack[Options]
    ) -> Any:
        """The text that follows a string or answers chat messages, or the tokens that follow ids.

        A list of prompts decodes together, and gives a list. A `sequence` is cut back to what it
        has in common with the prompt, and is fed only the rest.
        """
        is_list = _is_list_of_prompts(prompt := as_list(prompt))
        if is_list and sequence is not None:
            raise BadValueError("a sequence holds one prompt, and this is a list of them")
        prompts = prompt if is_list else [prompt]
        completions, pieces = self._generator.start(prompts, sequence, options)
        parts: dict[Any, list[Any]] = {x: [] for x in completions}
        for completion, piece in pieces:
            parts[completion].append(piece)
        results = ["".join(part) if x.text else part for x, part in parts.items()]
        return results if is_list else results[0]

    def stream(
        self, prompt: Any, *, sequence: Sequence | None = None, **options: Unpack[Options]
    ) -> Stream:
        """Read one prompt, and iterate over the pieces of what `generate` would give for it."""
        if _is_list_of_prompts(prompt := as_list(prompt)):
            raise BadValueError("a stream has one prompt: `generate` takes a list of them")
        [completion], pieces = self._generator.start([prompt], sequence, options)
        return Stream(completion, pieces)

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


def _is_list_of_prompts(prompt: Any) -> bool:
    return isinstance(prompt, list) and any(isinstance(as_list(x), str | list) for x in prompt)
