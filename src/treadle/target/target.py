"""Targets as users spell them: `"llvm -mcpu=znver3"`, or a dict with the same content."""

from __future__ import annotations

import json
import shlex
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, ClassVar, Self

from treadle.errors import BadTypeError, BadValueError
from treadle.runtime.device import DEVICE_TYPES, GPUS, Device
from treadle.runtime.device import device as named_device
from treadle.runtime.host import triple
from treadle.target.tags import tags

_KINDS = {
    "llvm": ("cpu",),
    "c": ("cpu",),
    "ext_dev": ("cpu",),
    "hexagon": ("hexagon", "cpu"),
    "nvptx": ("cuda", "gpu"),
    **{name: (name, "gpu") for name in ("cuda", "opencl", "rocm", "vulkan", "metal", "webgpu")},
}
"""Each kind that a program may name, with its default keys. `llvm`, `c` and `GPUS` are built."""

_LIST_OPTIONS = ("keys", "mattr", "libs", "cl-opt")
_BOOLEANS = {"true": True, "false": False}


@dataclass(frozen=True)
class TargetKind:
    name: str

    def __str__(self) -> str:
        return self.name


def _attribute(name: str, default: Any) -> Any:
    return property(lambda self: type(default)(self.attrs.get(name, default)))


class Target:
    """A kind of machine and its options. "cpu" is the machine that the compiler runs on."""

    _stack: ClassVar[ContextVar[tuple[Target, ...]]] = ContextVar("targets", default=())

    arch: str = _attribute("arch", "")
    device_name: str = _attribute("device", "")
    l2_cache_size_bytes: int = _attribute("l2_cache_size_bytes", 0)
    libs: list[str] = _attribute("libs", [])
    mattr: list[str] = _attribute("mattr", [])
    max_function_args: int = _attribute("max_function_args", 0)
    mcpu: str = _attribute("mcpu", "")
    model: str = _attribute("model", "unknown")

    def __init__(self, target: Any, host: Any = None) -> None:
        config = _config(target)
        name = config.pop("kind", None)
        name = "llvm" if name == "cpu" else name
        if not isinstance(name, str) or name not in _KINDS:
            known = get_close_matches(str(name), tags()) or ["cpu", *_KINDS]
            raise BadValueError(f"there is no target {name!r}; there are {', '.join(known)}")
        own_host = config.pop("host", None)
        self.host: Target | None = Target(host or own_host) if host or own_host else None
        self.kind = TargetKind(name)
        device = [str(config["device"])] if "device" in config else []
        self.keys = list(config.pop("keys", dict.fromkeys([*device, *_KINDS[name]])))
        self.tag = config.pop("tag", "")
        self.attrs = dict(sorted(config.items()))

    @classmethod
    def coerce(cls, value: Any) -> Target:
        return cls(value)

    @classmethod
    def from_device(cls, device: Device | str) -> Target:
        """What builds for a device of this machine, with the limits that it reports."""
        found = named_device(device) if isinstance(device, str) else device
        found.require()
        if found.type not in GPUS:
            return cls({"kind": found.type, "mtriple": triple(), "mcpu": "native"})
        limits = {
            "max_num_threads": found.max_threads_per_block,
            "max_shared_memory_per_block": found.max_shared_memory_per_block,
        }
        if found.type == "cuda":
            limits["arch"] = f"sm_{found.compute_version.replace('.', '')}"
        return cls({"kind": found.type, **limits})

    @classmethod
    def current(cls, allow_none: bool = True) -> Target | None:
        """The target of the innermost `with` statement."""
        if not cls._stack.get() and not allow_none:
            raise BadValueError("no target is set: use `with Target(...):`")
        return cls._stack.get()[-1] if cls._stack.get() else None

    def __enter__(self) -> Self:
        self._stack.set((*self._stack.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.set(self._stack.get()[:-1])

    @property
    def max_num_threads(self) -> int:
        """In a block. By default, as many as every device of the kind grants."""
        return int(self.attrs.get("max_num_threads", 1024 if "cuda" in self.keys else 256))

    @property
    def max_shared_memory_per_block(self) -> int:
        """In bytes. By default, as many as every device of the kind grants."""
        granted = (48 if "cuda" in self.keys else 32) << 10
        return int(self.attrs.get("max_shared_memory_per_block", granted))

    @property
    def thread_warp_size(self) -> int:
        return int(self.attrs.get("thread_warp_size", 32 if "cuda" in self.keys else 1))

    @staticmethod
    def list_kinds() -> list[str]:
        return list(_KINDS)

    def with_host(self, host: Any = None) -> Target:
        return Target(self, host)

    def export(self) -> dict[str, Any]:
        """The dict from which this target can be made again."""
        host = {} if self.host is None else {"host": self.host.export()}
        return {"kind": self.kind.name, "tag": self.tag, "keys": self.keys, **self.attrs, **host}

    def get_target_device_type(self) -> int:
        return DEVICE_TYPES.get(_KINDS[self.kind.name][0], DEVICE_TYPES["cpu"])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Target) and self.export() == other.export()

    def __hash__(self) -> int:
        return hash(str(self))

    def __repr__(self) -> str:
        options = {"keys": self.keys, **self.attrs}
        texts = {k: ",".join(v) if k in _LIST_OPTIONS else str(v) for k, v in options.items()}
        return " ".join([self.kind.name, *(f"-{k}={shlex.quote(v)}" for k, v in texts.items())])


def _config(target: Any) -> dict[str, Any]:
    if isinstance(target, Target):
        return target.export()
    if isinstance(target, Mapping):
        tagged = {} if "kind" in target else tags().get(target.get("tag", ""), {})
        given = {**tagged, **target}
        return {k: _option(k, v) if k in _LIST_OPTIONS else v for k, v in given.items()}
    if not isinstance(target, str):
        raise BadTypeError(f"a target is a string or a dict, not {type(target).__name__}")
    try:
        if target.lstrip().startswith("{"):
            return _config(json.loads(target))
        kind, *options = shlex.split(target)
    except ValueError as error:
        raise BadValueError(f"cannot read the target {target!r}: {error}") from None
    config = _config({"tag" if kind in tags() else "kind": kind})
    while options:
        if not (option := options.pop(0)).startswith("-"):
            raise BadValueError(f"a target's option looks like -name=value, not {option!r}")
        key, has_value, value = option.lstrip("-").partition("=")
        if not has_value and options and not options[0].startswith("-"):
            value = options.pop(0)
        config[key] = _option(key, value) if has_value or value or key in _LIST_OPTIONS else True
    return config


def _option(key: str, value: Any) -> Any:
    if key in _LIST_OPTIONS:
        items = value.split(",") if isinstance(value, str) else value
        if not (isinstance(items, list | tuple) and all(isinstance(x, str) for x in items)):
            raise BadValueError(f"a target's {key} is a list of strings, not {value!r}")
        return list(filter(None, items))
    return int(value) if value.isdecimal() else _BOOLEANS.get(value.lower(), value)
