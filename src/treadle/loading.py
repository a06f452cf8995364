"""`treadle.load`."""

from __future__ import annotations

import os
from typing import Any

from treadle.runtime.distributed.model import model_of, read_saved
from treadle.runtime.model import DECODER


def load(path: str | os.PathLike[str], *, mmap: bool = False) -> Any:
    """Open a saved `Model` or `LanguageModel`. It is native code: trust it as a shared library.

    With `mmap` the weights stay in the file's pages, which processes share. Nothing may then write
    into that file while the model lives.
    """
    executable, mesh = read_saved(path, mmap)
    if DECODER in executable.attachments:
        from treadle.language import LanguageModel

        return LanguageModel.of(executable, mesh)
    model = model_of(executable, mesh)
    model._function  # noqa: B018 - so that a processor that cannot run it is reported now
    return model
