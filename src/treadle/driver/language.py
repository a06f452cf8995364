"""Compiles a checkpoint, or a transformers model, to the executable of a `LanguageModel`."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from treadle.algorithms.paged_attention import PagedAttention
from treadle.distributed.ranks import OWN_INPUTS
from treadle.driver.build import build
from treadle.driver.customization import customization
from treadle.driver.garbage import rare_collections
from treadle.driver.sharding import Sharding
from treadle.errors import UnsupportedError
from treadle.ir.module import IRModule
from treadle.ir.traversal import find
from treadle.passes.peephole import extents
from treadle.passes.quantize_weights import require_format, with_quantization
from treadle.relax.expr import Call
from treadle.relax.op.definition import operator_of
from treadle.runtime.distributed.collectives import require_workers
from treadle.runtime.distributed.mpi import world
from treadle.runtime.executable import Executable
from treadle.runtime.model import DECODER, ENTRY
from treadle.runtime.progress import progress_bar, report
from treadle.target import Target


@rare_collections()
@progress_bar(is_lazy=True)
def compile_decoder(
    source: Any,
    target: Target,
    quantize: str | None,
    mesh: Sequence[int] | None,
    shard: str | Mapping[str, str] | None,
) -> tuple[Executable, bool]:
    """With whether the cache may hold it."""
    require_format(quantize)
    if not all(map(find_spec, ["torch", "transformers"])):
        raise UnsupportedError("compiling a language model needs: pip install 'treadle[llm]'")
    report("Importing", 0, 2)
    from treadle.frontend.transformers import attachments_of, from_decoder, opened

    model, tokenizer = opened(source)
    report("Importing", 1, 2)
    attachments = attachments_of(model, tokenizer)
    exported = from_decoder(model, "float16" if quantize else "float32")
    del model
    mod = with_quantization(exported.mod, quantize)
    mod[ENTRY] = mod[ENTRY].with_attr(OWN_INPUTS, ["pages"])
    sharding = Sharding.of(mod, mesh, shard)
    with world().together() if sharding else nullcontext():
        if sharding:
            mod = sharding.for_rank(require_workers(sharding.mesh.shape).rank, target)
        executable = build(mod, target)
    sizes = {"context": exported.context, "vocabulary": exported.vocabulary}
    attachments[DECODER] = json.dumps(sizes | {"page_bytes": _page_bytes(mod)}).encode()
    return replace(executable, attachments=attachments), customization(mod, target) == []


def _page_bytes(mod: IRModule) -> int:
    """The layers are numbered from zero, and have one layout."""
    total = 0
    for call in find(Call, mod[ENTRY]):
        if isinstance(attention := operator_of(call), PagedAttention):
            layout = attention.layout(*map(extents, call.args[1:3]))
            layers = int(call.args[3].data.array.item()) + 1  # type: ignore[attr-defined]
            total = max(total, layers * layout.heads * layout.head_bytes)
    return total
