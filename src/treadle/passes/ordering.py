"""The order that the bindings of a dataflow block must keep, and others that they may take."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence

from treadle import tir
from treadle.ir.module import IRModule
from treadle.ir.transform import FunctionPass, Pass, PassContext, PassInfo
from treadle.passes.aliases import may_write
from treadle.relax.expr import Binding, BindingBlock, DataflowBlock, Function, MatchCast, Var
from treadle.relax.functor import Mutator
from treadle.relax.sizes import definable_sizes
from treadle.relax.usage import defined_sizes, free_sizes, free_vars, uses
from treadle.te.topi.options import require_option

_ORDERS = ("depth-first", "breadth-first")
_DIRECTIONS = ("from-inputs", "from-outputs")


def prerequisites(bindings: Sequence[Binding]) -> dict[Var, list[Var]]:
    """For each binding, the variables that must be defined before it.

    Those are its operands, and the casts that define its sizes. Nothing passes an in-place call.
    """
    needs: dict[Var, list[Var]] = {}
    casts: dict[tir.Var, Var] = {}
    overwriter: list[Var] = []
    since: list[Var] = []
    for binding in bindings:
        sizes = [*free_sizes(binding), *defined_sizes(binding)] if casts else []
        before = [*free_vars(binding), *(casts[n] for n in sizes if n in casts), *overwriter]
        if may_write(binding.value):
            before, overwriter, since = before + since, [binding.var], []
        else:
            since.append(binding.var)
        needs[binding.var] = list(dict.fromkeys(before))
        for size in definable_sizes(binding.struct_info) if isinstance(binding, MatchCast) else ():
            casts.setdefault(size, binding.var)
    return needs


def TopologicalSort(order: str = "depth-first", direction: str = "from-inputs") -> Pass:
    """Reorder each dataflow block by a search of its graph. Ties keep the order that they had."""
    require_option("order", order, _ORDERS)
    require_option("direction", direction, _DIRECTIONS)

    def sort(func: Function, mod: IRModule, ctx: PassContext) -> Function:
        sorter = _Sorter(func, order == "depth-first", direction == "from-inputs")
        return sorter.visit_function(func)

    return FunctionPass(Function, sort, PassInfo(0, "TopologicalSort"))


class _Sorter(Mutator):
    def __init__(self, func: Function, is_depth_first: bool, is_forward: bool) -> None:
        super().__init__()
        self.is_depth_first, self.is_forward = is_depth_first, is_forward
        in_turn = func.params if is_forward else uses(func)
        self.rank = {var: position for position, var in enumerate(in_turn)}
        """Where a search starts: at parameters in their order, or at outputs in that of use."""

    def visit_block(self, block: BindingBlock) -> BindingBlock:
        block = super().visit_block(block)
        if not isinstance(block, DataflowBlock):
            return block
        needs = prerequisites(block.bindings)
        if self.is_forward:
            users = defaultdict(list)
            for var, earlier in needs.items():
                for other in earlier:
                    users[other].append(var)
            order = list(
                self._search({var: users[var] for var in [*needs, *users]}, len(self.rank))
            )
        else:
            backward = {var: earlier[::-1] for var, earlier in needs.items()}
            order = list(self._search(backward, -1))[::-1]
        by_var = {binding.var: binding for binding in block.bindings}
        return block.replace(bindings=[by_var[var] for var in order if var in by_var])

    def _search(self, edges: Mapping[Var, Sequence[Var]], unranked: int) -> Iterator[Var]:
        """Each variable, once all that have an edge to it have come."""
        waits = dict.fromkeys(edges, 0)
        for var in (var for targets in edges.values() for var in targets):
            waits[var] = waits.get(var, 0) + 1
        starts = [var for var, count in waits.items() if not count]
        starts.sort(key=lambda var: self.rank.get(var, unranked))
        frontier = deque(starts if self.is_forward else reversed(starts))
        while frontier:
            yield (var := frontier.popleft())
            ready = []
            for target in edges.get(var, ()):
                waits[target] -= 1
                ready += [] if waits[target] else [target]
            if self.is_depth_first:
                frontier.extendleft(reversed(ready))
            else:
                frontier.extend(ready)
