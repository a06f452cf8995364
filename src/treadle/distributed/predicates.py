"""Which functions each pass of sharding is for."""

from __future__ import annotations

from collections.abc import Iterable

from treadle.errors import BadTypeError, BadValueError
from treadle.ir.module import IRModule
from treadle.relax.distributed import is_spread, tensors_of
from treadle.relax.expr import Call, Function
from treadle.relax.op.distributed import AnnotateSharding
from treadle.relax.struct_info import StructInfo, TensorStructInfo
from treadle.relax.usage import parts


def _infos(sinfos: StructInfo | Iterable[StructInfo]) -> list[StructInfo]:
    return [StructInfo.of(x) for x in (sinfos if isinstance(sinfos, Iterable) else [sinfos])]


def sinfo_compatible_with_dist_ir(sinfos: StructInfo | Iterable[StructInfo]) -> bool:
    """Whether there is no plain `Tensor` among these, or in a tuple among them."""
    return not any(isinstance(x, TensorStructInfo) for x in tensors_of(*_infos(sinfos)))


def sinfo_compatible_with_relax(sinfos: StructInfo | Iterable[StructInfo]) -> bool:
    """Whether there is no `DTensor` among these, or in a tuple among them."""
    return not any(map(is_spread, _infos(sinfos)))


def _require_function(func: object) -> None:
    if not isinstance(func, Function):
        raise BadTypeError(f"expected a Relax function, not {type(func).__name__}")


def is_dist_ir_func(func: Function) -> bool:
    """Whether the function takes `DTensor`s. It must then take no plain `Tensor`."""
    _require_function(func)
    spread = [p.name_hint for p in func.params if not sinfo_compatible_with_relax(p.struct_info)]
    plain = [p.name_hint for p in func.params if not sinfo_compatible_with_dist_ir(p.struct_info)]
    if spread and plain:
        raise BadTypeError(
            f"mixed use of DTensor and Tensor in the parameters of a function: there is a DTensor "
            f"in {', '.join(spread)}, and a Tensor in {', '.join(plain)}"
        )
    return bool(spread)


def is_sharding_annotated_func(func: Function) -> bool:
    """Whether `annotate_sharding` is called anywhere in the function."""
    _require_function(func)
    return any(isinstance(x, Call) and x.op is AnnotateSharding.op for x in parts(func))


def has_dtensors(func: Function) -> bool:
    """Whether the function takes a `DTensor`, or makes one from none, as of a constant."""
    return is_dist_ir_func(func) or any(is_spread(b.var.struct_info_) for b in func.body.bindings)


def require_lowered(mod: IRModule) -> None:
    """A build makes one program, which only `LowerDistIR` can make of a sharded function."""
    for var, func in mod.functions_items():
        if isinstance(func, Function) and (has_dtensors(func) or is_sharding_annotated_func(func)):
            raise BadValueError(
                f"{var.name_hint} is sharded: apply PropagateSharding and LowerDistIR before a "
                "build, or give the module to treadle.compile under mpiexec"
            )
