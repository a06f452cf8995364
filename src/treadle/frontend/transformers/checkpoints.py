"""Opens a checkpoint with transformers, and takes from it what text needs once that is gone."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch
import transformers

from treadle.errors import BadTypeError, Error
from treadle.runtime.model import GENERATION, TOKENIZER

_TOKENIZER_FILES = "tokenizer.json", "tokenizer.model", "tokenizer_config.json", "vocab.json"


def opened(source: Any) -> tuple[Any, Any]:
    """A model and its tokenizer, or None for that. Code in the checkpoint is never run."""
    if isinstance(source, transformers.PreTrainedModel):
        return source, None
    if not isinstance(source, str):
        raise BadTypeError(
            "a language model is a name on the hub, a folder or a transformers model, "
            f"not a {type(source).__name__}"
        )
    folder = Path(source)
    has_text = not folder.is_dir() or any((folder / name).exists() for name in _TOKENIZER_FILES)
    try:
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            source, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
        read_tokenizer = transformers.AutoTokenizer.from_pretrained
        tokenizer = read_tokenizer(source, trust_remote_code=False) if has_text else None
    except Exception as error:  # it raises the hub's errors, and those of each file's reader
        raise Error(f"cannot open {source} as a language model: {error}") from error
    if missing := sorted(report["missing_keys"]):
        raise Error(f"{source} lacks {len(missing)} of its weights, such as {missing[0]}")
    return model, tokenizer


def attachments_of(model: Any, tokenizer: Any) -> dict[str, bytes]:
    """The checkpoint's defaults for generation, its chat template and its tokenizer."""
    defaults = getattr(model, "generation_config", None)
    settings: dict[str, Any] = {"defaults": defaults.to_diff_dict() if defaults else {}}
    found = {}
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        found[TOKENIZER] = backend.to_str().encode()
        settings["chat_template"] = tokenizer.chat_template
        settings["special_tokens"] = tokenizer.special_tokens_map
    return found | {GENERATION: json.dumps(settings, default=str).encode()}
