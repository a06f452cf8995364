"""The helpers that a source text starts with. They keep the numeric contract where C does not."""

from __future__ import annotations

from string import Template

from treadle.codegen.gpu.dialects import Dialect
from treadle.codegen.gpu.values import is_packed, memory_type, register_type
from treadle.dtype import DataType
from treadle.runtime.native import FAULT_VALUES

_ZERO_OR = "if (b == 0) return 0; "
_OPPOSES = "r != 0 && (r < 0) != (b < 0)"
# For m < 0 < n, floor(m / n) is ~(~m / n). With branches, NVRTC takes five times as long over a
# product of symbolic sizes.
_FLOORED = """const $U m = b < 0 ? 0 - ($U)a : a, n = b < 0 ? 0 - ($U)b : b;
  const $U sign = (b < 0 ? a > 0 : a < 0) ? -1 : 0;
  return (((m ^ sign) / (n > 1 ? n : 1)) ^ sign) & (b == 0 ? 0 : -1);"""

_ON_INTEGERS = {
    "quotient": _ZERO_OR + "return a / b;",
    "truncated": _ZERO_OR + "if (b == -1) return 0 - ($U)a; return a / b;",
    "floored": _FLOORED,
    "least": "return a < b ? a : b;",
    "greatest": "return a > b ? a : b;",
    "shift_left": "return (u64)b < $bits ? ($U)a << b : 0;",
    "shift_right": "return (u64)b < $bits ? a >> b : a < 0 ? -1 : 0;",
}
_ON_FLOATS = {
    "least": "return a < b || a != a ? a : b;",
    "greatest": "return a > b || a != a ? a : b;",
    "remainder": f"const $T r = $fmod(a, b); return {_OPPOSES} ? r + b : r;",
}
"""Each takes two operands of one type, and gives that type."""

_BFLOAT16_BITS = """const u32 x = $bits_of(a);
  return a != a ? 0x7FC0 : (x + 0x7FFF + (x >> 16 & 1)) >> 16;"""


class Prelude:
    """Each method defines a helper or a type, unless it has already, and gives its name."""

    def __init__(self, dialect: Dialect, arch: str) -> None:
        self.dialect, self.arch = dialect, arch
        self._definitions: dict[str, str] = {}
        space = dialect.spaces["global"]
        record = f"typedef struct {{ i32 site, message; i64 values[{FAULT_VALUES}]; }} Fault;"
        self._definitions["Fault"], self.fault_type = record, f"{space}Fault*"

    def __str__(self) -> str:
        return "\n".join([self.dialect.header, *self._definitions.values()])

    def function(self, name: str, result: str, parameters: str, body: str) -> str:
        text = f"{self.dialect.helper} {result} {name}({parameters}) {{\n  {body}\n}}"
        self._definitions.setdefault(name, text)
        return name

    def special(self, name: str, result: str, parameters: str) -> str:
        """One that each dialect writes for itself."""
        return self.function(name, result, parameters, self.dialect.bodies[name])

    def mathematical(self, name: str, kind: str) -> str:
        return name + self.dialect.float_suffix * (kind == "float")

    def binary(self, name: str, kind: str) -> str:
        if kind in ("float", "double"):
            body = Template(_ON_FLOATS[name]).substitute(
                T=kind, fmod=self.mathematical("fmod", kind)
            )
        else:
            bits = 1 if kind == "bool" else int(kind[1:])
            body = Template(_ON_INTEGERS[name]).substitute(T=kind, U=f"u{max(bits, 32)}", bits=bits)
        return self.function(f"{name}_{kind}", kind, f"{kind} a, {kind} b", body)

    def rest(self, division: str, kind: str) -> str:
        """What one of the integer divisions leaves over."""
        unsigned = "u64" if kind.endswith("64") else "u32"
        body = f"return ({unsigned})a - ({unsigned}){self.binary(division, kind)}(a, b) * b;"
        return self.function(f"{division}_rest_{kind}", kind, f"{kind} a, {kind} b", body)

    def reinterpreted(self, source: str, target: str) -> str:
        body = f"union {{ {source} a; {target} b; }} x; x.a = a; return x.b;"
        return self.function(f"{source}_as_{target}", target, f"{source} a", body)

    def saturated(self, source: str, target: DataType) -> str:
        """A float as an integer. The greatest may be no float, but one more than it is."""
        (low, high), kind, wide = target.limits, register_type(target), self.dialect.long_suffix
        f = "f" * (source == "float")
        body = (
            f"return a >= {high + 1}.0{f} ? ({kind}){high}U{wide} : a > {low}.0{f} ? ({kind})a"
            f" : a != a ? ({kind})0 : ({kind})({low + 1}{wide} - 1);"
        )
        return self.function(f"{source}_to_{kind}", kind, f"{source} a", body)

    def value_of(self, narrow: DataType) -> str:
        """From the bits of a 16-bit float."""
        if narrow == "float16":
            return self.special("float16_value", "float", "u16 a")
        body = f"return {self.reinterpreted('u32', 'float')}((u32)a << 16);"
        return self.function("bfloat16_value", "float", "u16 a", body)

    def bits_of(self, narrow: DataType, source: str = "float") -> str:
        """Those of the nearest 16-bit float."""
        if narrow == "float16":
            name = "float16_nearest" if source == "double" else "float16_bits"
            return self.special(name, "u16", f"{source} a")
        body = Template(_BFLOAT16_BITS).substitute(bits_of=self.reinterpreted("float", "u32"))
        return self.function("bfloat16_bits", "u16", "float a", body)

    def run_of(self, dtype: DataType) -> str:
        """A type that moves a vector's elements with one instruction.

        It is a union, so a compiler knows that it may share its memory with the elements.
        """
        element = "u32" if is_packed(dtype) else memory_type(dtype)
        count = dtype.lanes // 2 if is_packed(dtype) else dtype.lanes
        aligned, name = f"__attribute__((aligned({dtype.itemsize})))", f"{element}_by{count}"
        text = f"typedef union {aligned} {{ {element} at[{count}]; u8 first; }} {name};"
        self._definitions.setdefault(name, text)
        return name

    def fail(self) -> str:
        claim = self.special("claim", "bool", f"{self.dialect.spaces['global']}i32* a, i32 b")
        values = "".join(f", i64 v{k}" for k in range(FAULT_VALUES))
        stores = "".join(f" fault->values[{k}] = v{k};" for k in range(FAULT_VALUES))
        body = f"if (!{claim}(&fault->site, site)) return;\n  fault->message = message;{stores}"
        parameters = f"{self.fault_type} fault, i32 site, i32 message{values}"
        return self.function("fail", "void", parameters, body)
