"""From a string or chat messages to tokens, with what a checkpoint's attachments hold."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from importlib.util import find_spec
from typing import Any

from treadle.errors import BadValueError, UnsupportedError

_NEEDS = "a prompt of text needs: pip install 'tokenizers<1' jinja2"
_BREAK = "\ufdd0"
"""One of Unicode's noncharacters. It parts a special token's spelling, and is then dropped."""


class Tokenizer:
    """Any number of threads may use it at once."""

    def __init__(self, definition: bytes, config: Mapping[str, Any]) -> None:
        if not all(map(find_spec, ["tokenizers", "jinja2"])):
            raise UnsupportedError(_NEEDS)
        import tokenizers
        from tokenizers import pre_tokenizers

        if not tokenizers.__version__.startswith("0."):
            raise UnsupportedError(_NEEDS)
        self._config = config
        self._backend = backend = tokenizers.Tokenizer.from_buffer(definition)
        backend.no_truncation()
        backend.no_padding()
        steps = [pre_tokenizers.Split(_BREAK, "removed"), backend.pre_tokenizer]
        backend.pre_tokenizer = pre_tokenizers.Sequence([x for x in steps if x is not None])
        added = backend.get_added_tokens_decoder().items()
        self.special: dict[str, int] = {x.content: token for token, x in added if x.special}
        """The tokens that `decode` leaves out, by their spelling."""

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise BadValueError(f"the prompt is not valid Unicode: {error}") from None
        return list(self._backend.encode(text, add_special_tokens=add_special_tokens).ids)

    def encode_chat(self, messages: Any, variables: Mapping[str, Any]) -> list[int]:
        """Only the template writes special tokens, the first of the text among them."""
        from treadle.language.chat import render  # a plain prompt does not wait for Jinja

        if not (templates := self._config.get("chat_template")):
            raise BadValueError("the model has no chat template: give it a string")
        variables = self._config["special_tokens"] | self._as_text(variables)
        text = render(templates, self._as_text(messages), variables)
        return self.encode(text, add_special_tokens=False)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._backend.decode(tokens, skip_special_tokens=True))

    def _as_text(self, value: Any) -> Any:
        """The same, but a special token's spelling in any string will be read as plain text."""
        if isinstance(value, str):
            return self._special_starts.sub(rf"\g<0>{_BREAK}", value)
        if isinstance(value, Mapping):
            return {key: self._as_text(item) for key, item in value.items()}
        return list(map(self._as_text, value)) if isinstance(value, list | tuple) else value

    @cached_property
    def _special_starts(self) -> re.Pattern[str]:
        spellings = "|".join(map(re.escape, self.special)) or "(?!)"
        return re.compile(f"(?={spellings}).", re.DOTALL)
