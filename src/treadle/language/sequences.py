"""A compiled decoder, and the sequences of tokens that it has read."""

from __future__ import annotations

import json
from collections import abc
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.errors import BadTypeError, BadValueError
from treadle.runtime.distributed import mpi
from treadle.runtime.executable import Executable
from treadle.runtime.model import DECODER, ENTRY
from treadle.runtime.paging import Pages, Run, tables

Logits = NDArray[np.float32]
_STEP_TOKENS = 288
"""A longer prompt takes several steps, which bounds the arena, and lets Ctrl-C through."""


class Decoder:
    """Any number of threads may feed it at once, each its own sequences."""

    def __init__(self, executable: Executable, mesh: abc.Sequence[int] | None) -> None:
        match json.loads(executable.attachments[DECODER]):
            case {"context": int(context), "vocabulary": int(words), "page_bytes": int(size)}:
                self.context, self.vocabulary, self.page_bytes = context, words, size
            case _:
                raise BadValueError("the language model is damaged: it does not give its sizes")
        self.executable, self.mesh = executable, mesh

    @cached_property
    def _step(self) -> Any:
        """Loaded when first needed, since a model may be compiled only to be saved for another."""
        step = self.executable.function(ENTRY)
        return step if self.mesh is None else mpi.world().guarded(step)

    def feed(
        self, sequences: abc.Sequence[Sequence], texts: abc.Sequence[Any], all_logits: bool = False
    ) -> list[Logits]:
        """Give each sequence its tokens, in shared steps. If that fails, none has changed."""
        if len(sequences) != len(texts) or len(set(sequences)) < len(sequences):
            raise BadValueError("each list of tokens needs a sequence of its own")
        if any(not isinstance(x, Sequence) or x._decoder is not self for x in sequences):
            raise BadValueError("a sequence belongs to the language model that made it")
        given = [self._checked(x, text) for x, text in zip(sequences, texts, strict=True)]
        grown = [x._pages.grown(len(text)) for x, text in zip(sequences, given, strict=True)]
        runs = [Run(pages, len(x), pages.length) for x, pages in zip(sequences, grown, strict=True)]
        tokens, done, parts = [token for text in given for token in text], 0, []
        for step in _in_steps(runs):
            positions = [position for run in step for position in range(run.start, run.end)]
            ends = [run.pages.length - 1 for run in step for _ in range(run.start, run.end)]
            wanted = [k for k, at in enumerate(positions) if all_logits or at == ends[k]]
            inputs = tokens[done : (done := done + len(positions))], positions, wanted
            parts += self._step([*(np.array(x, np.int64) for x in inputs), *tables(step)])
        logits = parts[0] if len(parts) == 1 else np.concatenate(parts) if parts else []
        for sequence, text, pages in zip(sequences, given, grown, strict=True):
            sequence._tokens, sequence._pages = sequence.tokens + text, pages
        if all_logits and given:
            return np.split(logits, np.cumsum([len(text) for text in given[:-1]], dtype=int))
        return list(logits)

    def _checked(self, sequence: Sequence, text: Any) -> tuple[int, ...]:
        tokens = text.tolist() if hasattr(text, "tolist") else text
        if isinstance(tokens, str | bytes) or not isinstance(tokens, abc.Sequence):
            raise BadTypeError(f"the tokens are a list of integers, not a {type(text).__name__}")
        if not tokens:
            raise BadValueError("there are no tokens to feed: a prompt cannot be empty")
        if (length := len(sequence) + len(tokens)) > self.context:
            raise BadValueError(f"{length} tokens are beyond the model's context of {self.context}")
        for token in tokens:
            if isinstance(token, bool) or not isinstance(token, int | np.integer):
                raise BadTypeError(f"a token is an integer, not {token!r}")
            if not 0 <= token < self.vocabulary:
                raise BadValueError(
                    f"the token {token} is not in a vocabulary of {self.vocabulary}"
                )
        return tuple(map(int, tokens))


def _in_steps(runs: abc.Sequence[Run]) -> Iterator[list[Run]]:
    step: list[Run] = []
    room = _STEP_TOKENS
    for pages, start, end in runs:
        while start < end:
            step.append(run := Run(pages, start, min(end, start + room)))
            start, room = run.end, room - (run.end - start)
            if not room:
                yield step
                step, room = [], _STEP_TOKENS
    if step:
        yield step


class Sequence:
    """A place in a language model's key-value cache. One thread at a time may use it."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self._pages = decoder, Pages(decoder.page_bytes)
        self._tokens: tuple[int, ...] = ()

    def __len__(self) -> int:
        return self._pages.length

    @property
    def tokens(self) -> tuple[int, ...]:
        """Those that it has been fed."""
        return self._tokens[: len(self)]

    def feed(self, tokens: abc.Sequence[int], *, all_logits: bool = False) -> Logits:
        """Append tokens. Give the logits after the last, or with `all_logits` a row for each."""
        return self._decoder.feed([self], [tokens], all_logits)[0]

    def fork(self) -> Sequence:
        """Another with the same tokens. The two share memory for those, and go on apart."""
        other = Sequence(self._decoder)
        other._tokens = self._tokens
        other._pages = self._pages = self._pages.forked()
        return other

    __copy__ = fork

    def _become(self, fork: Sequence) -> None:
        """Take the place of a fork, which is not to be used again."""
        self._tokens, self._pages = fork._tokens, fork._pages

    def truncate(self, length: int) -> None:
        """Keep only the first `length` tokens."""
        if not isinstance(length, int | np.integer) or not 0 <= length <= len(self):
            raise BadValueError(f"a sequence of {len(self)} tokens cannot be cut to {length!r}")
        self._pages = self._pages.cut(int(length))

    def __repr__(self) -> str:
        return f"<treadle sequence of {len(self)} tokens>"
