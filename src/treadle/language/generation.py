"""The decoding loop: prompts go through the model together, a token of each in every step."""

from __future__ import annotations

import json
from collections import abc
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from treadle.errors import BadTypeError, BadValueError
from treadle.language.detokenizer import Detokenizer
from treadle.language.sampling import Sampler
from treadle.language.sequences import Decoder, Logits, Sequence
from treadle.language.settings import Settings, settings_of
from treadle.language.tokenizer import Tokenizer
from treadle.runtime.distributed.mpi import world
from treadle.runtime.model import GENERATION, TOKENIZER


class Completion:
    """A prompt, and what has been generated for it so far."""

    def __init__(self, prompt: list[int], settings: Settings, text: Detokenizer | None) -> None:
        self.prompt, self.tokens, self.text = prompt, list[int](), text
        self.sampler, self._ends = Sampler(settings), settings.eos_token_id
        self._most = settings.max_new_tokens
        if self._most is None and settings.max_length is not None:
            self._most = settings.max_length - len(prompt)
            if self._most <= 0:
                raise BadValueError(
                    f"a prompt of {len(prompt)} tokens leaves no room in the checkpoint's "
                    f"max_length of {settings.max_length}: give max_new_tokens"
                )
        self.finish_reason = "length" if self._most == 0 else None

    def add(self, token: int, is_full: bool) -> list[Any]:
        """Give what the caller is now to have: the token, or a piece of text if there is one."""
        self.tokens.append(token)
        if is_end := token in self._ends:
            self.finish_reason = "eos"
        elif len(self.tokens) == self._most:
            self.finish_reason = "length"
        elif is_full:
            self.finish_reason = "context"
        if self.text is None:
            return [token]
        piece = self.text.add([] if is_end else [token], is_last=self.finish_reason is not None)
        if self.text.has_stopped:
            self.finish_reason = "stop"
        return [piece] if piece else []


Pieces = Iterator[tuple[Completion, Any]]


class Stream(Iterator[Any]):
    """The pieces of one text, or its tokens. Each is computed when it is asked for."""

    def __init__(self, completion: Completion, pieces: Pieces) -> None:
        self._completion, self._pieces = completion, pieces

    def __next__(self) -> Any:
        return next(self._pieces)[1]

    def close(self) -> None:
        """Generate no more, and free the cache unless the sequence is the caller's."""
        self._pieces = iter(())

    @property
    def prompt_tokens(self) -> list[int]:
        return list(self._completion.prompt)

    @property
    def tokens(self) -> list[int]:
        """Those generated so far."""
        return list(self._completion.tokens)

    @property
    def finish_reason(self) -> str | None:
        """Once the last token is chosen: "eos", "stop", "length" or "context"."""
        return self._completion.finish_reason


class Generator:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self._attachments = decoder, decoder.executable.attachments
        self.config: dict[str, Any] = json.loads(self._attachments[GENERATION])

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        if TOKENIZER not in self._attachments:
            raise BadValueError("the model has no tokenizer, so a prompt is a list of token ids")
        return Tokenizer(self._attachments[TOKENIZER], self.config)

    def start(
        self, prompts: abc.Sequence[Any], sequence: Sequence | None, options: Mapping[str, Any]
    ) -> tuple[list[Completion], Pieces]:
        """Read the prompts now, so that bad input is reported now."""
        settings = settings_of(options, self.config["defaults"])
        completions = [self._completion(prompt, settings) for prompt in prompts]
        if sequence is None:
            sequences = [Sequence(self._decoder) for _ in prompts]
            logits = self._decoder.feed(sequences, [x.prompt for x in completions])
        else:
            sequences, logits = [sequence], [self._resume(sequence, completions[0].prompt)]
        running = {x: y for x, y in zip(completions, sequences, strict=True) if not x.finish_reason}
        return completions, self._decode(running, logits)

    def _completion(self, prompt: Any, settings: Settings) -> Completion:
        if not isinstance(prompt := as_list(prompt), str | list):
            raise BadTypeError(
                "a prompt is a string, a list of chat messages or a list of token ids, "
                f"not a {type(prompt).__name__}"
            )
        if not prompt:
            raise BadValueError("a prompt cannot be empty")
        is_chat = all(isinstance(x, Mapping) for x in prompt)
        if settings.chat_template_kwargs and not is_chat:
            raise BadValueError("chat_template_kwargs is for a prompt of chat messages")
        if is_chat:
            tokens = self._tokenizer.encode_chat(prompt, settings.chat_template_kwargs or {})
        elif isinstance(prompt, str):
            tokens = self._tokenizer.encode(prompt)
        elif settings.stop:
            raise BadValueError("token ids give no text for stop strings to end: pass stop=[]")
        else:
            return Completion(prompt, settings, None)
        special = self._tokenizer.special  # which no text shows
        ends = *settings.eos_token_id, *(special[x] for x in settings.stop if x in special)
        # An answer is a text of its own, while a string goes on, perhaps with a space.
        text = Detokenizer(self._tokenizer.decode, [] if is_chat else tokens, settings.stop)
        return Completion(tokens, replace(settings, eos_token_id=ends), text)

    def _resume(self, sequence: Sequence, prompt: list[int]) -> Logits:
        """Feed what the sequence lacks, and at least the last token, whose logits are needed."""
        if not isinstance(sequence, Sequence):
            raise BadTypeError(f"expected what `lm.sequence()` gives, not {sequence!r}")
        shared = 0
        for held, token in zip(sequence.tokens, prompt[:-1], strict=False):
            if not isinstance(token, int | np.integer) or token != held:
                break
            shared += 1
        trial = sequence.fork()
        trial.truncate(shared)
        [logits] = self._decoder.feed([trial], [prompt[shared:]])
        sequence._become(trial)
        return logits

    def _decode(self, running: dict[Completion, Sequence], logits: list[Logits]) -> Pieces:
        while running:
            rows = zip(running.items(), logits, strict=True)
            chosen = [x.sampler.choose(row, sequence.tokens) for (x, sequence), row in rows]
            if self._decoder.mesh is not None:
                chosen = world().guarded(_first_ranks)(chosen)
            for (x, sequence), token in zip(list(running.items()), chosen, strict=True):
                held = sequence.tokens
                for piece in x.add(token, is_full=len(sequence) == self._decoder.context):
                    yield x, piece
                if x.finish_reason:
                    del running[x]
                elif sequence.tokens != held:
                    raise BadValueError("the sequence has changed since the stream's last piece")
            logits = self._decoder.feed(list(running.values()), [x.tokens[-1:] for x in running])


def as_list(value: Any) -> Any:
    """A new list for an array or a sequence. A string, or anything else, is left as it is."""
    if isinstance(value, abc.Sequence) and not isinstance(value, str | bytes):
        return list(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _first_ranks(tokens: list[int]) -> list[int]:
    """One rank chooses for all, which need share neither a seed nor their logits' last bits."""
    group, shared = world(), np.array(tokens, np.int64)
    if group.rank == 0:
        group.exchange(dict.fromkeys(range(1, group.size), shared), {})
    else:
        group.exchange({}, {0: shared})
    return list(shared.tolist())
