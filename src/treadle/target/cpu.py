"""The processor that a target names, in the terms that schedules and code generation need."""

from __future__ import annotations

from dataclasses import dataclass

from treadle.dtype import DataType
from treadle.errors import BadValueError, UnsupportedError
from treadle.runtime import host
from treadle.runtime.device import GPUS
from treadle.target.extensions import amended
from treadle.target.target import Target

_V2 = ("sse3", "ssse3", "sse4.1", "sse4.2", "popcnt")
_V3 = (*_V2, "avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
_X86_LEVELS = {
    ("x86-64", "generic"): (),
    ("x86-64-v2", "nehalem", "westmere", "sandybridge", "ivybridge"): _V2,
    ("x86-64-v3", "core-avx2", "haswell", "broadwell", "skylake"): _V3,
    ("alderlake", "raptorlake", "meteorlake", "sierraforest"): _V3,
    ("znver1", "znver2", "znver3"): _V3,
    ("x86-64-v4", "skylake-avx512", "cascadelake", "icelake-server", "sapphirerapids"): _V4,
    ("cooperlake", "icelake-client", "tigerlake", "emeraldrapids", "graniterapids"): _V4,
    ("znver4", "znver5"): _V4,
}
"""The extensions that Treadle relies on in each named processor."""

_IGNORED = """cl-opt device fast-math fast-math-arcp fast-math-contract fast-math-ninf
    fast-math-nnan fast-math-nsz fast-math-reassoc jit libs mabi march mfloat-abi model num-cores
    opt-level system-lib target_device_type vector-width"""
_OPTIONS = frozenset(["mattr", "mcpu", "mtriple", *_IGNORED.split()])


@dataclass(frozen=True)
class Cpu:
    """`name` and `features` are LLVM's. The code may use any of the features."""

    triple: str
    name: str
    features: frozenset[str]
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10

    @classmethod
    def of(cls, target: Target) -> Cpu:
        """A target that names no processor stands for this machine's. A GPU's is its host."""
        if target.kind.name in GPUS:
            return cls.of(Target(target.host or "cpu"))
        if target.kind.name not in ("llvm", "c"):
            raise UnsupportedError(
                f"Treadle cannot build for {target.kind.name}; use cpu, cuda or opencl"
            )
        for option in sorted(target.attrs.keys() - _OPTIONS):
            raise BadValueError(
                f"a CPU has no option {option!r}; it has {', '.join(sorted(_OPTIONS))}"
            )
        triple = str(target.attrs.get("mtriple", host.triple()))
        name = target.mcpu or ("native" if triple == host.triple() else "generic")
        if not _architecture(triple):
            raise UnsupportedError(f"Treadle builds for x86-64 and AArch64, not for {triple!r}")
        is_local = _architecture(triple) == _architecture(host.triple())
        if name == "native" and not is_local:
            raise BadValueError(f"-mcpu=native means this machine, which is not a {triple}")
        if name == "native":
            name = host.cpu_name()
            features = {feature for feature, usable in host.features().items() if usable}
            caches = host.cache_bytes(1) or cls.l1_bytes, host.cache_bytes(2) or cls.l2_bytes
        else:
            features = set(_x86_features(name) if triple.startswith("x86") else ["neon"])
            caches = cls.l1_bytes, cls.l2_bytes
        detected = host.features() if is_local else ()
        return cls(
            triple,
            name,
            amended(features, target.mattr, triple.startswith("x86"), detected),
            *caches,
        )

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")

    @property
    def vector_bytes(self) -> int:
        return 64 if "avx512f" in self.features else 32 if "avx" in self.features else 16

    @property
    def vector_registers(self) -> int:
        return 16 if self.is_x86 and "avx512f" not in self.features else 32

    @property
    def has_fma(self) -> bool:
        return not self.is_x86 or "fma" in self.features

    def lanes(self, dtype: DataType) -> int:
        """How many values of a scalar type fill a vector register."""
        return self.vector_bytes // dtype.itemsize


def _architecture(triple: str) -> str | None:
    return {"x86_64": "x86", "aarch64": "arm", "arm64": "arm"}.get(triple.partition("-")[0])


def _x86_features(name: str) -> tuple[str, ...]:
    for names, features in _X86_LEVELS.items():
        if name in names:
            return features
    known = ", ".join(known for names in _X86_LEVELS for known in names)
    raise UnsupportedError(
        f"Treadle does not know the processor {name!r}; it knows native, {known}"
    )
