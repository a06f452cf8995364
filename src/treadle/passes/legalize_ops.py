"""Replaces each call of an operator by a call of the kernel that its lowering gives."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from treadle import tir
from treadle.arith import Facts
from treadle.errors import BadTypeError, CheckError, Error
from treadle.ir.expr import GlobalVar, Op, register_op_attr
from treadle.ir.module import IRModule
from treadle.ir.node import Node
from treadle.ir.structural import StructuralKey
from treadle.ir.transform import ModulePass, Pass, PassContext, PassInfo
from treadle.ir.traversal import find, rewrite, walk
from treadle.passes.extents import ExtentNamer, spelled_out
from treadle.passes.kernel_calls import has_extents
from treadle.relax.block_builder import BlockBuilder
from treadle.relax.expr import (
    Call,
    Constant,
    DataTypeImm,
    Expr,
    ExternFunc,
    SeqExpr,
    ShapeExpr,
    StringImm,
    Tuple,
    Var,
)
from treadle.relax.functor import Mutator
from treadle.relax.op.core import call_pure_packed, call_tir
from treadle.relax.op.definition import Operator, OpPatternKind, explained, operator_of
from treadle.relax.op.qdq import Scaling
from treadle.relax.sizes import leaves
from treadle.relax.struct_info import (
    StructInfo,
    TensorStructInfo,
    TupleStructInfo,
)
from treadle.relax.subtyping import FAIL_L0, base_check
from treadle.relax.te_call import TeCall

Legalization = Callable[[BlockBuilder, Call], Expr]


def LegalizeOps(
    customize_legalize_map: Mapping[str, Legalization] | None = None,
    skip_ops: Sequence[str] | None = None,
    enable_warning: bool = False,
    *,
    keep_views: bool = False,
    name_extents: bool = False,
) -> Pass:
    """Lower the calls whose operands and results have known extents, and leave the others.

    `customize_legalize_map` overrides, by name, the rule that an operator has. With `keep_views`,
    an operator that only reinterprets its operand's storage stays, for the back end to make free.
    With `name_extents`, a known rank is enough: a `match_cast` gives each extent a name.
    """

    def run(mod: IRModule, ctx: PassContext) -> IRModule:
        rules = {**(customize_legalize_map or {}), **dict.fromkeys(skip_ops or ())}
        return _Legalizer(mod, rules, keep_views, name_extents).visit_module()

    return ModulePass(run, PassInfo(0, "LegalizeOps"))


def ApplyUserLowerings() -> Pass:
    """Lower the operators whose rule a user has replaced, before any pass can rewrite them."""

    def is_replaced(op: Op) -> bool:
        rule = op.get_attr("FLegalize")
        is_ours = getattr(rule, "__module__", "").startswith("treadle.")
        return op.has_attr("definition") and rule is not None and not is_ours

    def run(mod: IRModule, ctx: PassContext) -> IRModule:
        names = Op.list_op_names()
        others = [name for name in names if not is_replaced(Op.get(name))]
        if len(others) == len(names):
            return mod
        return LegalizeOps(skip_ops=others, name_extents=True).run(mod, ctx)

    return ModulePass(run, PassInfo(0, "ApplyUserLowerings"))


def register_legalize(op_name: str, legal_func: Legalization | None = None) -> Any:
    """Set the rule by which `LegalizeOps` replaces an operator. This is also a decorator."""
    return register_op_attr(op_name, "FLegalize", legal_func)


def lower_call(builder: BlockBuilder, call: Call) -> Expr:
    """The `FLegalize` of each operator that defines `lower`."""
    return _Lowerer(builder).lower(call)


def uses_own_lowering(call: Call) -> bool:
    """Whether the call is of an operator that has a `lower`, and no other rule in its place."""
    rule = call.op.get_attr("FLegalize") if isinstance(call.op, Op) else None
    return rule is Operator.legalize


class _Legalizer(Mutator):
    def __init__(
        self,
        mod: IRModule,
        rules: Mapping[str, Legalization | None],
        keep_views: bool,
        name_extents: bool,
    ) -> None:
        super().__init__(mod)
        self.rules, self.keep_views = rules, keep_views
        self.namer = ExtentNamer(self.builder) if name_extents else None
        self.lowerer = _Lowerer(self.builder, derives_extents=name_extents)

    def visit_body(self, body: SeqExpr, params: Sequence[Var] = ()) -> SeqExpr:
        with nullcontext() if self.namer is None else self.namer.scope():
            return super().visit_body(body, params)

    def rewrite(self, value: Expr, var: Var) -> Expr:
        if not (isinstance(value, Call) and isinstance(op := value.op, Op)):
            return value
        rule = self.rules.get(op.name, op.get_attr("FLegalize"))
        if rule is None:
            return value
        if op.get_attr("RequiresArgumentShapes") in (None, True):
            value = value if self.namer is None else self.namer.named(value)
            if not has_extents(*(x.struct_info for x in value.args)):
                return value
        if rule is Operator.legalize:
            return value if self.keep_views and _is_sure_view(value) else self.lowerer.lower(value)

        # What the rule emits may hold operators too, so it is collected and then visited.
        self.builder.begin_scope()
        self.builder.begin_block(self.builder.current_block_is_dataflow())
        result = self.builder.normalize(rule(self.builder, value))
        emitted = self.builder.end_block()
        self.builder.end_scope()
        for binding in emitted.bindings:
            self.visit_binding(binding)
        result = self.builder.normalize(self.visit_expr(result))
        if not isinstance(result, Call) or result.op is op:
            return result
        if isinstance(result.op, ExternFunc) and op.get_attr("FPurity"):
            return call_pure_packed(result.op, *result.args, sinfo_args=result.sinfo_args)
        return self.rewrite(result, var)


def _is_sure_view(call: Call) -> bool:
    """Whether a call is of a view whose size is proved right. Another needs its kernel's check."""
    operator = operator_of(call)
    if operator is None or not operator.is_view:
        return False
    infos: list[Any] = [tensor.struct_info for tensor in (call, call.args[0])]
    if any(getattr(info, "extents", None) is None for info in infos):
        return False
    return Facts().equal(*(math.prod(x.extents) * max(x.dtype.itemsize, 1) for x in infos))


