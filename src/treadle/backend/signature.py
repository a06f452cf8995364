"""Describes what a Relax function takes and gives, for those who call it from Python."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.backend.assembly import Assembly
from treadle.backend.code import declared_extents, form
from treadle.backend.places import CPU, Places
from treadle.backend.sizes import described
from treadle.errors import UnsupportedError
from treadle.ir.names import NameSupply
from treadle.relax.expr import Function
from treadle.relax.state import state_of
from treadle.relax.struct_info import StructInfo, TupleStructInfo
from treadle.relax.subtyping import is_base_of
from treadle.runtime.program import UNKNOWN_EXTENT, UNKNOWN_RANK, Layout, StateSpec, ValueSpec


def inputs(
    names: Sequence[str], infos: Sequence[StructInfo], places: Places
) -> tuple[tuple[ValueSpec, ...], list[Layout]]:
    specs: list[ValueSpec] = []

    def add(name: str, info: StructInfo) -> Layout:
        if isinstance(info, TupleStructInfo):
            return [add(f"{name}[{i}]", field) for i, field in enumerate(info.fields)]
        specs.append(_spec(name, info, places))
        return len(specs) - 1

    layout = list(map(add, names, infos))
    return tuple(specs), layout


def outputs(func: Function, places: Places) -> tuple[tuple[ValueSpec, ...], Layout]:
    given, supply = iter(func.attrs.get("output_names") or ()), NameSupply()
    specs: list[ValueSpec] = []

    def add(info: StructInfo) -> Layout:
        if isinstance(info, TupleStructInfo):
            return list(map(add, info.fields))
        specs.append(_spec(supply.fresh_name(next(given, "output")), info, places))
        return len(specs) - 1

    # The body may name sizes that the signature cannot.
    inner = func.body.body.struct_info
    layout = add(inner if is_base_of(func.ret_struct_info, inner) else func.ret_struct_info)
    return tuple(specs), layout


def state(func: Function, assembly: Assembly) -> tuple[StateSpec, ...]:
    specs = []
    for param, entry in state_of(func).items():
        if not assembly.places.is_on_cpu(param.struct_info):
            raise UnsupportedError(
                f"the model keeps {entry['name']!r} from call to call, which it can do only on the "
                "CPU: on a GPU, make that an input and an output"
            )
        initial = assembly.constant(entry["initial"].array) if "initial" in entry else None
        dtype, shape = str(form(param.struct_info)[1]), tuple(entry["shape"])
        specs.append(StateSpec(entry["name"], dtype, shape, initial, entry.get("axis")))
    return tuple(specs)


def _spec(name: str, info: StructInfo, places: Places) -> ValueSpec:
    kind, dtype, ndim = form(info)
    place = places.of(info) if kind == "tensor" else "" if places.default else CPU
    if ndim < 0:
        return ValueSpec(name, str(dtype), () if kind == "object" else (UNKNOWN_RANK,), kind, place)
    shape = tuple(map(described, declared_extents(info) or ())) or (UNKNOWN_EXTENT,) * ndim
    return ValueSpec(name, str(dtype), shape, kind, place)
