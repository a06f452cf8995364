"""The architecture and the system that one of LLVM's target triples names."""

from __future__ import annotations

from typing import NamedTuple

LINUX, MACOS, WINDOWS = "Linux", "macOS", "Windows"
_SYSTEMS = {
    "linux": LINUX,
    "darwin": MACOS,
    "macos": MACOS,
    "windows": WINDOWS,
    "win32": WINDOWS,
    "mingw": WINDOWS,
}


class Platform(NamedTuple):
    """Object code runs only on the platform that it was compiled for."""

    architecture: str
    system: str


def platform_of(triple: str) -> Platform:
    """A vendor, or the version of a system, makes no difference."""
    architecture, _, rest = triple.partition("-")
    known = (name for word, name in _SYSTEMS.items() if word in rest)
    return Platform(architecture.replace("arm64", "aarch64"), next(known, rest))


def object_format(triple: str) -> dict[str, str]:
    """LLVM's triple, relocation model and code model for objects that its JIT can load there.

    On Windows llvmlite has only the older linker, RuntimeDyld. That is reliable with ELF, and may
    put an object's code and data more than 2 GiB apart, so addresses take 64 bits. The calling
    convention and the stack probes are still those of Windows.
    """
    architecture, system = platform_of(triple)
    if system == WINDOWS:
        return {"triple": f"{architecture}-pc-windows-elf", "reloc": "static", "codemodel": "large"}
    return {"triple": triple, "reloc": "pic", "codemodel": "small"}
