"""The operators that call kernels, runtime functions and closures, or act for their effect."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from treadle import tir
from treadle.errors import BadTypeError, BadValueError
from treadle.ir.expr import Op
from treadle.ir.node import node
from treadle.relax.conversion import to_expr, to_struct_info
from treadle.relax.distributed import DTensorStructInfo
from treadle.relax.expr import (
    Call,
    Expr,
    ExternFunc,
    PrimValue,
    ShapeExpr,
    StringImm,
    Tuple,
    TupleGetItem,
    Var,
)
from treadle.relax.op.definition import Operator, define, operator_of
from treadle.relax.sizes import erase_to_well_defined
from treadle.relax.struct_info import (
    FuncStructInfo,
    ObjectStructInfo,
    PrimStructInfo,
    ShapeStructInfo,
    StructInfo,
    TensorStructInfo,
    TupleStructInfo,
)
from treadle.relax.subtyping import (
    FAIL_L0,
    base_check,
    call_result,
    is_base_of,
    matched_sizes,
    tupled,
)

if TYPE_CHECKING:
    from treadle.relax.normalizer import Normalizer

__all__ = [
    "assert_op",
    "call_builtin_with_ctx",
    "call_dps_packed",
    "call_inplace_packed",
    "call_pure_packed",
    "call_py_func",
    "call_tir",
    "call_tir_inplace",
    "call_tir_with_grad",
    "invoke_closure",
    "invoke_pure_closure",
    "make_closure",
    "null_value",
    "print",
]

_Infos = StructInfo | Sequence[StructInfo]
_Sizes = Expr | Sequence[tir.ExprLike]


def _infos(given: _Infos | None) -> list[StructInfo]:
    if given is None:
        return []
    return [
        to_struct_info(info) for info in (given if isinstance(given, list | tuple) else [given])
    ]


def _inline_tuple(args: Any) -> Expr:
    """A list of operands, or a single one, as a tuple."""
    packed = to_expr(args)
    is_tuple = isinstance(packed, Tuple) or isinstance(packed.struct_info_, TupleStructInfo)
    return packed if is_tuple else Tuple([packed])


def _extern(func: str | Expr) -> Expr:
    return ExternFunc(func) if isinstance(func, str) else func


@node()
class Declared(Operator):
    """A call whose result is described by its `sinfo_args`."""

    def infer_call(self, call: Call) -> StructInfo:
        return tupled(call.sinfo_args)

    def call(self, operands: Sequence[Any], results: Sequence[StructInfo]) -> Call:
        return Call(self.op, operands, self if self.argument_names else None, results)


@node()
class DestinationPassing(Declared):
    """Allocates the outputs, and passes them to the callee after the tuple of inputs."""

    def infer_call(self, call: Call) -> StructInfo:
        if len(call.sinfo_args) != 1:
            raise BadValueError(f"it takes one `out_sinfo`, not {len(call.sinfo_args)}")
        if len(call.args) < 2 or not isinstance(call.args[1].struct_info, TupleStructInfo):
            raise BadTypeError("it takes a function, and then its inputs as a tuple")
        return call.sinfo_args[0]

    def apply(self, func: Expr, args: Any, outputs: _Infos, sizes: _Sizes | None = None) -> Call:
        operands = [func, _inline_tuple(args)]
        if sizes is not None:
            operands.append(sizes if isinstance(sizes, Expr) else ShapeExpr(sizes))
        infos = _infos(outputs)
        return self.call(operands, [infos[0] if len(infos) == 1 else TupleStructInfo(infos)])


@node("relax.call_tir")
class CallTIR(DestinationPassing):
    """Calls a kernel. A third operand, a shape, gives the sizes that it takes after the outputs."""

    def allocated(self, outputs: Sequence[StructInfo]) -> Sequence[StructInfo]:
        """Those of the outputs that the kernel gets as parameters of their own."""
        return outputs


@node("relax.call_tir_with_grad")
class CallTIRWithGrad(CallTIR):
    te_grad_name: str
    te_grad_kwargs: Mapping[str, Any]


@node("relax.call_tir_inplace")
class CallTIRInplace(CallTIR):
    """For each output, `inplace_indices` has the input that it overwrites, or -1."""

    inplace_indices: Sequence[int]

    def allocated(self, outputs: Sequence[StructInfo]) -> Sequence[StructInfo]:
        return [info for info, i in zip(outputs, self.inplace_indices, strict=True) if i == -1]


@node("relax.call_dps_packed")
class CallDPSPacked(DestinationPassing):
    pass


def _check_in_place(
    indices: Sequence[int], inputs: Sequence[StructInfo], result: StructInfo
) -> None:
    outputs = result.fields if isinstance(result, TupleStructInfo) else [result]
    reused = [index for index in indices if index != -1]
    if len(indices) != len(outputs):
        raise BadValueError(f"`inplace_indices` needs {len(outputs)} entries, but is {indices}")
    if not reused or len(set(reused)) < len(reused) or not set(reused) <= set(range(len(inputs))):
        raise BadValueError(
            f"`inplace_indices` must name at least one of the {len(inputs)} inputs, and none "
            f"twice, but is {indices}"
        )
    for index, output in zip(indices, outputs, strict=True):
        if index != -1 and not is_base_of(inputs[index], output):
            raise BadValueError(f"input {index}, {inputs[index]}, cannot hold {output}")


def _normalize_inputs(builder: Normalizer, call: Call) -> Call:
    """Check what a kernel overwrites, and spell out inputs that a variable holds as a tuple."""
    func, packed, *rest = call.args
    inputs = packed.struct_info
    assert isinstance(inputs, TupleStructInfo)
    if isinstance(operator := call.attrs, CallTIRInplace):
        _check_in_place(operator.inplace_indices, inputs.fields, call.struct_info)
        for i in operator.inplace_indices:
            if i != -1 and isinstance(inputs.fields[i], ObjectStructInfo):
                raise BadTypeError(f"input {i} must be a tensor to be overwritten, not an object")
    if isinstance(packed, Tuple):
        return call
    found: Expr | None = packed
    while isinstance(found, Var):
        found = builder.lookup_binding(found)
    if not isinstance(found, Tuple):
        found = Tuple([TupleGetItem(packed, i) for i in range(len(inputs.fields))])
    return call.replace(args=[func, found, *rest])


def _check_signature(call: Call) -> None:
    """Compare a `call_tir` with its kernel's parameters."""
    operator, callee, inputs = operator_of(call), call.args[0].struct_info_, call.args[1]
    assert isinstance(operator, CallTIR)
    result = operator.infer_call(call)
    if not isinstance(callee, FuncStructInfo) or callee.params is None:
        return
    assert isinstance(inputs, Tuple)
    outputs = result.fields if isinstance(result, TupleStructInfo) else [result]
    given = [*(field.struct_info for field in inputs.fields), *operator.allocated(outputs)]
    if any(isinstance(info, DTensorStructInfo) for info in given):
        return  # the kernel may be written for the whole tensors or for one device's parts
    for shape in call.args[2:]:
        if not isinstance(info := shape.struct_info, ShapeStructInfo) or info.values is None:
            return
        given += [PrimStructInfo(value=size) for size in info.values]
    if len(given) != len(callee.params):
        raise BadValueError(f"the kernel takes {len(callee.params)} arguments, not {len(given)}")
    count = len(inputs.fields)
    sizes = matched_sizes(callee.params[:count], given[:count])
    for position, (param, info) in enumerate(zip(callee.params, given, strict=True)):
        expected = param if position < count else erase_to_well_defined(param, sizes)
        if not isinstance(info, PrimStructInfo) and base_check(expected, info) is FAIL_L0:
            raise BadTypeError(f"argument {position} of the kernel is {expected}, not {info}")


