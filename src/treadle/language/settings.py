"""The options of generation: the caller's, over the checkpoint's, over those of transformers."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, TypedDict

from treadle.errors import BadTypeError, BadValueError, UnsupportedError


class Options(TypedDict, total=False):
    """What `generate` and `stream` take. None leaves an option to the checkpoint."""

    max_new_tokens: int | None
    do_sample: bool | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    eos_token_id: int | Sequence[int] | None
    chat_template_kwargs: Mapping[str, Any] | None


@dataclass(frozen=True)
class Settings:
    max_new_tokens: int | None = None
    max_length: int | None = None
    """A checkpoint's limit, which counts the prompt too. It gives way to `max_new_tokens`."""
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 50
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    stop: tuple[str, ...] = ()
    eos_token_id: tuple[int, ...] = ()
    chat_template_kwargs: Mapping[str, Any] | None = None


_Rule = tuple[type, Callable[[Any], object], str]
_COUNT: _Rule = Integral, lambda x: x >= 0, "an integer, 0 or more"
_SHARE: _Rule = Real, lambda x: 0 <= x <= 1, "a number from 0 to 1"
_RULES: dict[str, _Rule] = {
    "max_new_tokens": _COUNT,
    "max_length": _COUNT,
    "do_sample": (bool, lambda _: True, "True or False"),
    "temperature": (Real, lambda x: 0 <= x < math.inf, "a number, 0 or more"),
    "top_k": _COUNT,
    "top_p": _SHARE,
    "min_p": _SHARE,
    "repetition_penalty": (Real, lambda x: 0 < x < math.inf, "a number above 0"),
    "seed": _COUNT,
    "stop": (str, len, "a string that is not empty, or a list of them"),
    "eos_token_id": (Integral, lambda x: x >= 0, "a token, or a list of them"),
    "chat_template_kwargs": (Mapping, lambda x: all(type(k) is str for k in x), "a dict by name"),
}
_LISTS = "stop", "eos_token_id"

_SAMPLING = "temperature", "top_k", "top_p", "min_p"
"""At 0 or 1 each of these is either off or greedy."""

_UNIMPLEMENTED = {
    **dict.fromkeys(["num_beams", "guidance_scale", "encoder_repetition_penalty"], 1),
    **dict.fromkeys(
        """bad_words_ids begin_suppress_tokens constraints dola_layers encoder_no_repeat_ngram_size
        exponential_decay_length_penalty force_words_ids max_time min_length min_new_tokens
        no_repeat_ngram_size penalty_alpha sequence_bias suppress_tokens token_healing
        watermarking_config""".split(),  # noqa: SIM905
        0,
    ),
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id"]),
}
"""Defaults that would change the text, each with the value at which it does not."""
_UNIMPLEMENTED_IN_SAMPLING = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}


def settings_of(options: Mapping[str, Any], defaults: Mapping[str, Any]) -> Settings:
    """`defaults` is the checkpoint's `generation_config`."""
    neutral = _UNIMPLEMENTED | _UNIMPLEMENTED_IN_SAMPLING
    defaults = {**defaults, **{name: x for name, x in options.items() if name in neutral}}
    options = {name: x for name, x in options.items() if name not in neutral}
    for name in options:
        if name not in Options.__annotations__:
            known = ", ".join(Options.__annotations__)
            raise BadTypeError(f"generation has no option {name!r}; it has {known}")
    given = {name: _checked(name, x) for name, x in options.items() if x is not None}
    chosen = given | {
        name: _checked(name, x, "the checkpoint's ")
        for name, x in {**defaults, "stop": defaults.get("stop_strings"), "seed": None}.items()
        if name in _RULES and name not in given and x is not None
    }
    chosen["do_sample"] = _samples(given, chosen)
    chosen["temperature"] = chosen.get("temperature") or 1.0
    for name in neutral if chosen["do_sample"] else _UNIMPLEMENTED:
        if (value := defaults.get(name)) not in (None, [], neutral[name]):
            raise UnsupportedError(
                f"Treadle does not implement {name}={value}: pass {name}=None, or take it out of "
                "the checkpoint's generation_config"
            )
    return Settings(**chosen)


def _samples(given: Mapping[str, Any], chosen: Mapping[str, Any]) -> bool:
    """To give an option of sampling is to ask for it, though the checkpoint be greedy."""
    asked = [name for name in _SAMPLING if name in given]
    if given.get("temperature") == 0:
        return False
    if given.get("do_sample") is False:
        for name in asked:
            if given[name] not in (0, 1):
                raise BadValueError(f"{name}={given[name]} has no effect with do_sample=False")
        return False
    if asked or "do_sample" in given:
        return True
    return bool(chosen.get("do_sample") and chosen.get("temperature") != 0)


def _checked(name: str, value: Any, whose: str = "") -> Any:
    kind, holds, wanted = _RULES[name]
    items = value if name in _LISTS and isinstance(value, list | tuple | set) else [value]
    for item in items:
        is_kind = isinstance(item, kind) and isinstance(item, bool) == (kind is bool)
        if not (is_kind and holds(item)):
            error = BadValueError if is_kind else BadTypeError
            raise error(f"{whose}{name} must be {wanted}, not {value!r}")
    plain = [int(x) if kind is Integral else float(x) if kind is Real else x for x in items]
    return tuple(plain) if name in _LISTS else plain[0]
