"""Reads some stages as a chain, with all their values in the variables of the first reduction."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from treadle import tir
from treadle.arith import Facts, Poly
from treadle.arith.facts import same_extents
from treadle.dtype import FLOAT32
from treadle.ir.node import Node
from treadle.ir.structural import StructuralKey
from treadle.ir.traversal import find, rewrite, walk
from treadle.kernels.definition import Axes, Definition, N, known, stride_of
from treadle.kernels.reductions.chain import Chain, Held, Reduction, Statistic, memory_order
from treadle.lowering.reductions import term_of
from treadle.tir import BufferLoad, BufferStore, PrimExpr, Var

_MOST_MAPS = 2
"""Stages with a value for every element are recomputed where they are read, so few are taken."""


def chain_of(stages: Sequence[Definition]) -> Chain | None:
    """Nothing but later ones may read the stages' results, apart from that of the last."""
    domain = next((stage for stage in stages if stage.is_reduction), None)
    if domain is None or not domain.reduced or not all(map(_is_plain, stages)):
        return None
    try:
        chain = _Reader(domain, stages).chain()
    except _MismatchError:
        return None
    strides = {stride_of(x, chain.order[-1]) for x in find(BufferLoad, *chain.values)}
    return chain if strides <= {Poly.of(0), Poly.of(1)} else None


class _MismatchError(Exception):
    """The stages are no chain."""


def _require(condition: object) -> None:
    if not condition:
        raise _MismatchError


def _is_plain(stage: Definition) -> bool:
    starts = (known(axis.domain.min) for axis in stage.block.iter_vars)
    return not stage.is_empty and all(start == 0 for start in starts)


def _extents(stage: Definition, axes: Sequence[Var]) -> list[PrimExpr]:
    return [stage.extents[var] for var in axes]


def _can_hold(chain: Chain, held: Held) -> bool:
    """A caller may let the result overwrite an input, so no other element may be read later."""
    later = [chain.store.value, *(x.value for x in chain.reductions if x.level >= held.level)]
    nodes = walk(*later, enter=lambda node: node is not held.value)
    loads = (x for x in nodes if isinstance(x, BufferLoad) and x is not held.value)
    is_read = any(len(memory_order(chain.domain, x)) == len(chain.order) for x in loads)
    return chain.stores_elements and not is_read


