"""The intrinsics of TVM's interface that differ only in name, effect and result type: a table.

Any program that uses them parses, prints and is scheduled. Which of them can be compiled is for
each back end to say.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from treadle.dtype import INT32, DataType
from treadle.errors import BadTypeError
from treadle.tir.buffer import Buffer
from treadle.tir.builtin import CallEffectKind, intrinsic
from treadle.tir.expr import Call, PrimExpr, const, convert

_PURE, _READS, _OPAQUE = CallEffectKind.Pure, CallEffectKind.ReadState, CallEffectKind.Opaque

FIRST, LAST = "first argument", "last argument"
"""The result's type is spelled out in this argument, which is no operand."""

_TABLE: list[tuple[str | int, CallEffectKind, str]] = [
    # The result is of a fixed type, of the type of the operand at a position, or as the call says.
    ("bool", CallEffectKind.EmbedInfo, "assume"),
    ("bool", _PURE, "isnullptr ignore_loop_partition"),
    ("int32", _READS, "undef"),
    ("int32", _PURE, "q_multiply_shift q_multiply_shift_per_axis dp4a"),
    ("int32", _OPAQUE, "tvm_call_packed tvm_call_packed_lowered tvm_struct_set"),
    ("int32", _OPAQUE, "tvm_call_cpacked tvm_call_cpacked_lowered TVMBackendFreeWorkspace"),
    ("int32", _OPAQUE, "tvm_storage_sync"),
    ("uint32", _OPAQUE, "tvm_warp_activemask"),
    ("void", CallEffectKind.ControlJump, "break_loop continue_loop thread_return"),
    ("void", _OPAQUE, "ptx_commit_group ptx_wait_group ptx_cp_async_barrier create_barriers"),
    ("void", _OPAQUE, "ptx_init_barrier_thread_count ptx_arrive_barrier ptx_wait_barrier"),
    ("void", _OPAQUE, "ptx_arrive_barrier_expect_tx"),
    ("handle", _OPAQUE, "simdgroup_load simdgroup_store simdgroup_multiply_accumulate"),
    ("handle", _OPAQUE, "make_filled_simdgroup_matrix"),
    ("handle", _PURE, "tvm_tuple handle_add_byte_offset"),
    ("handle", CallEffectKind.SpecialCallArg, "tvm_access_ptr"),
    ("handle", _OPAQUE, "tvm_stack_alloca tvm_stack_make_shape tvm_stack_make_array"),
    ("handle", _OPAQUE, "TVMBackendAllocWorkspace tvm_throw_last_error tvm_thread_allreduce"),
    ("handle", _OPAQUE, "tvm_load_matrix_sync tvm_store_matrix_sync tvm_fill_fragment"),
    ("handle", _OPAQUE, "tvm_mma_sync tvm_bmma_sync"),
    (0, _PURE, "fabs fma ldexp tvm_thread_invariant"),
    (1, _OPAQUE, "tvm_warp_shuffle tvm_warp_shuffle_up tvm_warp_shuffle_down"),
    (FIRST, _PURE, "type_annotation call_llvm_pure_intrin get_active_lane_mask"),
    (FIRST, _PURE, "vectorlow vectorhigh vectorcombine"),
    (FIRST, _OPAQUE, "call_llvm_intrin mma_store mma_fill"),
    (FIRST, _OPAQUE, "ptx_mma ptx_mma_sp ptx_ldmatrix ptx_cp_async ptx_cp_async_bulk"),
    (LAST, _READS, "tvm_struct_get"),
]


def _builder(name: str, result: str | int, effect: CallEffectKind) -> Callable[..., PrimExpr]:
    op = intrinsic(name, effect)

    def build(*args: Any, dtype: str | None = None, span: Any = None) -> PrimExpr:
        operands = list(args)
        try:
            if dtype is None and result in (FIRST, LAST):
                dtype = operands.pop(0 if result == FIRST else -1)
            elif dtype is None:
                dtype = convert(args[result]).dtype if isinstance(result, int) else result
        except IndexError:
            raise BadTypeError(f"{name} takes more than {len(args)} arguments") from None
        return Call(DataType(dtype), op, list(map(convert, operands)))

    build.__name__ = build.__qualname__ = name
    return build


INTRINSICS = {
    name: _builder(name, result, effect)
    for result, effect, names in _TABLE
    for name in names.split()
}
"""The function that builds a call of `tir.<name>`. Its `dtype=` overrides the table."""


def _described(value: Any) -> Any:
    """A buffer as a packed function receives it."""
    if not isinstance(value, Buffer):
        return value
    shape = INTRINSICS["tvm_stack_make_shape"]
    strides = shape(*value.strides) if value.strides else const(0, INT32)
    return INTRINSICS["tvm_stack_make_array"](
        value.data,
        shape(*value.shape),
        strides,
        len(value.shape),
        const(0, value.dtype),
        value.elem_offset,
    )


def _packed(name: str) -> Callable[..., PrimExpr]:
    build = INTRINSICS[f"tvm_{name}"]
    return lambda *args, **options: build(*map(_described, args), **options)


for _name in ("call_packed", "call_packed_lowered", "call_cpacked", "call_cpacked_lowered"):
    INTRINSICS[_name] = _packed(_name)
