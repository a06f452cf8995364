"""RNN, GRU and LSTM.

The inputs of every step are projected at once, by an ordinary matrix product. One kernel for each
direction then takes all the steps, with the sequences of a batch in parallel.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Literal

from treadle import te, tir
from treadle.dtype import INT64
from treadle.errors import BadValueError, UnsupportedError
from treadle.frontend.onnx.builder import Builder
from treadle.frontend.onnx.operators.activations import FORMULAS
from treadle.frontend.onnx.operators.elementwise import add
from treadle.frontend.onnx.operators.indexing import gather
from treadle.frontend.onnx.operators.products import matmul
from treadle.frontend.onnx.operators.sequences import stack
from treadle.frontend.onnx.operators.shapes import transpose
from treadle.frontend.onnx.operators.slicing import parts_of
from treadle.frontend.onnx.registry import converts
from treadle.frontend.onnx.values import Value, fixed
from treadle.te.procedure import Procedure
from treadle.te.topi.shapes import Index
from treadle.tir import PrimExpr
from treadle.tir.builtin import checked_index
from treadle.tir.ir_builder import BufferVar

_PANEL = 32
"""How many units' sums are kept in registers together."""
_LANES = 8

_Activation = Callable[[PrimExpr], PrimExpr]


@dataclass(frozen=True)
class _Step:
    """One step of one sequence, in the terms that the three kinds of cell are written in."""

    code: Procedure
    hidden: int
    state: Sequence[BufferVar]
    projected: Callable[[int, PrimExpr], PrimExpr]
    """For a gate and a unit, the input times its weights, plus their bias."""
    panels: te.Tensor
    """The recurrent weights, with their bias as a last row."""
    peepholes: te.Tensor | None

    @contextmanager
    def units(self) -> Iterator[PrimExpr]:
        code = self.code
        with (
            code.grid([-(-self.hidden // _LANES)]) as [chunk],
            code.for_range(0, tir.index(_LANES), "lane", kind="vectorize") as lane,
        ):
            unit = chunk * _LANES + lane
            with code.if_scope(unit < self.hidden) if self.hidden % _LANES else nullcontext():
                yield unit

    def vector(self, name: str) -> BufferVar:
        return self.code.allocate(self.panels.dtype, [self.panels.shape[1] * _PANEL], name)

    def recurrence(self, gate: int, vector: BufferVar) -> BufferVar:
        """A vector times a gate's recurrent weights, plus their bias."""
        code, result = self.code, self.vector("recurrence")

        def across() -> AbstractContextManager[tir.Var]:
            return code.for_range(0, tir.index(_PANEL), "lane", kind="vectorize")

        with code.grid([self.panels.shape[1]]) as [panel]:
            sums = code.allocate(self.panels.dtype, [tir.index(_PANEL)], "sums")
            with across() as lane:
                sums[lane] = self.panels(gate, panel, self.hidden, lane)
            with code.grid([self.hidden]) as [k], across() as lane:
                sums[lane] = sums[lane] + vector[k] * self.panels(gate, panel, k, lane)
            with across() as lane:
                result[panel * _PANEL + lane] = sums[lane]
        return result


@dataclass(frozen=True)
class _Cell:
    gates: int
    activations: Sequence[str]
    step: Callable[..., None]


def _clipped(x: PrimExpr, clip: float | None) -> PrimExpr:
    return x if clip is None else tir.op.minimum(tir.op.maximum(x, -clip), clip)


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[_Activation]:
    """Each takes the next alpha and the next beta, if it has such a parameter."""
    formulas = {name.lower(): formula for name, formula in FORMULAS.items()}
    left = {"alpha": list(alphas), "beta": list(betas)}
    bound = []
    for name in names:
        if name.lower() not in formulas:
            raise UnsupportedError(f"the activation {name!r} is not supported")
        formula = formulas[name.lower()]
        taken = [key for key in inspect.signature(formula).parameters if left.get(key)]
        bound.append(functools.partial(formula, **{key: left[key].pop(0) for key in taken}))
    return list(bound)


def _panels(weights: te.Tensor, bias: te.Tensor) -> te.Tensor:
    """From (gate, unit, source) to (gate, panel, source, lane), with the bias as a last source."""
    gates, hidden, _ = weights.shape

    def element(i: Index) -> PrimExpr:
        unit, zero = i[1] * _PANEL + i[3], tir.const(0, weights.dtype)
        value = tir.op.if_then_else(i[2] < hidden, weights(i[0], unit, i[2]), bias(i[0], unit))
        return tir.op.if_then_else(unit < hidden, value, zero)

    shape = [gates, tir.op.ceildiv(hidden, _PANEL), hidden + 1, tir.index(_PANEL)]
    return te.tabulate(shape, element, "panels")


def _recurrence(
    inputs: te.Tensor,
    panels: te.Tensor,
    lengths: te.Tensor,
    initial: Sequence[te.Tensor],
    peepholes: te.Tensor | None,
    is_reversed: bool,
    take_step: Callable[[_Step], None],
) -> list[te.Tensor]:
    """Every step's output, which is zero beyond a sequence's length, and then the last state."""
    (steps, batch, width), hidden = inputs.shape, initial[0].shape[1]
    [size], code = fixed([hidden], "the hidden size"), Procedure("recurrence")
    outputs = code.output([steps, batch, hidden], inputs.dtype)
    finals = [code.output([batch, hidden], inputs.dtype) for _ in initial]
    with code.grid([batch], steps * width * hidden) as [row], code.new_scope():
        length = code.let("length", checked_index(lengths(row), steps + 1, wrap=False))
        state = [code.allocate(inputs.dtype, [hidden], "state") for _ in initial]
        with code.grid([hidden]) as [unit]:
            for vector, first in zip(state, initial, strict=True):
                vector[unit] = first(row, unit)
        with code.grid([length]) as [count], code.new_scope():
            time = length - 1 - count if is_reversed else count

            def projected(gate: int, unit: PrimExpr) -> PrimExpr:
                return inputs(time, row, gate * size + unit)

            take_step(step := _Step(code, size, state, projected, panels, peepholes))
            with step.units() as unit:
                outputs[time, row, unit] = state[0][unit]
        with code.grid([steps - length, hidden]) as (extra, unit):
            outputs[length + extra, row, unit] = tir.const(0, inputs.dtype)
        with code.grid([hidden]) as [unit]:
            for final, vector in zip(finals, state, strict=True):
                final[row, unit] = vector[unit]
    return code.tensors()


def _layer(
    b: Builder,
    cell: _Cell,
    inputs: Sequence[Value | None],
    activation_alpha: Sequence[float],
    activation_beta: Sequence[float],
    activations: Sequence[str] | None,
    direction: str,
    hidden_size: int | None,
    layout: int,
) -> list[Value]:
    x, w, r = filter(None, inputs[:3])
    optional: list[Value | None] = [*inputs[3:], *[None] * (8 - len(inputs))]
    bias, lengths, *rest = optional
    dtype, x = x.dtype, b.precise(transpose(b, x, [1, 0, 2]) if layout else x)
    _, batch, features = x.extents(3, "the input")
    [size] = fixed(
        r.extents(3, "`R`")[2:] if hidden_size is None else [tir.index(hidden_size)], "`R`"
    )
    count = 2 if direction == "bidirectional" else 1
    ways, gates, hidden = map(tir.index, (count, cell.gates, size))

    def weights(given: Value | None, *shape: PrimExpr) -> list[Value]:
        """For each direction. What is omitted is zero."""
        whole = b.precise(given) if given else b.stretch(b.scalar(0, x.dtype), [ways, *shape])
        whole = b.conform(whole, [ways, *shape])
        return [gather(b, whole, b.scalar(way, INT64)) for way in range(count)]

    given = rest[: 2 if cell.gates == 4 else 1]
    initial = [
        weights(v and (transpose(b, v, [1, 0, 2]) if layout else v), batch, hidden) for v in given
    ]
    peepholes = weights(rest[2], hidden * 3) if rest[2] else [None] * count
    lengths = b.stretch(lengths or Value.tracked(x.shape[0]), [batch])
    names, each = activations or [*cell.activations] * count, len(cell.activations)
    if len(names) < each * count:
        raise BadValueError(f"`activations` must name {each * count} functions, not {len(names)}")
    functions = _activations(names, activation_alpha, activation_beta)
    columns = weights(w, gates * hidden, features), weights(r, gates * hidden, hidden)
    results = []
    for way, (own, recurrent, both) in enumerate(
        zip(*columns, weights(bias, gates * hidden * 2), strict=True)
    ):
        first, second = parts_of(b, both, 0, [gates * hidden] * 2)
        projected = add(b, matmul(b, x, transpose(b, own)), first)
        by_gate = b.reshape(recurrent, [gates, hidden, hidden]), b.reshape(second, [gates, hidden])
        state = [vectors[way] for vectors in initial]
        operands = projected, b.kernel(_panels, *by_gate), lengths, state, peepholes[way]
        step = functools.partial(cell.step, activations=functions[way * each : (way + 1) * each])
        results.append(b.kernels(_recurrence, *operands, direction == "reverse" or way == 1, step))
    outputs, *finals = zip(*results, strict=True)
    stacked = [stack(b, outputs, 1), *(stack(b, vectors, layout) for vectors in finals)]
    if layout:
        stacked[0] = transpose(b, stacked[0], [2, 0, 1, 3])
    return [b.cast(value, dtype) for value in stacked]


def _simple_step(step: _Step, activations: Sequence[_Activation], clip: float | None) -> None:
    [f], [h] = activations, step.state
    sums = step.recurrence(0, h)
    with step.units() as j:
        h[j] = f(_clipped(step.projected(0, j) + sums[j], clip))


def _gru_step(
    step: _Step, activations: Sequence[_Activation], clip: float | None, resets_after: bool
) -> None:
    (f, g), [h] = activations, step.state
    update, reset = (step.recurrence(gate, h) for gate in range(2))
    with step.units() as j:
        share = f(_clipped(step.projected(1, j) + reset[j], clip))
        reset[j] = share if resets_after else share * h[j]
    sums = step.recurrence(2, h if resets_after else reset)
    with step.units() as j:
        kept = step.code.let("kept", f(_clipped(step.projected(0, j) + update[j], clip)))
        past = reset[j] * sums[j] if resets_after else sums[j]
        h[j] = (1 - kept) * g(_clipped(step.projected(2, j) + past, clip)) + kept * h[j]


def _lstm_step(
    step: _Step, activations: Sequence[_Activation], clip: float | None, is_coupled: bool
) -> None:
    """The gates are, in order: input, output, forget and cell."""
    (f, g, squash), (h, c) = activations, step.state
    sums = [step.recurrence(gate, h) for gate in range(4)]
    with step.units() as j:

        def total(gate: int) -> PrimExpr:
            value = step.projected(gate, j) + sums[gate][j]
            if step.peepholes is not None and gate < 3:
                value = value + step.peepholes(gate * step.hidden + j) * c[j]
            return _clipped(value, clip)

        admitted = step.code.let("admitted", f(total(0)))
        c[j] = (1 - admitted if is_coupled else f(total(2))) * c[j] + admitted * g(total(3))
        h[j] = f(total(1)) * squash(c[j])


def _recurrent(op_type: str) -> None:
    @converts(op_type, since=7)
    def convert(
        b: Builder,
        *inputs: Value | None,
        activation_alpha: Sequence[float] = (),
        activation_beta: Sequence[float] = (),
        activations: Sequence[str] | None = None,
        clip: float | None = None,
        direction: Literal["forward", "reverse", "bidirectional"] = "forward",
        hidden_size: int | None = None,
        input_forget: int = 0,
        layout: Literal[0, 1] = 0,
        linear_before_reset: int = 0,
    ) -> list[Value]:
        gru = functools.partial(_gru_step, clip=clip, resets_after=bool(linear_before_reset))
        lstm = functools.partial(_lstm_step, clip=clip, is_coupled=bool(input_forget))
        cell = {
            "RNN": _Cell(1, ["Tanh"], functools.partial(_simple_step, clip=clip)),
            "GRU": _Cell(3, ["Sigmoid", "Tanh"], gru),
            "LSTM": _Cell(4, ["Sigmoid", "Tanh", "Tanh"], lstm),
        }[op_type]
        functions = activation_alpha, activation_beta, activations
        return _layer(b, cell, inputs, *functions, direction, hidden_size, layout)


for _name in ("RNN", "GRU", "LSTM"):
    _recurrent(_name)