def call_tir(gvar: Expr, args: Any, out_sinfo: _Infos, tir_vars: _Sizes | None = None) -> Call:
    """Call a PrimFunc, which takes `args`, then the outputs, then the sizes in `tir_vars`."""
    return CallTIR().apply(gvar, args, out_sinfo, tir_vars)


def call_tir_with_grad(
    gvar: Expr,
    args: Any,
    out_sinfo: _Infos,
    te_grad_name: str,
    te_grad_kwargs: Mapping[str, Any] | None = None,
    tir_vars: _Sizes | None = None,
) -> Call:
    """As `call_tir`, for a kernel whose gradient is registered under `te_grad_name`."""
    return CallTIRWithGrad(te_grad_name, te_grad_kwargs or {}).apply(
        gvar, args, out_sinfo, tir_vars
    )


def call_tir_inplace(
    gvar: Expr,
    args: Any,
    inplace_indices: int | Sequence[int],
    out_sinfo: _Infos,
    tir_vars: _Sizes | None = None,
) -> Call:
    """As `call_tir`, for a kernel that overwrites inputs. Nothing may use those afterwards."""
    return CallTIRInplace(_listed(inplace_indices)).apply(gvar, args, out_sinfo, tir_vars)


def _listed(indices: int | Sequence[int]) -> Sequence[int]:
    return [indices] if isinstance(indices, int) else indices


def call_dps_packed(func: str | Expr, args: Any, out_sinfo: _Infos) -> Call:
    """Call a registered function that writes into the outputs that follow its inputs."""
    return CallDPSPacked().apply(_extern(func), args, out_sinfo)


@node("relax.call_py_func")
class CallPyFunc(DestinationPassing):
    pass


