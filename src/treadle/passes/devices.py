"""The passes that say on which virtual device each tensor of a function lies."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from treadle.errors import BadValueError
from treadle.ir.expr import Op
from treadle.ir.module import IRModule, VDevice
from treadle.ir.transform import FunctionPass, ModulePass, Pass, PassContext, PassInfo
from treadle.ir.traversal import rewrite
from treadle.relax.expr import (
    Binding,
    Call,
    Expr,
    Function,
    If,
    MatchCast,
    SeqExpr,
    Tuple,
    TupleGetItem,
    Var,
)
from treadle.relax.functor import Mutator
from treadle.relax.op.builtin import HintOnDevice, ToVDevice, to_vdevice
from treadle.relax.struct_info import FuncStructInfo, StructInfo, TensorStructInfo, TupleStructInfo
from treadle.relax.usage import parts
from treadle.runtime.device import numbered_device
from treadle.target import Target

_VDEVICE = "vdevice"


def RealizeVDevice() -> Pass:
    """Put each tensor that names no device with the tensors that it is computed from or with.

    A `hint_on_device` becomes its operand if that can be on the device, and otherwise a copy.
    """

    def realize(func: Function, mod: IRModule, ctx: PassContext) -> Function:
        declared: Any = mod.global_infos.get(_VDEVICE, ())
        if not (declared or any(map(_is_hint, parts(func)))):
            return func
        return _Realizer(_Groups(func, declared)).visit_function(func)

    return FunctionPass(Function, realize, PassInfo(0, "RealizeVDevice"))


def UpdateVDevice(new_vdevice: VDevice, index: int) -> Pass:
    """Replace the module's virtual device at `index`, in its list and in its Relax functions."""

    def run(mod: IRModule, ctx: PassContext) -> IRModule:
        declared: list[Any] = list(mod.global_infos.get(_VDEVICE, ()))
        if not 0 <= index < len(declared):
            raise BadValueError(f"the module has {len(declared)} vdevices, and none at {index}")
        updated = _Updater(mod, declared[index], new_vdevice).visit_module()
        declared[index] = new_vdevice
        updated.update_global_info(_VDEVICE, declared)
        return updated

    return ModulePass(run, PassInfo(0, "UpdateVDevice"))


def _is_hint(value: object) -> bool:
    return isinstance(value, Call) and isinstance(value.attrs, HintOnDevice)


@dataclass(eq=False)
class _Group:
    """Tensors that lie together. Only the root of a union of groups has their device."""

    device: VDevice | None = None
    parent: _Group | None = None

    @property
    def root(self) -> _Group:
        group = self
        while (parent := group.parent) is not None:
            group.parent = parent.parent or parent
            group = parent
        return group


_Places: TypeAlias = "_Group | list[_Places]"
"""The group of each tensor in a value. What holds no tensor has an empty list."""


def _declared_in(info: StructInfo) -> _Places:
    if isinstance(info, TupleStructInfo):
        return list(map(_declared_in, info.fields))
    return _Group(info.vdevice) if isinstance(info, TensorStructInfo) else []


def _flat(places: _Places) -> Iterator[_Group]:
    if isinstance(places, _Group):
        yield places
    else:
        for field in places:
            yield from _flat(field)


def _join(first: _Places, second: _Places) -> None:
    """Groups on different devices stay apart. An operator that meets both then says so."""
    if isinstance(first, list) and isinstance(second, list):
        for pair in zip(first, second, strict=False):
            _join(*pair)
    elif isinstance(first, _Group) and isinstance(second, _Group):
        kept, merged = first.root, second.root
        if kept.device is None:
            kept, merged = merged, kept
        if merged is not kept and merged.device in (None, kept.device):
            merged.parent = kept


