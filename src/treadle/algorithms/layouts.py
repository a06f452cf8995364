"""Puts the channels of images last, where a vector of them is contiguous.

Each convolution is wrapped in two permutations. The one that follows it sinks through whatever can
work in either layout, until it meets the next convolution's and the two cancel.
"""

from __future__ import annotations

from functools import partial

from treadle.algorithms.channels_first import final_images, is_faster_in_place, mixes_an_input
from treadle.algorithms.transposed import as_convolution
from treadle.arith.facts import same_extents
from treadle.dtype import FLOAT32
from treadle.ir.module import IRModule
from treadle.ir.node import NODE_TYPES
from treadle.ir.transform import FunctionPass, Pass, PassContext, PassInfo
from treadle.kernels.definition import known
from treadle.passes.peephole import VIEW, Graph, dtype_of, extents, swept
from treadle.passes.rules import identities
from treadle.relax import op
from treadle.relax.expr import Call, Expr, Function, Id, ShapeExpr, Tuple, Var
from treadle.relax.op.arrangement import Arrangement, Rearranged, following
from treadle.relax.op.definition import Operator, OpPatternKind, operator_of
from treadle.relax.op.manipulate import PermuteDims
from treadle.relax.op.nn.convolution import Conv, Convolving, ConvTranspose
from treadle.relax.op.nn.pooling import Pool
from treadle.relax.struct_info import TensorStructInfo
from treadle.target import Cpu


def ChannelsLast(cpu: Cpu | None = None) -> Pass:
    """For a `cpu`, a short convolution that nothing else wants channels-last may stay as it is.

    So may a transposed one that is first rewritten as a convolution.
    """
    flipping = [(name, as_convolution) for name in operator_names(ConvTranspose) if cpu]
    followers = filter(_follows, NODE_TYPES.values())
    sinking = [(cls.type_key.removeprefix("relax."), _sink) for cls in followers]

    def apply(func: Function, mod: IRModule, ctx: PassContext) -> Function:
        lead = partial(_convolution, cpu, final_images(func))
        leading = [(name, lead) for name in operator_names(Convolving)]
        views = [(VIEW, _regrouped_pixels)]
        return swept(func, identities.RULES, flipping, leading, sinking, views)

    return FunctionPass(Function, apply, PassInfo(1, "ChannelsLast"))


def operator_names(base: type | tuple[type, ...]) -> list[str]:
    """The operators of a family, as rules name them."""
    return [key.removeprefix("relax.") for key, cls in NODE_TYPES.items() if issubclass(cls, base)]


def _follows(cls: type) -> bool:
    """Whether an operator has a layout rule, and is as fast in one layout as in the other."""
    if not issubclass(cls, Operator) or cls.rearranged is Operator.rearranged or cls is PermuteDims:
        return False
    return cls.fusion <= OpPatternKind.COMM_REDUCE or issubclass(cls, Pool)


def _channels_last(rank: int) -> Arrangement:
    return Arrangement.permuted([0, *range(2, rank), 1])


def _is_stored(graph: Graph, value: Expr, stored: Arrangement) -> bool:
    """Whether `value` only restores the order of tensors that are stored so."""
    if isinstance(value, Tuple):
        return all(_is_stored(graph, field, stored) for field in value.fields)
    permute = graph.producer(value, "permute_dims")
    return permute is not None and identities.permutation(permute) == _inverse(stored)


def _inverse(stored: Arrangement) -> list[int]:
    return list(map(stored.position, range(stored.rank)))


def _has_channels_first(operator: Operator) -> bool:
    layouts = {operator[name] for name in operator.layout_attributes if name != "kernel_layout"}
    return len(layouts) < 2 and all(x.startswith("NC") and x.isalpha() for x in layouts)


def _convolution(cpu: Cpu | None, final: set[Id], graph: Graph, call: Call) -> Expr | None:
    conv = operator_of(call)
    assert isinstance(conv, Convolving)
    stored = _channels_last(conv.rank + 2)
    if not _has_channels_first(conv):
        return None
    if _is_depthwise(conv, call):  # it is fast in either layout, so it follows and does not lead
        is_multiplied = not same_extents(extents(call)[1:2], extents(call.args[0])[1:2])
        if is_multiplied or not _is_stored(graph, call.args[0], stored):
            return None  # with a multiplier, a vector of channels would have to be gathered
    if not _is_stored(graph, data := call.args[0], stored):
        is_final = isinstance(data, Var) and data.vid in final
        if cpu and is_final and is_faster_in_place(conv, call, cpu.lanes(FLOAT32)):
            return None
        if isinstance(conv, Conv) and mixes_an_input(conv, call):
            return None
    plan = following(call, 0, stored)
    return _moved(graph, call, plan) if plan else None


def _is_depthwise(conv: Convolving, call: Call) -> bool:
    return isinstance(conv, Conv) and known(extents(call.args[0])[1]) == conv.groups > 1


def _sink(graph: Graph, call: Call) -> Expr | None:
    operator = operator_of(call)
    assert operator is not None
    if not isinstance(call.struct_info, TensorStructInfo) or not _has_channels_first(operator):
        return None
    for position, operand in enumerate(call.args):
        first = operand.fields[0] if isinstance(operand, Tuple) and operand.fields else operand
        if (rank := getattr(first.struct_info, "ndim", 0)) < 3:
            continue
        stored = _channels_last(rank)
        if _is_stored(graph, operand, stored) and (plan := following(call, position, stored)):
            # The permutation of another operand is free only where it fuses with the work.
            pairs = zip(call.args, plan.operands, strict=False)
            is_free = all(_is_stored(graph, x, wanted) for x, wanted in pairs if wanted)
            # With three axes a permutation is its own inverse, so the one that another operand
            # gains would sink in turn, for ever, unless only the first may lead.
            may_lead = rank > 3 or position == 0
            if is_free or (may_lead and operator.fusion <= OpPatternKind.BROADCAST):
                return _moved(graph, call, plan)
    return None


def _regrouped_pixels(graph: Graph, call: Call) -> Expr | None:
    """A view that keeps the batch and the channels, as between an image and its row of patches."""
    source, shape = call.args[0], extents(call)
    rank = len(extents(source))
    if min(rank, len(shape)) < 3 or not same_extents(shape[:2], extents(source)[:2]):
        return None
    if dtype_of(source) != dtype_of(call) or not _is_stored(graph, source, _channels_last(rank)):
        return None
    image = op.permute_dims(source, _channels_last(rank).order)
    regrouped = identities.reshaped(image, [shape[0], *shape[2:], shape[1]])
    return op.permute_dims(regrouped, _inverse(_channels_last(len(shape))))


def _moved(graph: Graph, call: Call, plan: Rearranged) -> Expr:
    args = [plan.replaced.get(position, operand) for position, operand in enumerate(call.args)]
    for position, stored in enumerate(plan.operands):
        if stored is not None and not stored.is_plain:
            args[position] = _permuted(graph, args[position], stored)
    value = plan.operator(*args)
    assert isinstance(plan.result, Arrangement)
    return value if plan.result.is_plain else op.permute_dims(value, _inverse(plan.result))


def _permuted(graph: Graph, operand: Expr, stored: Arrangement) -> Expr:
    if isinstance(operand, Tuple):
        return Tuple([graph.bound(_permuted(graph, field, stored)) for field in operand.fields])
    shape = extents(operand)
    if len(shape) < stored.rank:
        operand = op.reshape(operand, ShapeExpr([*[1] * (stored.rank - len(shape)), *shape]))
    return op.permute_dims(operand, stored.order)