@dataclass(frozen=True)
class _Kernel:
    var: GlobalVar
    passed: Sequence[int]
    """Which of the call's operands, with tuples flattened, the kernel takes."""
    sizes: ShapeExpr | None
    result: StructInfo


class _Lowerer:
    """Lowers calls through their operators' definitions, equal ones once.

    With `derives_extents`, a lowering supplies those of a result whose rule left them unknown.
    """

    def __init__(self, builder: BlockBuilder, derives_extents: bool = False) -> None:
        self.builder, self.derives_extents = builder, derives_extents
        self.kernels: dict[StructuralKey, _Kernel] = {}

    def lower(self, call: Call) -> Expr:
        operator = operator_of(call)
        infos = [call.struct_info, *(arg.struct_info for arg in call.args)]
        if operator is None or not has_extents(*infos[1 if self.derives_extents else 0 :]):
            return call
        if any(isinstance(leaf, TensorStructInfo) and not leaf.dtype for leaf in leaves(*infos)):
            raise CheckError(
                f"To legalize R.{operator.op.name.removeprefix('relax.')}, each dtype must be "
                f"known, but it takes {infos[1:]} and gives {infos[0]}: use match_cast first"
            )
        args = [spelled_out(arg) for arg in call.args]
        operands = list(_flattened(args))
        known = [
            x if _is_literal(x, operator, call.struct_info) else x.struct_info for x in operands
        ]
        key = StructuralKey([call.op, call.attrs, len(args), infos, known])
        if (kernel := self.kernels.get(key)) is None:
            kernel = self.kernels[key] = self._trace(operator, args, operands, call.struct_info)
        passed = [operands[position] for position in kernel.passed]
        lowered = call_tir(kernel.var, passed, kernel.result, kernel.sizes)
        return lowered.replace(span=call.span)

    def _trace(
        self, operator: Operator, args: Sequence[Expr], operands: Sequence[Expr], result: StructInfo
    ) -> _Kernel:
        try:
            traced = _traced(operator, args)
        except Error as error:
            raise explained(error, operator, args) from None
        is_tuple = isinstance(result, TupleStructInfo) or len(traced.results) != 1
        computed = TupleStructInfo(traced.results) if is_tuple else traced.results[0]
        if computed != result and base_check(result, computed) is FAIL_L0:
            raise BadTypeError(f"{operator.op.name}: it lowers to {computed}, but infers {result}")
        result = result if has_extents(result) else computed
        taken = set(traced.operands)
        positions = [position for position, operand in enumerate(operands) if operand in taken]
        kernel, passed = traced.kernel, []
        for param, position in zip(kernel.params, positions, strict=False):
            operand = operands[position]
            is_scalar = isinstance(operand, Constant) and _is_literal(operand, operator, result)
            if is_scalar and (embedded := _with_scalar(kernel, param, operand)) is not None:
                kernel = embedded
            else:
                passed.append(position)
        name = operator.kernel_name or operator.op.name.rpartition(".")[2]
        device = getattr(next(leaves(result)), "vdevice", None)
        if device is not None and device.target is not None:
            kernel = kernel.with_attr("target", device.target)
            name += f"_{device.target.kind.name}"
        return _Kernel(self.builder.add_func(kernel, name), passed, traced.tir_vars, result)


