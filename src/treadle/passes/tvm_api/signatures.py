"""Changes what private functions take and return, and their calls to match."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from treadle import tir
from treadle.ir.expr import GlobalVar
from treadle.ir.transform import Pass
from treadle.passes.call_sites import Change, Site, field_of, signature_pass, with_params
from treadle.relax.expr import (
    Call,
    Expr,
    Function,
    PrimValue,
    SeqExpr,
    Tuple,
    Var,
)
from treadle.relax.functor import Mutator
from treadle.relax.normalizer import Normalizer
from treadle.relax.sizes import definable_sizes, shape_variables
from treadle.relax.struct_info import ObjectStructInfo, PrimStructInfo, StructInfo, TupleStructInfo
from treadle.relax.subtyping import is_base_of, matched_sizes
from treadle.relax.usage import defined_sizes, free_sizes, uses


def _leaves(value: Expr, info: StructInfo) -> Iterator[Expr]:
    if not isinstance(info, TupleStructInfo):
        yield value
        return
    for index, field in enumerate(info.fields):
        yield from _leaves(field_of(value, index), field)


def ExpandTupleArguments() -> Pass:
    """Pass the fields of tuples, nested ones too, as parameters of their own."""

    def rebuilt(name: str, info: StructInfo) -> Expr:
        if not isinstance(info, TupleStructInfo):
            return Var(name, info)
        return Tuple([rebuilt(f"{name}_{i}", field) for i, field in enumerate(info.fields)])

    def expand(func: Function, sites: list[Site]) -> Change | None:
        tuples = [p for p in func.params if isinstance(p.struct_info, TupleStructInfo)]
        if not tuples:
            return None
        mutator = Mutator()
        mutator.remap = {param: rebuilt(param.name_hint, param.struct_info) for param in tuples}
        flat = with_params(func, [uses(mutator.visit_expr(param)) for param in func.params])

        def call(var: GlobalVar, args: Sequence[Expr]) -> Expr:
            pairs = zip(args, func.params, strict=True)
            return Call(var, [x for arg, p in pairs for x in _leaves(arg, p.struct_info)])

        return Change(mutator.visit_function(flat), call)

    return signature_pass("ExpandTupleArguments", expand)


def RemoveUnusedOutputs() -> Pass:
    """Return only the fields that some caller takes. A lone field is returned bare."""

    def trim(func: Function, sites: list[Site]) -> Change | None:
        result = func.ret_struct_info
        if not isinstance(result, TupleStructInfo) or any(site.fields is None for site in sites):
            return None
        kept = sorted({index for site in sites for index in site.fields or ()})
        if len(kept) == len(result.fields) or not is_base_of(result, func.body.struct_info):
            return None
        builder = Normalizer()
        builder.begin_block()
        fields = [field_of(func.body.body, index) for index in kept]
        trimmed = builder.operand(fields[0] if len(kept) == 1 else Tuple(fields))
        body = builder.normalize(SeqExpr([*func.body.blocks, builder.end_block()], trimmed))

        def call(var: GlobalVar, args: Sequence[Expr]) -> Expr:
            new = Call(var, args)
            taken = {old: new if len(kept) == 1 else new[i] for i, old in enumerate(kept)}
            whole = [taken.get(index, Tuple([])) for index in range(len(result.fields))]
            return Tuple(whole) if kept else new

        return Change(func.with_body(body, declared=ObjectStructInfo()), call)

    return signature_pass("RemoveUnusedOutputs", trim)


def RemoveUnusedParameters() -> Pass:
    """Drop unused parameters. The sizes that only they defined are passed as primitive values."""

    def trim(func: Function, sites: list[Site]) -> Change | None:
        signature = [param.struct_info for param in func.params]
        used = {*uses(func), *(var for info in signature for var in shape_variables(info))}
        if used.issuperset(func.params):
            return None
        kept = [position for position, param in enumerate(func.params) if param in used]
        trimmed = with_params(func, [[param] if param in used else [] for param in func.params])
        needed = {*free_sizes(trimmed), *defined_sizes(func.body)}
        needed -= set(definable_sizes(*(signature[position] for position in kept)))
        lost = [size for size in reversed(definable_sizes(*signature)) if size in needed]

        def sizes(args: Sequence[Expr]) -> dict[tir.Var, tir.PrimExpr]:
            return matched_sizes(signature, [arg.struct_info for arg in args])

        if any(not sizes(site.call.args).keys() >= set(lost) for site in sites):
            return None  # only the argument itself, at run time, tells a size

        def call(var: GlobalVar, args: Sequence[Expr]) -> Expr:
            values = [PrimValue(sizes(args)[size]) for size in lost]
            return Call(var, [*(args[position] for position in kept), *values])

        extra = [Var(f"param_{size.name}", PrimStructInfo(value=size)) for size in lost]
        return Change(trimmed.replace(params=[*trimmed.params, *extra]), call)

    return signature_pass("RemoveUnusedParameters", trim)
