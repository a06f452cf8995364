"""Turns a function with a few annotations into one in which every tensor has a placement."""

from __future__ import annotations

from treadle.distributed.calls import Rules
from treadle.distributed.graph import Graph, Step
from treadle.distributed.placer import Placer, sharding_pass
from treadle.distributed.predicates import is_dist_ir_func, is_sharding_annotated_func
from treadle.distributed.wishes import Wishes
from treadle.errors import UnsupportedError
from treadle.ir.module import IRModule
from treadle.ir.transform import Pass
from treadle.relax.distributed import (
    DTensorStructInfo,
    Placement,
    is_spread,
    tensors_of,
    with_tensors,
)
from treadle.relax.expr import (
    Binding,
    Call,
    Constant,
    DataflowVar,
    Expr,
    ExternFunc,
    Function,
)
from treadle.relax.functor import Mutator
from treadle.relax.op.distributed import AnnotateSharding, redistribute, to_tensor
from treadle.relax.op.spreading import Placed, cheapest_plan, spread
from treadle.relax.struct_info import TensorStructInfo
from treadle.relax.usage import global_vars, parts, uses

CACHE_FUNCTIONS = {
    f"vm.builtin.attention_kv_cache_{name}": f"vm.builtin.distributed.attention_kv_cache_{name}"
    for name in ("append", "view")
}
"""What a key-value cache's functions are called where it holds each device's own heads."""


def PropagateSharding() -> Pass:
    """Place every tensor of each annotated function, and redistribute where placements clash."""

    def applies(func: Function) -> bool:
        return not is_dist_ir_func(func) and is_sharding_annotated_func(func)

    return sharding_pass("PropagateSharding", _Propagator, applies)


class _Propagator(Placer):
    def __init__(self, mod: IRModule) -> None:
        super().__init__(mod)
        self._mod = mod
        self._caches: dict[Expr, DTensorStructInfo] = {}
        """How the rows lie that were last appended to each cache."""

    def visit_function(self, func: Function) -> Function:
        _require_supported(func, self._mod)
        self._graph = Graph(func, Rules(self._mod))
        self._wishes = wishes = Wishes(self._graph)
        params = []
        for param in func.params:
            held = self._graph.held[param]
            infos = (DTensorStructInfo(x.whole, wishes.mesh(x), wishes.placement(x)) for x in held)
            params.append(self.visit_definition(param, with_tensors(param.struct_info, infos)))
        return self.rebuilt(func, params, self.visit_body(func.body, params))

    def visit_binding(self, binding: Binding) -> None:
        step = self._graph.steps.get(binding.var)
        if step is None:
            super().visit_binding(binding)
        elif step.annotation:
            self._obey(step)
        elif not step.is_opaque:
            self._place(step)
        elif not self._keeps_parts_in_cache(binding):
            self._run_whole(binding)

    def _obey(self, step: Step) -> None:
        binding, [result] = step.binding, step.results
        assert isinstance(binding.value, Call)
        value = self.visit_expr(binding.value.args[0])
        mesh, placement = self._wishes.mesh(result), self._wishes.placement(result)
        if isinstance(value, Constant) and not is_spread(value.struct_info):
            value = self.moved(value, mesh, placement)
        if value.struct_info != DTensorStructInfo(result.whole, mesh, placement):
            self.rebind(binding, redistribute(value, mesh, placement))
        elif isinstance(value, DataflowVar) and not isinstance(binding.var, DataflowVar):
            self.rebind(binding, value)
        else:
            self.remap[binding.var] = value

    def _place(self, step: Step) -> None:
        call, mesh = step.binding.value, self._wishes.mesh_of(step)
        if mesh is None:
            return super().visit_binding(step.binding)
        assert isinstance(call, Call)
        args = list(map(self.visit_expr, call.args))
        operands = []
        infos = tensors_of(*(arg.struct_info for arg in args))
        for tensor, info in zip(step.operands, infos, strict=True):
            is_here = self._wishes.mesh(tensor) == mesh
            is_free = isinstance(tensor.origin, Constant) or not is_here
            actual = None if is_free else Placed.of(info, mesh).actual
            operands.append(
                Placed(tensor.whole, actual, self._wishes.placement(tensor) if is_here else None)
            )
        results = [Placed(x.whole, None, self._wishes.placement(x)) for x in step.results]
        plan = cheapest_plan(mesh, step.factors, operands, results)
        placements = iter(plan.operands)
        args = [self.fitted(arg, mesh, placements) for arg in args]
        declared = [spread(info, mesh, plan.results) for info in call.sinfo_args]
        self.rebind(step.binding, Call(call.op, args, call.attrs, declared, call.span))
        return None

    def _run_whole(self, binding: Binding) -> None:
        """Give plain tensors to what sharding cannot see into, and let every device run it."""

        def whole(tensor: Expr) -> Expr:
            if not isinstance(info := tensor.struct_info, DTensorStructInfo):
                return tensor
            copied = self.moved(tensor, info.device_mesh, Placement.replicated(info.device_mesh))
            return self.builder.emit(to_tensor(copied))

        inside = Mutator()
        for var in dict.fromkeys(uses(binding)):
            inside.remap[var] = self.each_tensor(self.visit_expr(var), whole)
        self.rebind(binding, inside.visit_expr(binding.value))

    def _keeps_parts_in_cache(self, binding: Binding) -> bool:
        """Rebind the call if it appends split rows to a key-value cache, or views such rows."""
        call = binding.value
        if not (isinstance(call, Call) and isinstance(call.op, ExternFunc) and len(call.args) == 2):
            return False
        if (name := CACHE_FUNCTIONS.get(call.op.global_symbol)) is None:
            return False
        cache, other = map(self.visit_expr, call.args)
        rows, declared = other.struct_info, call.sinfo_args
        if isinstance(rows, DTensorStructInfo) and min(rows.placement.blocks, default=0) > 0:
            self._caches[call.args[0]] = self._caches[binding.var] = rows
        elif call.args[0] in self._caches and isinstance(call.struct_info, TensorStructInfo):
            declared = [self._caches[call.args[0]].replace(tensor_sinfo=call.struct_info)]
        else:
            return False
        self.rebind(
            binding, Call(ExternFunc(name), [cache, other], call.attrs, declared, call.span)
        )
        return True


def _require_supported(func: Function, mod: IRModule) -> None:
    outermost = {binding.value for binding in func.body.bindings}
    for part in parts(func):
        if isinstance(part, Call) and part.op is AnnotateSharding.op and part not in outermost:
            raise UnsupportedError("annotate_sharding cannot stand in a branch or a local function")
    for name, other in mod.functions_items():
        called = global_vars(other) if isinstance(other, Function) else []
        if any(var in mod and mod[var] is func for var in called):
            raise UnsupportedError(
                f"{name.name_hint} calls a function that has annotate_sharding: inline that first"
            )