class _Reader:
    def __init__(self, domain: Definition, stages: Sequence[Definition]) -> None:
        self._domain, self._stages = domain, stages
        self._facts = Facts().within_loops((x.var, x.domain) for x in domain.block.iter_vars)
        self._maps: dict[tir.Buffer, Definition] = {}
        self._inlined: dict[StructuralKey, PrimExpr] = {}
        self._places: dict[tir.Buffer, tuple[Sequence[PrimExpr], Var]] = {}
        self._statistics: list[Statistic] = []

    def chain(self) -> Chain:
        *earlier, last = self._stages
        results = [stage.store.buffer.data for stage in self._stages]
        for position, stage in enumerate(self._stages):
            own = [] if stage.is_reduction else find(BufferLoad, stage.store)
            _require(
                all(x.buffer.data not in set(results[position:]) for x in [*stage.loads, *own])
            )
        _require(len(set(results)) == len(results))
        for stage in earlier:
            if self._is_statistic(stage):
                self._add_statistic(stage)
            else:
                _require(len(stage.spatial) > len(self._domain.spatial))
                self._maps[stage.store.buffer] = stage
        _require(len(self._maps) <= _MOST_MAPS)
        if self._is_statistic(last):
            self._add_statistic(last)
            indices, var = self._places[last.store.buffer]
            return self._assembled(BufferStore(last.store.buffer, var, indices))
        return self._assembled(self._resolved(last.at(self._point_of(last), last.store)))

    def _is_statistic(self, stage: Definition) -> bool:
        kept = _extents(self._domain, self._domain.spatial)
        return stage.is_reduction or same_extents(_extents(stage, stage.spatial), kept)

    def _paired(self, stage: Definition, own: list[Var], axes: list[Var]) -> dict[Var, PrimExpr]:
        _require(same_extents(_extents(stage, own), _extents(self._domain, axes)))
        return dict(zip(own, axes, strict=True))

    def _add_statistic(self, stage: Definition) -> None:
        point = self._paired(stage, stage.spatial, self._domain.spatial)
        buffer, init = stage.store.buffer, stage.block.init
        var = Var(buffer.name, buffer.dtype)
        if init is None:
            value = self._resolved(stage.at(point, stage.store.value))
            self._statistics.append(Statistic(var, value, self._level(value)))
        else:
            point |= self._paired(stage, stage.reduced, self._domain.reduced)
            term, dtype = term_of(stage.store), buffer.dtype
            if term is None or not isinstance(init, BufferStore):
                raise _MismatchError
            combine, value = type(stage.store.value), self._resolved(stage.at(point, term))
            assert issubclass(combine, tir.BinaryOpExpr)
            rounds = dtype.is_float and dtype.bits < FLOAT32.bits and combine in (tir.Add, tir.Mul)
            _require(isinstance(init.value, tir.IntImm | tir.FloatImm))
            _require(not rounds and not dtype.is_bool)
            self._statistics.append(Reduction(var, value, self._level(value), combine, init.value))
        self._places[buffer] = stage.at(point, stage.store).indices, var

    def _level(self, value: PrimExpr) -> int:
        used = set(tir.variables(value))
        levels = (x.level + isinstance(x, Reduction) for x in self._statistics if x.var in used)
        return max(levels, default=0)

    def _point_of(self, last: Definition) -> dict[Var, PrimExpr]:
        """A statistic's indices show which axes are kept. `i // n` keeps groups of n."""
        kept: dict[Var, Var] = {}
        grouped = set()
        for load in (x for x in last.loads if x.buffer in self._places):
            for index, axis in zip(load.indices, self._places[load.buffer][0], strict=True):
                var = index.a if isinstance(index, tir.FloorDiv) else index
                if isinstance(var, Var) and isinstance(axis, Var):
                    kept[var] = axis
                    grouped |= set() if var is index else {var}
        point: dict[Var, PrimExpr] = {}
        waiting, extents, taken = list(self._domain.reduced), self._domain.extents, []
        for var in last.spatial:
            digits = [kept[var]] if var in kept else []
            if var not in kept or var in grouped:
                _require(waiting)
                digits.append(waiting.pop(0))
            count = Axes(self._domain, digits).count
            _require(same_extents([last.extents[var]], [count]))
            point[var] = digits[0] * extents[digits[1]] + digits[1] if digits[1:] else digits[0]
            taken += digits
        _require(len(taken) == len(extents) == len(set(taken)))
        return point

    def _resolved(self, part: N) -> N:
        """With variables for the statistics that it loads, and values for the other stages."""

        def change(load: Node) -> Node | None:
            if not isinstance(load, BufferLoad):
                return None
            indices = list(map(self._facts.simplify, load.indices))
            if load.buffer in self._places:
                own, var = self._places[load.buffer]
                _require(all(map(self._facts.equal, indices, own)))
                return var
            if load.buffer in self._maps:
                return self._inline(self._maps[load.buffer], BufferLoad(load.buffer, indices))
            return None

        return rewrite(part, change)  # type: ignore[no-any-return]

    def _inline(self, stage: Definition, load: BufferLoad) -> PrimExpr:
        """The stage must be read at each point of the domain, once."""
        key = StructuralKey([load])
        if key not in self._inlined:
            pairs = zip(stage.store.indices, load.indices, strict=True)
            point = {own: at for own, at in pairs if isinstance(own, Var) and own in stage.extents}
            axes = [at for at in point.values() if isinstance(at, Var)]
            _require(len(axes) == len(point) and set(axes) == self._domain.extents.keys())
            value = stage.at(self._paired(stage, list(point), axes), stage.store.value)
            self._inlined[key] = self._resolved(value)
        return self._inlined[key]

    def _assembled(self, store: BufferStore) -> Chain:
        reductions = [x for x in self._statistics if isinstance(x, Reduction)]
        formulas = [x for x in self._statistics if not isinstance(x, Reduction)]
        levels = range(1 + max(x.level for x in reductions))
        passes = [[x for x in reductions if x.level == level] for level in levels]
        chain = Chain(self._domain, formulas, passes, store, self._source(reductions[0].value))
        held = [
            Held(value, x.level)
            for value in reversed(self._inlined.values())
            for x in sorted(reductions, key=lambda x: x.level)
            if value.dtype is store.buffer.dtype and any(part is value for part in walk(x.value))
        ]
        return replace(chain, held=held[0]) if held and _can_hold(chain, held[0]) else chain

    def _source(self, term: PrimExpr) -> BufferLoad:
        for load in find(BufferLoad, term):
            order = memory_order(self._domain, load)
            if len(order) == len(self._domain.extents) and stride_of(load, order[-1]) == Poly.of(1):
                return load
        raise _MismatchError
