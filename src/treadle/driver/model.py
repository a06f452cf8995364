"""`treadle.compile`. It imports the compiler only if the cache does not have the model's file."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from treadle.driver.cache import cached
from treadle.driver.files import local_path
from treadle.driver.garbage import rare_collections
from treadle.errors import BadTypeError
from treadle.runtime.model import Model
from treadle.runtime.progress import progress_bar
from treadle.target import Cpu, Gpu, Target


@rare_collections()
@progress_bar(is_lazy=True)
def compile(
    source: Any,
    example_inputs: Any = None,
    *,
    target: Any = "cpu",
    dims: Mapping[str, int] | None = None,
    quantize: str | None = None,
    state: str | Mapping[str, str] | None = None,
    cache: bool = True,
    mesh: int | Sequence[int] | None = None,
    shard: str | Mapping[str, str] | None = None,
) -> Model:
    """Compile a model to native code.

    `source` is the path of an ONNX, `.pt2` or TVMScript file, `hf://owner/repo/file`, an
    `onnx.ModelProto`, a `torch.export.ExportedProgram` or an `IRModule`. `dims` pins named sizes;
    the others stay symbolic, and the one compilation serves every value of them. A
    `torch.nn.Module` is exported for the shapes of its `example_inputs`.

    `quantize` is "int8" or "int4", which trade some precision for speed and size.

    `state` ties outputs to inputs, which the model then keeps for itself from call to call. It is
    "auto", or maps patterns of names, as in `{"present.*": "past_key_values.*"}`.

    With `mesh`, each rank of an MPI job compiles its own part. `shard` is "auto", or maps patterns
    of weights' names to placements. A module with annotations of its own needs neither.
    """
    if not isinstance(dims, Mapping | None):
        raise BadTypeError(f"`dims` is a dict from a size's name to its value, not {dims!r}")
    chosen, sizes = Target(target), dict(dims or {})
    Cpu.of(chosen), Gpu.of(chosen)  # a wrong target is refused before the model is read

    def compiled(cache: bool) -> Model:
        from treadle.driver.modules import compile_module, imported

        mod = imported(source, example_inputs, sizes, quantize, state)
        return compile_module(mod, chosen, cache, mesh, shard)

    if isinstance(source, str | os.PathLike):
        source = local_path(source)
        is_script = source.suffix.lower() == ".py"  # whose text alone does not decide its model
        if cache and not is_script and all(x is None for x in (example_inputs, mesh, shard)):
            settings = sizes, quantize, dict(state) if isinstance(state, Mapping) else state
            return Model(cached(source, chosen, settings, lambda: compiled(False)._executable))
    return compiled(cache)
