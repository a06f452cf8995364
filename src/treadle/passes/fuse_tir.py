"""Turns each group that `FuseOps` made into one PrimFunc, and its calls into `call_tir`s."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any

from treadle import tir
from treadle.ir.expr import BaseFunc, GlobalVar
from treadle.ir.module import IRModule
from treadle.ir.span import joined
from treadle.ir.structural import StructuralKey
from treadle.ir.transform import ModulePass, Pass, PassContext, PassInfo
from treadle.passes.dead_code import is_exposed, keep_reachable
from treadle.passes.fused_body import FusedBody, Storage
from treadle.passes.kernel_calls import KernelCall, has_extents
from treadle.passes.outlining import CODEGEN, PRIMITIVE
from treadle.relax.canonical import canonicalize_bindings
from treadle.relax.effects import inplace_indices
from treadle.relax.expr import Call, Expr, Function, MatchCast, Tuple, TupleGetItem, Var
from treadle.relax.functor import Mutator
from treadle.relax.op.core import call_tir, call_tir_inplace
from treadle.relax.sizes import definable_sizes
from treadle.relax.struct_info import (
    FuncStructInfo,
    ShapeStructInfo,
    StructInfo,
    TensorStructInfo,
    TupleStructInfo,
)
from treadle.relax.subtyping import call_result
from treadle.relax.usage import parts
from treadle.target import Target

_Path = tuple[int, ...]
"""A tensor among a call's arguments: the argument's position, then that in each nested tuple."""


def FuseTIR() -> Pass:
    """Merge the kernels of each `Primitive` function. One that holds anything else is left."""

    def run(mod: IRModule, ctx: PassContext) -> IRModule:
        mod = _Fuser(mod).visit_module()
        entries = [
            var
            for var, func in mod.functions.items()
            if isinstance(func, Function) or is_exposed(func)
        ]
        return keep_reachable(mod, entries)

    return ModulePass(run, PassInfo(0, "FuseTIR"))


@dataclass(frozen=True)
class _Merged:
    """A group's kernel, and how to call it with the group's arguments."""

    kernel: tir.PrimFunc
    inputs: Sequence[_Path]
    overwritten: Sequence[int]
    sizes: FuncStructInfo | None
    """The sizes that the kernel takes, as a function from the group's parameters to a shape."""

    def call(self, var: GlobalVar, original: Call) -> Call:
        field = cache(_field)  # so that a nested tuple is taken out once
        inputs = [reduce(field, path[1:], original.args[path[0]]) for path in self.inputs]
        shape: Any = self.sizes and call_result(self.sizes, original)
        sizes = shape and shape.values
        if max(self.overwritten) < 0:
            return call_tir(var, inputs, original.struct_info, sizes)
        return call_tir_inplace(var, inputs, self.overwritten, original.struct_info, sizes)


def _field(whole: Expr, index: int) -> Expr:
    return whole.fields[index] if isinstance(whole, Tuple) else TupleGetItem(whole, index)


class _Fuser(Mutator):
    def __init__(self, mod: IRModule) -> None:
        super().__init__(mod)
        self.original = mod
        self.fused: dict[str, tuple[GlobalVar, _Merged]] = {}
        result = self.builder.get()
        distinct: dict[StructuralKey, tuple[GlobalVar, _Merged]] = {}
        for name, group in _plainly_called_groups(mod).items():
            key = StructuralKey(group.without_attr("global_symbol"))
            if key not in distinct and (merged := _merge(group, mod)) is not None:
                distinct[key] = GlobalVar(name).set_struct_info(merged.kernel.struct_info), merged
            if key in distinct:
                self.fused[name] = distinct[key]
                del result[name]
        for var, merged in distinct.values():
            result[var] = merged.kernel

    def visit_function(self, func: Function) -> Function:
        changed = super().visit_function(func)
        return func if changed is func else canonicalize_bindings(changed)

    def rewrite(self, value: Expr, var: Var) -> Expr:
        if not (isinstance(value, Call) and isinstance(value.op, GlobalVar)):
            return value
        if (name := value.op.name_hint) not in self.fused:
            return value
        kernel, merged = self.fused[name]
        inner = [binding.value.span for binding in self.original[name].body.bindings]
        return merged.call(kernel, value).replace(span=value.span or joined(inner))


