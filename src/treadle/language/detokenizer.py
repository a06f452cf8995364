"""From tokens to text as they come, holding back what a later token may yet change or cut."""

from __future__ import annotations

from collections.abc import Callable, Sequence


class Detokenizer:
    """A token's text depends on its neighbours: it may be part of a character, or lose its leading
    space for being first. So it is decoded after those of the last piece, at first the `context`.
    """

    def __init__(
        self, decode: Callable[[Sequence[int]], str], context: Sequence[int], stops: Sequence[str]
    ) -> None:
        self._decode, self._stops = decode, stops
        self._context, self._waiting = list(context), list[int]()
        self._held = ""
        self.has_stopped = False
        """Whether a stop string has come. No part of it is ever given out."""

    def add(self, tokens: Sequence[int], is_last: bool) -> str:
        """The text that is now certain."""
        self._waiting += tokens
        known, whole = self._decode(self._context), self._decode(self._context + self._waiting)
        # A stray byte can spoil the decoding of the sound ones before it.
        new = whole[len(known) :] if whole.startswith(known) else self._decode(self._waiting)
        is_whole = is_last or not new.endswith("\N{REPLACEMENT CHARACTER}")
        text = self._held + (new if is_whole else new.rstrip("\N{REPLACEMENT CHARACTER}"))
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.has_stopped = True
            return text[: min(found)]
        if not is_whole:
            return ""
        if new:
            self._context, self._waiting = self._waiting, []
        end = len(text) if is_last else self._possible_stop(text)
        self._held = text[end:]
        return text[:end]

    def _possible_stop(self, text: str) -> int:
        """Where the longest ending starts that a stop string begins with."""
        starts = (at for at in range(len(text)) for x in self._stops if x.startswith(text[at:]))
        return next(starts, len(text))
