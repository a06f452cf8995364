"""Computes at compile time whatever depends only on constants.

The foldable calls of a function are lowered as any others are, and run together as one module.
Only the values that the rest of the function reads become constants.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

from treadle import tir
from treadle.errors import UnsupportedError
from treadle.ir.module import IRModule
from treadle.ir.transform import FunctionPass, Pass, PassContext, PassInfo
from treadle.passes.aliases import may_write, mutable_values
from treadle.passes.dead_code import keep_reachable
from treadle.passes.evaluate import evaluate
from treadle.passes.kernel_calls import KernelCall
from treadle.passes.legalize_ops import LegalizeOps, uses_own_lowering
from treadle.passes.shared_kernels import SharedKernels
from treadle.relax.expr import (
    Binding,
    Call,
    Constant,
    Expr,
    Function,
    MatchCast,
    ShapeExpr,
    Tuple,
    TupleGetItem,
    Var,
)
from treadle.relax.functor import Mutator
from treadle.relax.op.definition import OpPatternKind, operator_of
from treadle.relax.op.qdq import QuantizationRange, Widening
from treadle.relax.sizes import leaves, used_sizes
from treadle.relax.struct_info import StructInfo, TensorStructInfo, TupleStructInfo
from treadle.relax.usage import UseDef, bindings, parts, uses
from treadle.runtime import host
from treadle.runtime.tensor import Tensor
from treadle.te.topi.shapes import constants

_SMALL = 4096
"""A result of up to this many elements is always worth storing."""
_INFLATION = 16
"""A larger one is not, if it has this many times the elements of the constants it is made from."""
_LARGE = 1 << 24
"""Past this many elements, a result that dwarfs all the constants is left to run time."""
_MOST_PRODUCTS = 1 << 30
"""So is a contraction of more multiplications than this: folding runs with no schedule."""
_SHARE = 1 << 20
"""This many elements are worth another thread."""
_MOST_THREADS = 4
"""Each computes for itself whatever its values are made from."""


def FoldConstant() -> Pass:
    """Fold the `call_tir`s, and in dataflow blocks the operators, whose operands are constant."""
    return FunctionPass(Function, _fold, PassInfo(0, "FoldConstant"))


def FoldQuantizedWeights() -> Pass:
    """Fold again where there are quantised operands, whose integers a rule may have cut or moved.

    Only a constant is packed for a quantised kernel.
    """

    def fold(func: Function, mod: IRModule, ctx: PassContext) -> Function:
        is_quantized = any(isinstance(operator_of(x.value), Widening) for x in bindings(func))
        return _fold(func, mod, ctx) if is_quantized else func

    return FunctionPass(Function, fold, PassInfo(0, "FoldQuantizedWeights"))


def _fold(func: Function, mod: IRModule, ctx: PassContext) -> Function:
    while True:
        finder = _Finder(mod, mutable_values(func))
        func = finder.visit_function(func)
        if not finder.deferred:
            return func
        try:
            func = _materialised(func, finder, mod)
        except UnsupportedError:
            return func  # a kernel that is written for another device, say
        if not finder.awaits_shape:
            return func


class _Finder(Mutator):
    """Folds what needs no kernel, and lists the other bindings that can be folded."""

    def __init__(self, mod: IRModule, mutable: set[Var]) -> None:
        super().__init__()
        self.mod, self.mutable = mod, mutable
        self.deferred: dict[Var, Expr] = {}
        self.information: dict[Expr, int] = {}
        """For each deferred value, how many elements it takes to recompute it cheaply."""
        self._given = 0
        """How many elements of constants the foldable bindings have read so far."""
        self.awaits_shape = False

    def visit_binding(self, binding: Binding) -> None:
        if isinstance(binding, MatchCast) or binding.var in self.mutable:
            return super().visit_binding(binding)
        value = self.builder.normalize(self.visit_expr(binding.value))
        if (literal := self._literal(value)) is not None:
            self.remap[binding.var] = literal
            return None
        var = self.rebind(binding, value)
        if self._is_foldable(value) and self._is_affordable(value):
            self.deferred[var] = value
            size = _elements(value.struct_info)
            sources = (self._information(part) for part in parts(value))
            is_cheap = _fusion(value) <= OpPatternKind.INJECTIVE
            self.information[var] = min(size, sum(sources)) if is_cheap else size
        return None

    def _is_affordable(self, value: Expr) -> bool:
        """Whether the memory and time are in proportion to the constants that were given."""
        operands = [part for part in parts(value) if isinstance(part, Constant | Var)]
        sizes, size = [_elements(x.struct_info) for x in operands], _elements(value.struct_info)
        self._given += sum(x.data.array.size for x in operands if isinstance(x, Constant))
        contracts = _fusion(value) == OpPatternKind.OUT_ELEMWISE_FUSABLE and len(sizes) > 1
        # For an m×k and a k×n matrix, this is m·k·n.
        products = math.isqrt(size * sizes[0] * sizes[1]) if contracts else 0
        return products <= _MOST_PRODUCTS and size <= max(_LARGE, _INFLATION * self._given)

    def _information(self, part: object) -> int:
        if isinstance(part, Constant):
            return part.data.array.size
        return self.information[part] if isinstance(part, Var) else 0

    def _literal(self, value: Expr) -> Expr | None:
        """What can stand for `value` at once, with nothing compiled."""
        if isinstance(value, TupleGetItem):
            whole = self.lookup(value.tuple_value)
            value = whole.fields[value.index] if isinstance(whole, Tuple) else value
        if all(isinstance(part, Constant | Tuple) for part in parts(value)):
            return value
        operator = operator_of(value)
        if not (isinstance(value, Call) and operator is not None and value.args):
            return None
        source, info = value.args[0], value.struct_info
        if operator.op.name == "relax.tensor_to_shape":
            self.awaits_shape |= source in self.deferred
            return ShapeExpr(source.data.array.tolist()) if isinstance(source, Constant) else None
        if operator.is_view and isinstance(source, Constant) and self._is_foldable(value):
            assert isinstance(info, TensorStructInfo)
            elements = source.data.array.reshape(-1).view(info.dtype.numpy)
            return Constant(Tensor(elements.reshape(_static_shape(info))), span=source.span)
        return None

    def _is_foldable(self, value: Expr) -> bool:
        if not isinstance(value, Call | Tuple | TupleGetItem | Var) or may_write(value):
            return False
        if any(operand not in self.deferred for operand in uses(value)):
            return False
        if any(_static_shape(leaf) is None for leaf in leaves(value.struct_info)):
            return False
        if not isinstance(value, Call):
            return True
        if KernelCall.of(value, self.mod):
            return not used_sizes(*(arg.struct_info for arg in value.args[1:]))
        operator = operator_of(value)
        return (
            operator is not None
            and operator.is_pure
            and not _widens_weights(value)
            and self.builder.current_block_is_dataflow()
            and (uses_own_lowering(value) or isinstance(operator, QuantizationRange))
            and not used_sizes(*(arg.struct_info for arg in value.args))
        )


def _widens_weights(call: Call) -> bool:
    source = call.args[0].struct_info if isinstance(operator_of(call), Widening) else None
    return isinstance(source, TensorStructInfo) and source.ndim > 1 and source.dtype.bits <= 8


def _static_shape(info: StructInfo) -> list[int] | None:
    """The extents of a tensor on the host, if they are numbers and its dtype is known."""
    if not isinstance(info, TensorStructInfo) or info.extents is None:
        return None
    return constants(info.extents) if info.dtype and info.vdevice is None else None


def _elements(info: StructInfo) -> int:
    return sum(math.prod(_static_shape(leaf) or ()) for leaf in leaves(info))


def _fusion(value: Expr) -> OpPatternKind:
    operator = operator_of(value)
    return OpPatternKind.OPAQUE if operator is None else operator.fusion


def _materialised(func: Function, finder: _Finder, mod: IRModule) -> Function:
    """`func` with constants in place of the deferred values that the rest of it reads."""
    flow = UseDef.of(func)
    dropped: set[Var] = set()
    wanted: list[Var] = []
    for var in reversed(finder.deferred):
        readers = [flow.values[user] for user in flow.users[var] if user not in dropped]
        is_output = var in flow.outputs
        is_inflated = _elements(var.struct_info) > max(_SMALL, _INFLATION * finder.information[var])
        fuses = all(_fusion(reader) <= OpPatternKind.COMM_REDUCE for reader in readers)
        if readers and is_inflated and fuses and not is_output:
            continue
        dropped.add(var)
        if readers or is_output:
            wanted.append(var)

    class Replacer(Mutator):
        def visit_binding(self, binding: Binding) -> None:
            if binding.var not in dropped:
                super().visit_binding(binding)

    replacer = Replacer()
    if wanted:
        shares = _shares(wanted)
        tensors = iter(evaluate(_program(finder.deferred, shares, mod), list(shares)))
        for var in chain(*shares.values()):
            replacer.remap[var] = _constant(var.struct_info, tensors)
    return replacer.visit_function(func)


def _shares(wanted: Sequence[Var]) -> dict[str, list[Var]]:
    """The values that each thread computes, by the name of its function."""
    sizes = {var: _elements(var.struct_info) for var in wanted}
    count = min(host.usable_cores(), _MOST_THREADS, len(wanted), 1 + sum(sizes.values()) // _SHARE)
    ranked = sorted(wanted, key=sizes.__getitem__)
    return {f"fold.{turn}": ranked[turn::count] for turn in range(count)}


def _constant(info: StructInfo, tensors: Iterator[Tensor]) -> Expr:
    if isinstance(info, TupleStructInfo):
        return Tuple([_constant(field, tensors) for field in info.fields])
    return Constant(next(tensors))


def _tensors(value: Expr) -> list[Expr]:
    if not isinstance(info := value.struct_info, TupleStructInfo):
        return [value]
    return [leaf for i in range(len(info.fields)) for leaf in _tensors(TupleGetItem(value, i))]


def _program(
    deferred: dict[Var, Expr], shares: Mapping[str, Sequence[Var]], mod: IRModule
) -> IRModule:
    """A module with a function for each share, which returns its tensors as one flat tuple."""
    kernels = {v: f for v, f in mod.functions.items() if isinstance(f, tir.PrimFunc)}
    copier = Mutator(IRModule(kernels))
    builder, shared, entries = copier.builder, SharedKernels(copier.builder), []
    for name, wanted in shares.items():
        with builder.function(name, []):
            with builder.dataflow():
                for var in _needed(deferred, wanted):
                    value = shared.lowered(copier.visit_expr(deferred[var]))
                    copier.remap[var] = builder.emit(value)
                tensors = [leaf for var in wanted for leaf in _tensors(copier.remap[var])]
                result = builder.emit_output(Tuple(tensors))
            entries.append(builder.emit_func_output(result))
    return LegalizeOps(keep_views=True)(keep_reachable(builder.finalize(), entries))


def _needed(deferred: dict[Var, Expr], wanted: Sequence[Var]) -> list[Var]:
    """Some values, and those that they are made from, in the order of their bindings."""
    needed = set(wanted)
    for var, value in reversed(deferred.items()):
        if var in needed:
            needed.update(uses(value))
    return [var for var in deferred if var in needed]
