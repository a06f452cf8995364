"""Computes at import a shape, a scale or a condition that a model derives from its constants."""

from __future__ import annotations

from treadle import relax, tir
from treadle.ir.expr import Op
from treadle.ir.module import IRModule
from treadle.passes import FoldConstant
from treadle.relax.sizes import used_sizes
from treadle.relax.usage import parts


def evaluated(blocks: relax.BlockBuilder, result: relax.Var) -> relax.Constant | None:
    """The value of a variable, unless it depends on an input or a size."""
    bindings = _derivation(blocks, result)
    if bindings is None:
        return None
    output = relax.Var("output", result.struct_info)
    block = relax.DataflowBlock([*bindings, relax.VarBinding(output, result)])
    mod = IRModule({var: f for var, f in blocks.get().functions.items() if _is_kernel(f)})
    mod["main"] = relax.Function([], blocks.sequence([block], output))
    folded = FoldConstant()(mod)["main"].body.body
    return folded if isinstance(folded, relax.Constant) else None


def _is_kernel(func: object) -> bool:
    return isinstance(func, tir.PrimFunc)


def _derivation(blocks: relax.BlockBuilder, result: relax.Var) -> list[relax.VarBinding] | None:
    """The bindings that lead from constants to a variable, in order."""
    done: dict[relax.Var, relax.VarBinding] = {}
    waiting = [result]
    while waiting:
        value = blocks.lookup_binding(var := waiting[-1])
        if value is None or (isinstance(value, relax.Call) and not isinstance(value.op, Op)):
            return None
        operands = [part for part in parts(value) if isinstance(part, relax.Expr)]
        if used_sizes(*(part.struct_info_ for part in operands if part.struct_info_ is not None)):
            return None
        missing = [part for part in operands if isinstance(part, relax.Var) and part not in done]
        waiting += missing
        if not missing:
            done.setdefault(waiting.pop(), relax.VarBinding(var, value))
    return list(done.values())
