"""Replaces an operator's kernel by a user's, whose operands may have other layouts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from treadle import tir
from treadle.arith.facts import same_extents
from treadle.errors import BadValueError, UnsupportedError
from treadle.ir.expr import GlobalVar
from treadle.ir.module import IRModule
from treadle.ir.transform import ModulePass, Pass, PassContext, PassInfo
from treadle.passes.peephole import extents
from treadle.relax import op
from treadle.relax.expr import Call, Expr, Tuple, TupleGetItem, Var
from treadle.relax.functor import Mutator
from treadle.relax.op.core import CallTIR
from treadle.relax.op.definition import operator_of
from treadle.relax.struct_info import StructInfo, TensorStructInfo, TupleStructInfo

_NAME = "operator_name"
_ForEachOperand = Mapping[str, Sequence[Any] | None]


class _Layout(NamedTuple):
    """Of one of a replacement's operands. With no map, it is the original's."""

    index_map: tir.IndexMap | None
    separators: Sequence[int] | None
    input_separators: Sequence[int] | None


def AlterOpImpl(
    op_impl_map: Mapping[str, tir.PrimFunc],
    op_buffer_transforms: _ForEachOperand,
    op_buffer_axis_separators: _ForEachOperand | None = None,
    op_buffer_input_axis_separators: _ForEachOperand | None = None,
) -> Pass:
    """Call `op_impl_map[name]` in place of each kernel whose attribute `operator_name` is `name`.

    The transforms are index maps for its inputs and then its outputs. Each input is brought into
    its layout, and each output back.
    """
    tables = op_buffer_transforms, op_buffer_axis_separators, op_buffer_input_axis_separators

    def layouts(name: str, count: int) -> list[_Layout]:
        columns = [(table or {}).get(name) or [None] * count for table in tables]
        if any(len(column) != count for column in columns):
            raise BadValueError(
                f"{name} has {count} operands, so it needs as many layouts, or none"
            )
        return [_Layout(_index_map(given), *rest) for given, *rest in zip(*columns, strict=True)]

    def run(mod: IRModule, ctx: PassContext) -> IRModule:
        class Replacer(Mutator):
            def rewrite(self, value: Expr, var: Var) -> Expr:
                match value:
                    case Call(args=[GlobalVar() as old, Tuple(fields=inputs), *sizes]) if (
                        name := mod[old].attrs.get(_NAME)
                    ) in op_impl_map:
                        if type(operator_of(value)) is not CallTIR:
                            raise UnsupportedError(f"{name} is replaced only in a plain call_tir")
                        kernel = op_impl_map[name].without_attr("global_symbol")
                        hint = f"{name.replace('.', '_')}_replacement"
                        new = self.builder.add_func(kernel.with_attr(_NAME, name), hint)
                        return self._call(name, new, inputs, value.struct_info, *sizes)
                return value

            def _call(
                self, name: str, kernel: Expr, inputs: Sequence[Expr], info: StructInfo, *sizes: Any
            ) -> Expr:
                outputs = info.fields if isinstance(info, TupleStructInfo) else [info]
                every = layouts(name, len(inputs) + len(outputs))
                own = every[len(inputs) :]
                operands = list(map(_moved, inputs, every))
                call = op.call_tir(kernel, operands, list(map(_mapped, outputs, own)), *sizes)
                if not any(layout.index_map for layout in own):
                    return call
                if not isinstance(info, TupleStructInfo):
                    return self._restored(self.builder.emit(call), info, *own)
                whole = self.builder.emit(call)
                fields = (TupleGetItem(whole, k) for k in range(len(outputs)))
                return Tuple(
                    list(map(self.builder.operand, map(self._restored, fields, outputs, own)))
                )

            def _restored(self, tensor: Expr, info: StructInfo, layout: _Layout) -> Expr:
                if layout.index_map is None:
                    return tensor
                shape = _shape(info)
                inverse, _ = layout.index_map.with_dtype("int64").non_surjective_inverse(shape)
                padded = self.builder.normalize(_moved(tensor, layout._replace(index_map=inverse)))
                if same_extents(extents(padded), shape):
                    return padded
                return op.strided_slice(padded, [*range(len(shape))], [0] * len(shape), shape)

        return Replacer(mod).visit_module()

    return ModulePass(run, PassInfo(0, "AlterOpImpl"))


def _index_map(given: Any) -> tir.IndexMap | None:
    """A map may come with its separators, which the other tables give too."""
    given = given[0] if isinstance(given, tuple) else given
    return given if isinstance(given, tir.IndexMap | None) else tir.IndexMap.from_func(given)


def _shape(info: StructInfo) -> list[tir.PrimExpr]:
    if not isinstance(info, TensorStructInfo) or info.extents is None:
        raise BadValueError(f"only a tensor of known extents can change its layout, not {info}")
    return list(info.extents)


def _mapped(info: Any, layout: _Layout) -> Any:
    if layout.index_map is None:
        return info
    return TensorStructInfo(layout.index_map.map_shape(_shape(info)), info.dtype, info.vdevice)


def _moved(tensor: Expr, layout: _Layout) -> Expr:
    if (given := layout.index_map) is None:
        return tensor
    own = tir.substitute(given, {index: index.renamed() for index in given.initial_indices})
    return op.layout_transform(tensor, own, None, layout.separators, layout.input_separators)
