"""Gives a part its frozen weights, of which all the graphs of a model share one copy.

A matrix is packed once, in panels that suit any number of rows, and each part takes those as an
argument. So a language model's weights never pass through the compiler. Any other weight is a
constant, which the compiler may fold or transform, and equal results of that are then merged.
"""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle import relax
from treadle.algorithms.panels import pack_panels, packed_matmul, panel_width
from treadle.driver.model import compile
from treadle.driver.pipeline import simplifying_passes
from treadle.ir.module import IRModule
from treadle.ir.transform import Sequential
from treadle.passes.peephole import Graph, dtype_of, name_of, swept
from treadle.passes.rules.identities import permutation
from treadle.relax.op.definition import operator_of
from treadle.relax.substitution import bind_params
from treadle.relax.usage import UseDef
from treadle.runtime.model import ENTRY, Model
from treadle.runtime.tensor import tensor
from treadle.runtime.weights import gathered
from treadle.target import Cpu

Array = NDArray[Any]
_Packing = tuple[relax.Var, tuple[int, ...], int]
"""A matrix, its axes with the columns last, and the width of its panels."""
_Recipe = tuple[Hashable, Callable[[], Array]]
"""What identifies an array, and how to make it."""

_BATCH_BYTES = 32 << 20
"""So much is moved onto huge pages at a time, since it exists twice meanwhile."""
_in_use: weakref.WeakValueDictionary[Hashable, Array] = weakref.WeakValueDictionary()
"""What the parts that are alive have made of weights, by the contents and what was done to them."""


def shared(constants: Sequence[Array]) -> list[Array]:
    """Equal arrays, which are those of an earlier part where it has any."""
    return _once([(_digest(x), partial(_copy, x)) for x in constants])


def _copy(array: Array) -> Array:
    return tensor(array).array


def _digest(array: Array) -> Hashable:
    return array.shape, array.dtype, hashlib.sha256(array.reshape(-1).view(np.uint8).data).digest()


def _once(recipes: Sequence[_Recipe]) -> list[Array]:
    found = {key: array for key, _ in recipes if (array := _in_use.get(key)) is not None}
    made: dict[Hashable, Array] = {}
    missing = {key: make for key, make in recipes if key not in found}
    for count, (key, make) in enumerate(missing.items(), 1):
        made[key] = make()
        if count == len(missing) or sum(x.nbytes for x in made.values()) >= _BATCH_BYTES:
            found |= zip(made, gathered(list(made.values())), strict=True)
            made.clear()
    _in_use.update(found)
    return [found[key] for key, _ in recipes]


def with_weights(
    mod: IRModule, weights: Mapping[str, Array], cpu: Cpu | None
) -> tuple[IRModule, list[Array]]:
    """A module with these values for the parameters so named, and the panels that it takes first.

    Matrices are packed only for a `cpu`. One whose rows are looked up then stays a parameter.
    """
    matrices = {name: x for name, x in weights.items() if cpu and x.ndim == 2 and x.size}
    others: dict[str | relax.Var, Array] = {
        name: x for name, x in weights.items() if name not in matrices
    }
    mod = mod.clone()
    mod[ENTRY] = bind_params(mod[ENTRY], others)
    if not (cpu and matrices):
        return mod, []
    mod = Sequential(simplifying_passes())(mod)  # whose rules know only plain products
    given = {x: matrices[x.name_hint] for x in mod[ENTRY].params if x.name_hint in matrices}
    panels: dict[_Packing, relax.Var] = {}
    func = swept(mod[ENTRY], [("matmul", partial(_packed_product, cpu, given, panels))])
    flow = UseDef.of(func)
    readers = {x: {name_of(flow.values[user]) for user in flow.users[x]} for x in given}
    params = [*panels.values(), *(x for x in func.params if x not in given or readers[x])]
    func = func.replace(params=params).without_attr("num_input")
    mod[ENTRY] = bind_params(func, {x: given[x] for x in given if readers[x] - {"take"}})
    return mod, _once([_recipe(given[x], axes, width) for x, axes, width in panels])


def _packed_product(
    cpu: Cpu,
    matrices: Mapping[relax.Var, Array],
    panels: dict[_Packing, relax.Var],
    graph: Graph,
    call: relax.Call,
) -> relax.Expr | None:
    data, weight = call.args
    transpose = graph.producer(weight, "permute_dims")
    weight, axes = (transpose.args[0], permutation(transpose)) if transpose else (weight, [0, 1])
    if not (isinstance(weight, relax.Var) and weight in matrices):
        return None
    depth, columns = (matrices[weight].shape[axis] for axis in axes)
    width = panel_width(cpu, dtype_of(call), None, columns, depth)
    info = graph.builder.normalize(pack_panels(weight, axes, width)).struct_info
    param = panels.setdefault((weight, tuple(axes), width), relax.Var("panels", info))
    return packed_matmul(data, param, operator_of(call), columns)


def _recipe(matrix: Array, axes: tuple[int, ...], width: int) -> _Recipe:
    def pack() -> Any:
        return _packer(matrix.shape, matrix.dtype.name, axes, width)(matrix)

    return (_digest(matrix), axes, width), pack


@cache
def _packer(shape: tuple[int, ...], dtype: str, axes: tuple[int, ...], width: int) -> Model:
    matrix, blocks = relax.Var("matrix", relax.TensorStructInfo(shape, dtype)), relax.BlockBuilder()
    with blocks.function(ENTRY, [matrix]):
        blocks.emit_func_output(pack_panels(matrix, axes, width))
    return compile(blocks.get(), cache=False)