def _traced(operator: Operator, args: Sequence[Expr]) -> TeCall:
    """The operator's lowering. Sizes in its attributes become the kernel's, as the operands' do."""
    bound = {i for index_map in find(tir.IndexMap, operator) for i in index_map.initial_indices}
    sizes = [size for size in tir.variables(operator) if size not in bound]

    def lower(own: Sequence[tir.Var], *operands: Any) -> Any:
        return tir.substitute(operator, dict(zip(sizes, own, strict=True))).lower(*operands)

    return TeCall(lower, [sizes, *args], {})


def _flattened(args: Sequence[Expr]) -> Iterator[Expr]:
    for arg in args:
        yield from _flattened(arg.fields) if isinstance(arg, Tuple) else [arg]


def _is_literal(operand: Expr, operator: Operator, result: StructInfo) -> bool:
    """Whether the operand's value, and not only its struct info, becomes part of the kernel."""
    if isinstance(operand, Constant):
        # Each quantised layer has scales of its own, and would otherwise have its own kernel too.
        if isinstance(operator, Scaling) or (
            operator.is_commutative and not getattr(result, "ndim", 1)
        ):
            return False
        # An integer might be an index, and stays data so that it is checked as such.
        is_value = operand.data.dtype.is_float or operator.fusion <= OpPatternKind.BROADCAST
        return is_value and not operand.data.shape
    return isinstance(operand, StringImm | DataTypeImm)


def _with_scalar(kernel: tir.PrimFunc, param: tir.Var, scalar: Any) -> tir.PrimFunc | None:
    """`kernel` with a constant in place of a parameter, unless it does more than load from it."""
    buffer = kernel.buffer_map[param]
    value = tir.const(scalar.data.array.item(), buffer.dtype)

    def embed(part: Node) -> Node | None:
        if isinstance(part, tir.Block):
            return part.replace(reads=[read for read in part.reads if read.buffer is not buffer])
        return value if isinstance(part, tir.BufferLoad) and part.buffer is buffer else None

    body = rewrite(kernel.body, embed)
    if any(part is buffer or part is buffer.data for part in walk(body)):
        return None
    buffers = {other: held for other, held in kernel.buffer_map.items() if other is not param}
    params = [other for other in kernel.params if other is not param]
    return kernel.replace(params=params, buffer_map=buffers, body=body)
