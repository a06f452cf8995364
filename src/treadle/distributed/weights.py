"""Annotates the weights and inputs whose names match a user's patterns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase

from treadle.errors import BadKeyError, BadValueError
from treadle.ir.span import SourceName, Span, source_names
from treadle.relax.distributed import DeviceMesh, DTensorStructInfo, Placement
from treadle.relax.expr import BindingBlock, Call, Constant, Expr, Function, SeqExpr, Var
from treadle.relax.functor import Mutator, rewrite_bindings
from treadle.relax.op.distributed import annotate_sharding
from treadle.relax.op.manipulate import PermuteDims
from treadle.relax.struct_info import TensorStructInfo
from treadle.relax.usage import parts
from treadle.runtime.tensor import Tensor
from treadle.te.topi.transform import permutation

_TRANSPOSED = ".T"
"""A weight whose name ends so also goes by the rest of it, with its axes the other way round."""


def annotated_by_name(
    func: Function, mesh: DeviceMesh, patterns: Mapping[str, Placement]
) -> Function:
    """Where several patterns match, the first decides."""
    inputs = func.attrs.get("input_names") or [param.name_hint for param in func.params]
    names: dict[Expr, str] = dict(zip(func.params, inputs, strict=True))
    constants = (part for part in parts(func) if isinstance(part, Constant))
    names |= {constant: name for constant in constants for name in source_names(constant.span)}
    placements, unused = {}, dict.fromkeys(patterns)
    for tensor, name in names.items():
        if isinstance(info := tensor.struct_info, TensorStructInfo):
            for pattern in (x for x in patterns if _matches(name, x)):
                unused.pop(pattern, None)
                if tensor not in placements:
                    placements[tensor] = _fitted(patterns[pattern], mesh, info, name, pattern)
    for pattern in unused:
        near = get_close_matches(pattern, list(names.values()), 5, 0)
        raise BadKeyError(f"the pattern {pattern!r} matches no weight; the nearest are {near}")
    return _Annotator(mesh, placements).visit_function(func)


def with_transposed_weights(func: Function) -> Function:
    """Transpose named matrices ahead of the folding of constants, which would lose their names."""

    def transposed(value: Expr, mutator: Mutator) -> Expr:
        if not (isinstance(value, Call) and isinstance(value.attrs, PermuteDims)):
            return value
        [weight], names = value.args, source_names(value.args[0].span)
        if not (isinstance(weight, Constant) and names):
            return value
        if permutation(value.attrs.axes, weight.data.array.ndim) != [1, 0]:
            return value
        span = Span(SourceName(names[0] + _TRANSPOSED))
        return Constant(Tensor(weight.data.array.T.copy()), span=span)

    return rewrite_bindings(func, transposed)


def _matches(name: str, pattern: str) -> bool:
    spellings = name, name.removesuffix(_TRANSPOSED)
    return any(spelling == pattern or fnmatchcase(spelling, pattern) for spelling in spellings)


def _fitted(
    placement: Placement, mesh: DeviceMesh, info: TensorStructInfo, name: str, pattern: str
) -> Placement:
    is_transposed = name.endswith(_TRANSPOSED) and not pattern.endswith(_TRANSPOSED)
    try:
        if is_transposed and info.ndim == 2:
            specs = placement.dim_specs
            placement = Placement(
                [x.replace(axis=1 - x.axis) if x.axis in (0, 1) else x for x in specs]
            )
        return DTensorStructInfo(info, mesh, placement).placement
    except BadValueError as error:
        raise BadValueError(f"{name}, which {pattern!r} matches: {error}") from None


class _Annotator(Mutator):
    """What only a branch or a local function uses stays whole, as those run on every rank."""

    def __init__(self, mesh: DeviceMesh, placements: Mapping[Expr, Placement]) -> None:
        super().__init__()
        self._mesh, self._placements, self._depth = mesh, placements, 0
        self._annotated: dict[Expr, Var] = {}

    def visit_body(self, body: SeqExpr, params: Sequence[Var] = ()) -> SeqExpr:
        self._depth += 1
        visited = super().visit_body(body, params)
        self._depth -= 1
        return visited

    def visit_block(self, block: BindingBlock) -> BindingBlock:
        self._annotated = {}
        visited = super().visit_block(block)
        self._annotated = {}
        return visited

    def visit_expr(self, expr: Expr) -> Expr:
        if self._depth > 1 or expr not in self._placements:
            return super().visit_expr(expr)
        if expr not in self._annotated:
            call = annotate_sharding(expr, self._mesh, self._placements[expr])
            self._annotated[expr] = self.builder.emit(call)
        return self._annotated[expr]
