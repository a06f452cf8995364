"""Execution providers, which here are the CPU and CUDA."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import chain, repeat
from typing import Any

from treadle.errors import BadValueError
from treadle.runtime.device import Device, device

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"

Providers = Sequence[str | tuple[str, Mapping[str, Any]]] | None
ProviderOptions = Sequence[Mapping[str, Any]] | None


def get_all_providers() -> list[str]:
    return [CUDA, CPU]


def get_available_providers() -> list[str]:
    return [CUDA, CPU] if Device("cuda").exist else [CPU]


def get_device() -> str:
    return "GPU" if Device("cuda").exist else "CPU"


def requested(providers: Providers, options: ProviderOptions) -> dict[str, Mapping[str, Any]]:
    """The options of each provider, in the order of preference."""
    if isinstance(providers, str) or not isinstance(providers, Sequence | None):
        raise BadValueError(f"`providers` is a list, not {providers!r}")
    found: dict[str, Mapping[str, Any]] = {}
    for provider, own in zip(providers or (), chain(options or (), repeat({})), strict=False):
        match (provider, own) if isinstance(provider, str) else provider:
            case str(name), Mapping() as settings:
                found.setdefault(name, settings)
            case wrong:
                raise BadValueError(f"a provider is a name with a dict of options, not {wrong!r}")
    return found


def first_available(providers: Mapping[str, Mapping[str, Any]]) -> Device | None:
    for name, options in providers.items():
        if name == CPU:
            return Device()
        if name == CUDA and (gpu := device(f"cuda:{options.get('device_id', 0)}")).exist:
            return gpu
    return None


def options_of(where: Device) -> dict[str, dict[str, str]]:
    """The providers that a session on this device reports, with their options."""
    return {CPU: {}} if where.type == "cpu" else {CUDA: {"device_id": str(where.index)}, CPU: {}}
