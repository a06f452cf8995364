"""Turns a call of a module into a call of a private function. Equal calls share one."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

from treadle import relax
from treadle.frontend.nn.effects import Effect, threaded
from treadle.frontend.nn.tensor import Object, Tensor, current_builder, unwrap, wrap_nested
from treadle.relax import Var
from treadle.relax.functor import Mutator
from treadle.relax.substitution import copy_with_new_vars
from treadle.relax.usage import free_sizes, free_vars


def outlined(module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Trace `forward` into a block of its own, and make parameters of what that block uses.

    Effects that it changes are returned beside its result.
    """
    builder, before = current_builder(), {effect: _state(effect) for effect in threaded.get()}
    builder.begin_scope()
    builder.begin_block(dataflow=True)
    try:
        result = unwrap(module.forward(*args, **kwargs))
        changed = {e: new for e, old in before.items() if _ids(new := _state(e)) != _ids(old)}
        if states := [var for state in changed.values() for var in state]:
            result = relax.Tuple([result, *states])
        output = builder.emit_output(result)
    finally:
        block = builder.end_block()
        builder.end_scope()
    body = builder.sequence([block], output)
    given = (*args, *kwargs.values(), *module.parameters())
    declared = [unwrap(x) for x in given if isinstance(x, Tensor | Object)]
    captured = [x for x in dict.fromkeys([*declared, *free_vars(body)]) if isinstance(x, Var)]
    name = name_of(module)
    call = builder.emit(call_of(body, captured, name, builder), name)
    if not states:
        return wrap_nested(call, name)
    returned = (builder.emit(call[1 + n]) for n in range(len(states)))
    for effect, state in changed.items():
        effect.set_state(list(islice(returned, len(state))))
    return wrap_nested(call[0], name)


def name_of(module: object) -> str:
    return re.sub("(?<=[a-z0-9])(?=[A-Z])", "_", type(module).__name__).lower()


def _state(effect: Effect) -> list[Var]:
    state = effect.finalize()
    effect.set_state(state)
    return state


def _ids(state: Sequence[Var]) -> list[relax.Id]:
    return [var.vid for var in state]


def call_of(
    body: relax.SeqExpr, captured: Sequence[Var], name: str, builder: relax.BlockBuilder
) -> relax.Call:
    """Add a function of this body, and call it. Sizes that no tensor tells go last, as a shape."""
    params = [Var(var.name_hint, var.struct_info) for var in captured]
    operands: list[relax.Expr] = list(captured)
    if sizes := free_sizes(relax.Function(params, body)):
        params.append(Var("sizes", relax.ShapeStructInfo(sizes)))
        operands.append(relax.ShapeExpr(sizes))
    mutator = Mutator()
    mutator.remap.update(zip(captured, params, strict=False))
    func = copy_with_new_vars(mutator.visit_function(relax.Function(params, body)))
    return relax.Call(builder.add_func(func, name), operands)
