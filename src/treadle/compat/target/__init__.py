"""`tvm.target`."""

from collections.abc import Callable, Mapping
from typing import Any

from treadle.errors import BadValueError
from treadle.runtime import host
from treadle.runtime.registry import register_global_func
from treadle.target.tags import tags
from treadle.target.target import Target, TargetKind

from ._canon import Canon

_Options = str | list[str] | None
_BOARDS = {
    "aarch64-linux-gnu": "rasp4b64 rk3399 ultra96",
    "arm64-linux-android": "mate10 mate10pro p20 p20pro pixel2",
    "armv7l-linux-gnueabihf": "beagleai pynq rasp3b rasp4b",
}
_TRIPLES = {board: triple for triple, boards in _BOARDS.items() for board in boards.split()}


def _target(start: str, model: str, options: _Options) -> Target:
    words = [options] if isinstance(options, str) else options or []
    return Target(" ".join([start, f"-model={model}", *words]))


def _family(start: str) -> Callable[..., Target]:
    return lambda model="unknown", options=None: _target(start, model, options)


def cuda(model: str = "unknown", arch: str | None = None, options: _Options = None) -> Target:
    return _target(f"cuda -arch={arch}" if arch else "cuda", model, options)


def arm_cpu(model: str = "unknown", options: _Options = None) -> Target:
    triple = f"-mtriple={_TRIPLES[model]}" if model in _TRIPLES else ""
    return _target(f"llvm -device=arm_cpu {triple}", model, options)


rocm = _family("rocm")
adreno, bifrost, intel_graphics, mali = (
    _family(f"opencl -device={name}") for name in ("adreno", "bifrost", "intel_graphics", "mali")
)
create = Target


def list_tags() -> dict[str, Target]:
    return {name: Target(name) for name in tags()}


def register_tag(name: str, config: Mapping[str, Any], override: bool = False) -> Target:
    if name in tags() and not override:
        raise BadValueError(f"there is a tag {name!r} already; pass override=True")
    tags()[name] = Target(config).export()
    return Target(name)


register_global_func("tvm.codegen.llvm.GetDefaultTargetTriple", host.triple, override=True)
for _name, _method in vars(Canon).items():
    if isinstance(_method, staticmethod):
        setattr(Target, _name, _method)
