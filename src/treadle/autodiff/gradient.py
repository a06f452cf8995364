"""`Gradient`: one sweep forward through a dataflow block, and one back."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.autodiff.adjoints import Adjoints
from treadle.autodiff.forward import Forward
from treadle.autodiff.rules import holds_floats, partials
from treadle.errors import BadTypeError, BadValueError, UnsupportedError
from treadle.ir.module import IRModule
from treadle.ir.transform import ModulePass, Pass, PassContext, PassInfo
from treadle.relax import op
from treadle.relax.dead_bindings import remove_all_unused
from treadle.relax.effects import inplace_indices
from treadle.relax.expr import Binding, Call, DataflowBlock, Expr, Function, Tuple, Var
from treadle.relax.op.definition import operator_of
from treadle.relax.op.grad import NoGrad
from treadle.relax.sizes import leaves
from treadle.relax.struct_info import TensorStructInfo
from treadle.relax.substitution import copy_with_new_vars
from treadle.relax.usage import bound_vars, uses


def Gradient(
    func_name: str, require_grads: Var | Sequence[Var] | None = None, target_index: int = 0
) -> Pass:
    """Add `{func_name}_adjoint`, which gives the function's result and a tuple of gradients.

    The function is one dataflow block. Its result, or that field of it, is a float scalar. The
    gradients are for `require_grads`, which are any of its variables: by default, the parameters.
    """

    def run(mod: IRModule, ctx: PassContext) -> IRModule:
        func = dataflow_function(mod, func_name)
        wanted = [require_grads] if isinstance(require_grads, Var) else require_grads
        copy = copy_with_new_vars(func)
        renamed = dict(zip(bound_vars(func), bound_vars(copy), strict=True))
        sources = [_source(var, renamed) for var in (func.params if wanted is None else wanted)]
        forward = Forward(mod)
        adjoint = _adjoint(copy, sources, _target(copy.body.body, target_index), forward)
        return with_function(forward.builder.get(), f"{func_name}_adjoint", adjoint)

    return ModulePass(run, PassInfo(0, "Gradient"))


def dataflow_function(mod: IRModule, name: str) -> Function:
    if name not in mod:
        known = [var.name_hint for var in mod.get_global_vars()]
        raise BadValueError(f"the module has no function {name!r}; it has {known}")
    return require_one_block(mod[name], name)


def require_one_block(func: object, name: str) -> Function:
    if not isinstance(func, Function):
        raise BadTypeError(f"{name} must be a Relax function, not a {type(func).__name__}")
    if list(map(type, func.body.blocks)) != [DataflowBlock]:
        found = [type(block).__name__ for block in func.body.blocks]
        raise BadValueError(f"the body of {name} must be one dataflow block, not {found}")
    return func


def with_function(mod: IRModule, name: str, func: Function) -> IRModule:
    """Add a function that was derived from another. It is public if that one is."""
    if name in mod:
        raise BadValueError(f"the module has a function {name!r} already")
    mod[name] = func.with_attr("global_symbol", name) if "global_symbol" in func.attrs else func
    mod.get_global_var(name).set_struct_info(func.struct_info)
    return mod


def is_float_scalar(value: Expr) -> bool:
    info = value.struct_info
    return isinstance(info, TensorStructInfo) and info.ndim == 0 and info.dtype.is_float


def _source(var: Var, renamed: dict[Var, Var]) -> Var:
    if not isinstance(var, Var) or var not in renamed:
        shown = getattr(var, "name_hint", var)
        raise BadValueError(f"`require_grads` has {shown!r}, which is no variable of the function")
    for leaf in leaves(var.struct_info):
        if not (isinstance(leaf, TensorStructInfo) and leaf.dtype.is_float):
            raise BadTypeError(
                f"only tensors of floats have gradients, but {var.name_hint} is "
                f"{var.struct_info}: leave it out of `require_grads`"
            )
    return renamed[var]


def _target(result: Expr, index: int) -> Var:
    fields = result.fields if isinstance(result, Tuple) else [result]
    if not 0 <= index < len(fields):
        raise BadValueError(f"`target_index` is {index}, but there are {len(fields)} results")
    if not isinstance(target := fields[index], Var) or not is_float_scalar(target):
        raise BadTypeError(
            f"the result to differentiate must be a variable that holds a float scalar, but is "
            f"a {type(target).__name__} of {target.struct_info}"
        )
    return target


def _adjoint(func: Function, sources: Sequence[Var], target: Var, forward: Forward) -> Function:
    if any(inplace_indices(binding.value) for binding in func.body.bindings):
        raise UnsupportedError("a gradient reads values that an in-place call would overwrite")
    builder = forward.builder
    builder.begin_scope(func.params)
    builder.begin_block(dataflow=True)
    forward.run(func.body.bindings)
    sources = [uses(forward.visit_expr(var))[0] for var in sources]

    adjoints = Adjoints(builder, _dependants(sources, forward.steps))
    info = target.struct_info
    assert isinstance(info, TensorStructInfo)
    adjoints.add(target, op.ones([], info.dtype) if info.vdevice is None else op.ones_like(target))
    for step in reversed(forward.steps):
        if (adjoint := adjoints.get(step.var)) is None:
            continue
        if isinstance(step.value, Call):
            found = partials(*forward.for_backward(step.var, step.value), adjoint, builder)
            for operand, partial in zip(step.value.args, found, strict=False):
                adjoints.add(operand, partial)
        else:
            adjoints.add(step.value, adjoint)

    gradients = [
        builder.emit_output(adjoints.get_or_zero(var), f"{var.name_hint}_adjoint_out")
        for var in sources
    ]
    body = builder.sequence([builder.end_block()], Tuple([func.body.body, Tuple(gradients)]))
    builder.end_scope()
    return remove_all_unused(Function(func.params, body, None, func.is_pure, func.attrs))


def _dependants(sources: Sequence[Var], steps: Sequence[Binding]) -> set[Var]:
    """The sources, and the floats that change with them. Nothing else needs a gradient."""
    found = set(sources)
    for step in steps:
        is_cut = isinstance(operator_of(step.value), NoGrad)
        if not is_cut and holds_floats(step.var.struct_info) and found & set(uses(step.value)):
            found.add(step.var)
    return found
