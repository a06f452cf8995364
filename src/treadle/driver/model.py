"""`treadle.compile`."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from treadle.driver import tuned
from treadle.driver.build import build
from treadle.driver.cache import cached
from treadle.driver.progress import report
from treadle.driver.sources import import_source
from treadle.errors import BadTypeError
from treadle.runtime.model import Model
from treadle.target import Cpu, Target


def compile(
    source: Any, *, target: Any = "cpu", dims: Mapping[str, int] | None = None, cache: bool = True
) -> Model:
    """Compile a model to native code.

    `source` is the path of an ONNX, `.pt2` or TVMScript file, `hf://owner/repo/file`, an
    `onnx.ModelProto`, a `torch.export.ExportedProgram` or an `IRModule`. `dims` pins named sizes;
    the others stay symbolic, and the one compilation serves every value of them.
    """
    if not isinstance(dims, Mapping | None):
        raise BadTypeError(f"`dims` is a dict from a size's name to its value, not {dims!r}")
    cpu = Cpu.of(Target(target))
    report("Importing", 0, 1)
    mod = import_source(source, dims or {})
    make = partial(build, mod, target)
    with tuned.database() as records:  # read once, so that the key and the build see the same
        return Model(cached(mod, cpu, records.fingerprint(cpu), make) if cache else make())