def call_py_func(func_name: str, args: Any, out_sinfo: _Infos) -> Call:
    """Call the Python function that the module has under this name."""
    return CallPyFunc().apply(to_expr(func_name), args, out_sinfo)


@node("relax.call_pure_packed")
class CallPurePacked(Declared):
    def infer_call(self, call: Call) -> StructInfo:
        callee = call.args[0].struct_info_ if call.args else None
        if not isinstance(callee, FuncStructInfo) or callee.params is not None:
            raise BadTypeError(f"the first operand must be an opaque function, but is {callee}")
        return call_result(callee, call)


@node("relax.call_inplace_packed")
class CallInplacePacked(CallPurePacked):
    inplace_indices: Sequence[int]

    def infer_call(self, call: Call) -> StructInfo:
        result = super().infer_call(call)
        _check_in_place(self.inplace_indices, [arg.struct_info for arg in call.args[1:]], result)
        return result


def call_pure_packed(func: str | Expr, *args: Any, sinfo_args: _Infos | None = None) -> Call:
    """Call a registered function, with the promise that it has no effect."""
    return CallPurePacked().call([_extern(func), *args], _infos(sinfo_args))


def call_inplace_packed(
    func: str | Expr, *args: Any, inplace_indices: int | Sequence[int], sinfo_args: _Infos
) -> Call:
    """As `call_pure_packed`, for a function that overwrites arguments and returns them."""
    operator = CallInplacePacked(_listed(inplace_indices))
    return operator.call([_extern(func), *args], _infos(sinfo_args))


@node("relax.call_builtin_with_ctx")
class CallBuiltinWithCtx(Declared):
    is_pure = False

    def infer_call(self, call: Call) -> StructInfo:
        return tupled(call.sinfo_args) if call.sinfo_args else TupleStructInfo([])


def call_builtin_with_ctx(func: str | Expr, args: Any, *, sinfo_args: _Infos | None = None) -> Call:
    """Call a function of the runtime that takes the virtual machine first."""
    return CallBuiltinWithCtx().call([_extern(func), _inline_tuple(args)], _infos(sinfo_args))


@node("relax.make_closure")
class MakeClosure(Declared):
    pass


@node("relax.invoke_closure")
class InvokeClosure(Declared):
    is_pure = False


@node("relax.invoke_pure_closure")
class InvokePureClosure(Declared):
    pass


def make_closure(func: Expr, args: Any) -> Call:
    """A value that, when invoked, calls `func` with `args` after the caller's own arguments."""
    return MakeClosure().call([func, _inline_tuple(args)], [])


def invoke_closure(closure: Expr, args: Any, sinfo_args: _Infos) -> Call:
    return InvokeClosure().call([closure, _inline_tuple(args)], _infos(sinfo_args))


def invoke_pure_closure(closure: Expr, args: Any, sinfo_args: _Infos) -> Call:
    return InvokePureClosure().call([closure, _inline_tuple(args)], _infos(sinfo_args))


@node("relax.null_value")
class NullValue(Operator):
    """The absence of a value."""

    def infer(self) -> StructInfo:
        return ObjectStructInfo()


null_value = define(NullValue)


@node("relax.print")
class Print(Operator):
    is_pure = False

    def infer_call(self, call: Call) -> StructInfo:
        return TupleStructInfo([])


def print(*values: Any, format: str | Expr = "") -> Call:
    """Print the values when the program runs, through `format` if there is one."""
    return Print()(to_expr(format), *values)


@node("relax.assert_op")
class Assert(Operator):
    is_pure = False

    def infer_call(self, call: Call) -> StructInfo:
        info = call.args[0].struct_info if call.args else None
        is_scalar = isinstance(info, TensorStructInfo) and info.ndim <= 0
        if not (is_scalar or isinstance(info, PrimStructInfo)) or info.dtype not in ("bool", ""):  # type: ignore[union-attr]
            raise BadTypeError(f"the condition must be a boolean scalar, but is {info}")
        return TupleStructInfo([])


def assert_op(condition: Any, format_args: Any = None, format: str | Expr = "") -> Call:
    """Fail when the program runs, with a formatted message, unless `condition` holds."""
    values = [format_args] if isinstance(format_args, Expr) else format_args or []
    checked = condition if isinstance(condition, Expr) else PrimValue(condition)
    return Assert()(checked, StringImm(format) if isinstance(format, str) else format, *values)


for _operator in (
    *(CallTIR, CallTIRWithGrad, CallTIRInplace, CallDPSPacked, CallPyFunc),
    *(CallPurePacked, CallInplacePacked, CallBuiltinWithCtx),
    *(MakeClosure, InvokeClosure, InvokePureClosure, Print, Assert),
):
    define(_operator)
    if issubclass(_operator, CallTIR):
        Op.register(_operator.type_key, FNormalize=_normalize_inputs, FValidate=_check_signature)