class _Groups:
    """Which of a function's tensors lie together, and where."""

    def __init__(self, func: Function, declared: Sequence[VDevice]) -> None:
        self._declared = declared
        self._places: dict[Var, _Places] = {}
        self._hints: list[tuple[_Places, _Places]] = []
        self._of(func)
        for operand, wish in self._hints:  # last, since a copy can always grant a hint
            _join(operand, wish)

    def placed(self, var: Var, info: StructInfo) -> StructInfo:
        """`info`, which describes the value of `var`, with the devices that are known."""

        def filled(part: StructInfo, places: _Places) -> StructInfo:
            if isinstance(part, TupleStructInfo) and isinstance(places, list) and places:
                return part.replace(fields=list(map(filled, part.fields, places)))
            if isinstance(part, TensorStructInfo) and isinstance(places, _Group):
                return part.replace(vdevice=part.vdevice or places.root.device)
            return part

        return filled(info, self._of(var))

    def hinted(self, hint: HintOnDevice) -> VDevice:
        """The first that fits, of the module's, the current target's, and the plainest."""
        kind = numbered_device(hint.device_type, hint.index).type
        wanted = hint.device_type, hint.index, hint.memory_scope
        current = VDevice(Target.current(), hint.index, hint.memory_scope)
        for one in (*self._declared, current):
            number = one.target and one.target.get_target_device_type()
            if (number, one.vdevice_id, one.memory_scope) == wanted:
                return one
        return current.replace(target=Target("llvm" if kind == "cpu" else kind))

    def _of(self, expr: Expr) -> _Places:
        match expr:
            case Var():
                return self._places.setdefault(expr, _declared_in(expr.struct_info))
            case Tuple():
                return list(map(self._of, expr.fields))
            case TupleGetItem() if isinstance(whole := self._of(expr.tuple_value), list) and whole:
                return whole[expr.index]
            case SeqExpr():
                for binding in expr.bindings:
                    _join(self._of(binding.var), self._of(binding.value))
                return self._of(expr.body)
            case If():
                _join(result := self._of(expr.true_branch), self._of(expr.false_branch))
                return result
            case Function():
                _join(self._of(expr.body), _declared_in(expr.ret_struct_info))
            case Call():
                return self._of_call(expr)
        return [] if expr.struct_info_ is None else _declared_in(expr.struct_info)

    def _of_call(self, call: Call) -> _Places:
        operands, result = list(map(self._of, call.args)), _declared_in(call.struct_info)
        if isinstance(call.attrs, HintOnDevice):
            result = _Group(self.hinted(call.attrs))
            self._hints.append((operands[0], result))
        elif not isinstance(call.op, Op):
            if isinstance(callee := call.op.struct_info, FuncStructInfo):
                _join(operands, list(map(_declared_in, callee.params or ())))
        elif not isinstance(call.attrs, ToVDevice):
            together = list(_flat([result, *operands]))
            for group in together[1:]:
                _join(together[0], group)
        return result


class _Realizer(Mutator):
    """Writes the devices where struct info is declared. Inference takes them to the rest."""

    def __init__(self, groups: _Groups) -> None:
        super().__init__()
        self._groups, self._params = groups, set[Var]()

    def visit_function(self, func: Function) -> Function:
        self._params.update(func.params)
        return super().visit_function(func)

    def visit_definition(self, var: Var, info: StructInfo | None = None) -> Var:
        if var in self._params:
            info = self._groups.placed(var, self.visit_struct_info(var.struct_info))
        return super().visit_definition(var, info)

    def visit_binding(self, binding: Binding) -> None:
        if isinstance(binding, MatchCast):
            info = self._groups.placed(binding.var, binding.struct_info)
            binding = binding.replace(struct_info=info)
        super().visit_binding(binding)

    def rewrite(self, value: Expr, var: Var) -> Expr:
        match value:
            case Call(attrs=HintOnDevice() as hint, args=[data]):
                device = self._groups.hinted(hint)
                is_there = getattr(data.struct_info, "vdevice", None) == device
                return data if is_there else to_vdevice(data, device)
            case Call(op=Op(), sinfo_args=[declared]):
                if (info := self._groups.placed(var, declared)) != declared:
                    return Call(value.op, value.args, value.attrs, [info], value.span)
        return value


class _Updater(Mutator):
    def __init__(self, mod: IRModule, old: VDevice, new: VDevice) -> None:
        super().__init__(mod)
        self._old, self._new = old, new

    def visit_struct_info(self, info: StructInfo) -> StructInfo:
        def moved(part: object) -> StructInfo | None:
            if isinstance(part, TensorStructInfo) and part.vdevice == self._old:
                return part.replace(vdevice=self._new)
            return None

        return rewrite(super().visit_struct_info(info), moved)  # type: ignore[no-any-return]

    def rewrite(self, value: Expr, var: Var) -> Expr:
        match value:
            case Call(attrs=ToVDevice(dst_vdevice=self._old), args=[data]):
                return to_vdevice(data, self._new)
        return value
