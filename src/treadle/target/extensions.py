"""The instruction-set extensions that a target may name, by LLVM's names for them."""

from __future__ import annotations

from collections.abc import Iterable
from difflib import get_close_matches

from treadle.errors import BadValueError

_X86 = {
    "": """adx bmi bmi2 cmov crc32 cx16 cx8 fxsr lzcnt mmx movbe popcnt prfchw rdrnd rdseed sahf
        xsave 64bit amx-tile sse""",
    "sse": "sse2",
    "sse2": "sse3 aes gfni pclmul sha",
    "sse3": "ssse3 sse4a",
    "ssse3": "sse4.1",
    "sse4.1": "sse4.2",
    "sse4.2": "avx",
    "avx": "avx2 f16c fma fma4 sm3 vpclmulqdq",
    "fma4": "xop",
    "avx2": "avx512f avxifma avxneconvert avxvnni avxvnniint16 avxvnniint8 sha512 sm4 vaes",
    "f16c": "avx512f",
    "fma": "avx512f",
    "avx512f": """avx512bw avx512cd avx512dq avx512ifma avx512vl avx512vnni avx512vp2intersect
        avx512vpopcntdq""",
    "avx512bw": "avx512bf16 avx512bitalg avx512fp16 avx512vbmi avx512vbmi2",
    "avx512fp16": "avx10.1",
    "avx512vl": "avx10.1",
    "avx10.1": "avx10.2",
    "amx-tile": "amx-bf16 amx-fp16 amx-int8",
}
_AARCH64 = {
    "": "crc fp-armv8 lse rcpc v8a " + " ".join(f"v8.{minor}a" for minor in range(1, 10)) + " v9a",
    "fp-armv8": "neon",
    "neon": "aes bf16 crypto dotprod fullfp16 i8mm rdm sha2 sha3 sm4",
    "fullfp16": "fp16fml sve",
    "sve": "sve2",
    "bf16": "sme",
    "sme": "sme2",
}
"""For each extension, those that cannot be had without it."""

_BASELINE = ("64bit", "cmov", "sse", "sse2", "fp-armv8", "neon")


def amended(
    features: Iterable[str], changes: Iterable[str], is_x86: bool, others: Iterable[str] = ()
) -> frozenset[str]:
    """Apply `-mattr`: "+name" brings what it builds on, and "-name" takes what builds on it.

    `others` are known to LLVM too, and stand alone.
    """
    table = _X86 if is_x86 else _AARCH64
    pairs = [(base, name) for base, names in table.items() for name in names.split()]
    known, result = {name for _, name in pairs}.union(others), set(features)
    for change in changes:
        name = change[1:] if change.startswith(("+", "-")) else change
        if name not in known:
            hint = "".join(f"; did you mean {x!r}?" for x in get_close_matches(name, known, 1))
            raise BadValueError(
                f"{'x86-64' if is_x86 else 'AArch64'} has no feature {name!r}{hint}"
            )
        if not change.startswith("-"):
            result |= _reached(name, [(name, base) for base, name in pairs if base])
        elif name in _BASELINE:
            raise BadValueError(f"Treadle's code needs the feature {name!r}")
        else:
            result -= _reached(name, pairs)
    return frozenset(result)


def _reached(start: str, edges: list[tuple[str, str]]) -> set[str]:
    found = [start]
    for name in found:
        found += [target for source, target in edges if source == name and target not in found]
    return set(found)
