"""From a model's forward function to the functions that training calls."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.autodiff.gradient import (
    Gradient,
    dataflow_function,
    is_float_scalar,
    require_one_block,
    with_function,
)
from treadle.autodiff.loss import Loss
from treadle.autodiff.optimizer import Optimizer
from treadle.errors import BadTypeError, BadValueError
from treadle.ir.module import IRModule
from treadle.ir.transform import ModulePass, Pass, PassContext, PassInfo
from treadle.passes import LegalizeOps
from treadle.relax.expr import DataflowVar, Function, Tuple, Var
from treadle.relax.functor import Mutator
from treadle.relax.struct_info import StructInfo
from treadle.relax.substitution import copy_with_new_vars
from treadle.relax.subtyping import is_base_of, matched_sizes
from treadle.relax.usage import uses


def AppendLoss(
    func_name: str,
    loss_function: Function,
    num_backbone_outputs: int = 1,
    new_func_name: str | None = None,
) -> Pass:
    """Add `{func_name}_loss`, which passes the function's first results on to the loss.

    It takes the function's parameters, then the loss's other ones. It gives the loss, then the
    function's other results.
    """

    def run(mod: IRModule, ctx: PassContext) -> IRModule:
        model = copy_with_new_vars(dataflow_function(mod, func_name))
        loss = copy_with_new_vars(require_one_block(loss_function, "the loss"))
        joined = _joined(model, loss, num_backbone_outputs)
        return with_function(mod, new_func_name or f"{func_name}_loss", joined)

    return ModulePass(run, PassInfo(0, "AppendLoss"))


def _joined(model: Function, loss: Function, count: int) -> Function:
    results = model.body.body.fields if isinstance(model.body.body, Tuple) else [model.body.body]
    if not all(isinstance(result, Var) for result in results):
        raise BadTypeError(f"the model must return variables, not {model.ret_struct_info}")
    if not isinstance(loss.body.body, Var) or not is_float_scalar(loss.body.body):
        raise BadTypeError(f"the loss must be a float scalar, not {loss.ret_struct_info}")
    if not 0 <= count <= min(len(results), len(loss.params)):
        raise BadValueError(
            f"`num_backbone_outputs` is {count}, but the model has {len(results)} results and "
            f"the loss {len(loss.params)} parameters"
        )
    passed, returned = results[:count], [loss.body.body, *results[count:]]
    mutator = Mutator()
    mutator.sizes = matched_sizes(
        [param.struct_info for param in loss.params[:count]], [x.struct_info for x in passed]
    )
    local = {var for result in passed for var in uses(result)}.difference(returned)
    builder = mutator.builder
    params = [*model.params, *map(mutator.visit_definition, loss.params[count:])]
    builder.begin_scope(params)
    builder.begin_block(dataflow=True)
    for binding in model.body.bindings:
        if binding.var in local:
            hidden = DataflowVar(binding.var.name_hint, binding.var.struct_info)
            mutator.remap[binding.var], binding = hidden, binding.replace(var=hidden)
        mutator.visit_binding(binding)
    for param, result in zip(loss.params, passed, strict=False):
        expected = mutator.visit_struct_info(param.struct_info)
        if not is_base_of(expected, result.struct_info):
            raise BadTypeError(
                f"the loss takes {expected} as {param.name_hint}, not {result.struct_info}"
            )
        mutator.remap[param] = mutator.visit_expr(result)
    for binding in loss.body.bindings:
        mutator.visit_binding(binding)
    result = mutator.visit_expr(Tuple(returned) if len(returned) > 1 else returned[0])
    body = builder.sequence([builder.end_block()], result)
    return Function(params, body, None, model.is_pure and loss.is_pure, model.attrs)


class SetupTrainer(Pass):
    """To a module's `backbone`, add `backbone_loss`, `backbone_loss_adjoint` and `optimizer`.

    `backbone` takes inputs, then parameters, then states; it gives predictions, then the new
    states. The module's attributes `param_num` and `state_num` say how many there are.
    `loss_args` are the struct info that the loss is called with.
    """

    def __init__(
        self,
        loss: Loss,
        optimizer: Optimizer,
        loss_args: Sequence[StructInfo],
        legalize: bool = True,
    ) -> None:
        super().__init__(PassInfo(0, "SetupTrainer"))
        self._loss, self._optimizer, self._loss_args = loss, optimizer, loss_args
        self._legalize = legalize

    def run(self, mod: IRModule, ctx: PassContext) -> IRModule:
        backbone, predictions = dataflow_function(mod, "backbone"), self._loss.num_backbone_outputs
        params, states = (_count(mod, name) for name in ("param_num", "state_num"))
        inputs = len(backbone.params) - params - states
        results = len(result) if isinstance(result := backbone.body.body, Tuple) else 1
        if inputs < 0 or results != predictions + states:
            raise BadValueError(
                f"backbone must take at least {params + states} arguments and give "
                f"{predictions + states} results, not {len(backbone.params)} and {results}"
            )
        mod = AppendLoss("backbone", self._loss(*self._loss_args), predictions)(mod)
        trained = mod["backbone_loss"].params[inputs : inputs + params]
        mod = Gradient("backbone_loss", trained)(mod)
        mod = with_function(mod, "optimizer", self._optimizer.init(trained).get_function())
        mod = mod.with_attrs({"input_num": inputs, "optim_state": self._optimizer.state})
        return LegalizeOps()(mod) if self._legalize else mod


def _count(mod: IRModule, name: str) -> int:
    if (count := mod.get_attr(name)) is None or int(count) < 0:
        raise BadValueError(f"the module's attribute `{name}` must be a count, not {count}")
    return int(count)
