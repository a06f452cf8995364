"""The processor that a target names, in the terms that schedules and code generation need."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import astuple, dataclass

from treadle.dtype import DataType
from treadle.errors import BadValueError, UnsupportedError
from treadle.runtime import host
from treadle.runtime.device import GPUS
from treadle.runtime.systems.triples import WINDOWS, platform_of
from treadle.target.extensions import amended
from treadle.target.processors import AARCH64, X86
from treadle.target.target import Target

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
    """One core's share."""
    fma_units: int = 2
    """How many FMAs of `vector_bytes` start in a cycle."""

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
        architecture, system = platform_of(triple)
        if architecture not in ("x86_64", "aarch64"):
            raise UnsupportedError(f"Treadle builds for x86-64 and AArch64, not for {triple!r}")
        if (architecture, system) == ("aarch64", WINDOWS):
            raise UnsupportedError("on Windows Treadle needs x86-64: use a Python for x64")
        is_local = architecture == platform_of(host.triple()).architecture
        if name == "native" and not is_local:
            raise BadValueError(f"-mcpu=native means this machine, which is not a {triple}")
        is_x86, is_native = triple.startswith("x86"), name == "native"
        if is_x86 and not is_native and name not in X86:
            raise UnsupportedError(
                f"Treadle does not know the processor {name!r}; it knows native, {', '.join(X86)}"
            )
        name, table = host.cpu_name() if is_native else name, X86 if is_x86 else AARCH64
        row = table.get(name, table["generic"])
        own, l1, l2 = set(row.features), row.l1_kib << 10, row.l2_kib << 10
        if is_native:
            own = {feature for feature, usable in host.features().items() if usable}
            l1, l2 = host.cache_bytes(1) or l1, host.cache_bytes(2) or l2
        features = amended(own, target.mattr, is_x86, host.features() if is_local else ())
        # A core that starts one FMA of its widest vectors in a cycle starts two of narrower ones.
        is_narrowed = "fma" in features and _vector_bytes(features) < _vector_bytes(row.features)
        return cls(triple, name, features, l1, l2, 2 if is_narrowed else row.fma_units)

    @property
    def identity(self) -> list[object]:
        """It has the same text in every process."""
        return [sorted(x) if isinstance(x, frozenset) else x for x in astuple(self)]

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")

    @property
    def vector_bytes(self) -> int:
        return _vector_bytes(self.features)

    @property
    def vector_registers(self) -> int:
        return 16 if self.is_x86 and "avx512f" not in self.features else 32

    @property
    def has_fma(self) -> bool:
        return not self.is_x86 or "fma" in self.features

    def lanes(self, dtype: DataType) -> int:
        """How many values of a scalar type fill a vector register."""
        return self.vector_bytes // dtype.itemsize


def _vector_bytes(features: Collection[str]) -> int:
    return 64 if "avx512f" in features else 32 if "avx" in features else 16