def _plainly_called_groups(mod: IRModule) -> dict[str, Function]:
    """The groups that are called, and only called, with the known extents that `call_tir` needs."""
    other_uses: Counter[str] = Counter()
    for func in mod.functions.values():
        for part in parts(func) if isinstance(func, Function) else ():
            if isinstance(part, GlobalVar):
                other_uses[part.name_hint] += 1
            elif isinstance(part, Call) and isinstance(part.op, GlobalVar):
                infos = (value.struct_info for value in (part, *part.args))
                other_uses[part.op.name_hint] -= has_extents(*infos)
    return {
        var.name_hint: func
        for var, func in mod.functions.items()
        if isinstance(func, Function) and _is_group(func) and other_uses.get(var.name_hint) == 0
    }


def _is_group(func: BaseFunc) -> bool:
    return bool(func.attrs.get(PRIMITIVE)) and CODEGEN not in func.attrs


def _merge(group: Function, mod: IRModule) -> _Merged | None:
    """Run the group's bindings on storage in place of tensors, inlining each kernel."""
    body = FusedBody()
    paths: dict[Storage, _Path] = {}
    held: dict[Expr, Any] = {}
    targets = []

    def parameter(name: str, info: StructInfo, path: _Path) -> Any:
        if isinstance(info, TupleStructInfo):
            return [parameter(f"{name}_{i}", f, (*path, i)) for i, f in enumerate(info.fields)]
        if not isinstance(info, TensorStructInfo) or info.extents is None:
            return None
        storage = Storage(body.buffer_names.fresh_name(name), info.extents, is_input=True)
        paths[storage] = path
        return storage

    def value_of(expr: Expr) -> Any:
        if isinstance(expr, Tuple):
            return list(map(value_of, expr.fields))
        if isinstance(expr, TupleGetItem):
            return (whole := value_of(expr.tuple_value)) and whole[expr.index]
        return held.get(expr)

    for position, param in enumerate(group.params):
        held[param] = parameter(param.name_hint, param.struct_info, (position,))
    written: set[Storage] = set()
    for binding in group.body.bindings:
        if isinstance(binding, MatchCast):
            return None
        if isinstance(binding.value, Var | Tuple | TupleGetItem):
            held[binding.var] = value_of(binding.value)
            continue
        call = KernelCall.of(binding.value, mod)
        if call is None or None in (inputs := list(map(value_of, call.inputs))):
            return None
        outputs = list(_outputs(binding.value, call, inputs, body))
        fresh = [output for output in outputs if output not in inputs]
        body.inline(call.kernel, [*inputs, *fresh], call.sizes)
        body.allocated += (output.buffer for output in fresh if output.buffer is not None)
        written.update(outputs)
        is_tuple = isinstance(binding.value.struct_info, TupleStructInfo)
        held[binding.var] = outputs if is_tuple else outputs[0]
        targets.append(call.kernel.attrs.get("target"))

    result = value_of(group.body.body)
    results = result if isinstance(result, list) else [result]
    # A kernel can return only what it writes, once each, and must own up to what it overwrites.
    distinct = {item for item in results if isinstance(item, Storage)}
    if len(distinct) < len(results) or not written & paths.keys() <= distinct <= written:
        return None
    if not results or len({target or Target.current() for target in targets}) > 1:
        return None

    used = [storage for storage in paths if storage.buffer is not None]
    buffers = [storage.buffer for storage in dict.fromkeys([*used, *results]) if storage.buffer]
    signature = [param.struct_info for param in group.params]
    told = {extent for buffer in buffers for extent in buffer.shape}
    sizes = [size for size in definable_sizes(*signature) if size not in told]
    attrs = {"tir.noalias": True} | ({} if targets[0] is None else {"target": targets[0]})
    return _Merged(
        body.finish([*buffers, *sizes], attrs),
        [paths[storage] for storage in used],
        [used.index(storage) if storage in paths else -1 for storage in results],
        FuncStructInfo(signature, ShapeStructInfo(sizes)) if sizes else None,
    )


def _outputs(
    value: Expr, call: KernelCall, inputs: Sequence[Storage], body: FusedBody
) -> Iterator[Storage]:
    """The storage of each result of a call: that of the input it overwrites, or else new."""
    formals = iter(call.kernel.params[len(inputs) :])
    overwritten = inplace_indices(value) or [-1] * len(call.output_shapes)
    for index, shape in zip(overwritten, call.output_shapes, strict=True):
        if index >= 0:
            yield inputs[index]
        else:
            name = call.kernel.buffer_map[next(formals)].name
            yield Storage(body.buffer_names.fresh_name(name), shape)
