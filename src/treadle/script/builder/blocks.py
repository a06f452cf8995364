"""The functions of `T` that make a block: its axes, its signature and its buffers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from treadle import tir
from treadle.analysis import get_block_access_region
from treadle.errors import BadTypeError, BadValueError
from treadle.ir.structural import structural_equal
from treadle.script.builder.frames import IRBuilder, enclosing, innermost
from treadle.script.builder.prim_funcs import (
    PrimFuncFrame,
    bind_parameter,
    buffer,
    current_function,
)
from treadle.script.builder.statements import ForFrame, StmtFrame, emit, integer_range
from treadle.script.syntax import AXIS_LETTERS, AXIS_NAMES


class BlockFrame(StmtFrame):
    def __init__(self, name: str = "", no_realize: bool = False) -> None:
        if not isinstance(name, str):
            raise BadTypeError(f"a block's name is a string, not {type(name).__name__}")
        self.name, self.no_realize = name, no_realize
        self.stmts = []
        self.axes: list[tir.IterVar] = []
        self.values: list[tir.PrimExpr] = []
        self.alloc_buffers: list[tir.Buffer] = []
        self.matches: list[tir.MatchBufferRegion] = []
        self.annotations: dict[str, Any] = {}
        self.given: dict[str, Any] = {}
        """The parts that a block states at most once: reads, writes, where and init."""
        self.function = innermost(PrimFuncFrame)

    def give(self, part: str, value: Any) -> None:
        if part in self.given:
            raise BadValueError(f"this block has a T.{part} already")
        self.given[part] = value

    def finish(self) -> None:
        reads, writes = self.given.get("reads", ()), self.given.get("writes", ())
        block = tir.Block(
            self.axes,
            reads,
            writes,
            self.name,
            self.body,
            self.given.get("init"),
            self.alloc_buffers,
            self.matches,
            self.annotations,
        )
        block._set("span", self.span)
        if self.no_realize and (self.values or "where" in self.given):
            raise BadValueError("a block with no_realize=True has no axis values and no T.where")
        stmt = self._realized(self._completed(block))
        if self.function is not None and not self.axes:
            self.function.as_written[stmt] = self._realized(block)
        emit(stmt)

    def _realized(self, block: tir.Block) -> tir.Stmt:
        predicate = self.given.get("where", True)
        return block if self.no_realize else tir.BlockRealize(self.values, predicate, block)

    def _completed(self, block: tir.Block) -> tir.Block:
        """The block, with the regions that it does not state inferred from its body."""
        visible = None if self.function is None else self.function.visible
        if visible is not None:
            for own in *self.alloc_buffers, *(match.buffer for match in self.matches):
                if visible.get(own.data) is own:
                    del visible[own.data]
        if "reads" in self.given and "writes" in self.given:
            return block
        reads, writes, opaque = get_block_access_region(block, visible)
        if opaque:
            raise BadValueError(
                f"the block {self.name!r} passes on the address of {opaque[0].buffer.name}, so "
                "what it touches cannot be inferred: give both T.reads and T.writes"
            )
        return block.replace(
            reads=self.given.get("reads", reads), writes=self.given.get("writes", writes)
        )


def _block(caller: str) -> BlockFrame:
    return enclosing(BlockFrame, f"T.{caller}", "a T.block")


class Init(StmtFrame):
    """What a reduction does before its first step."""

    def __init__(self) -> None:
        self.stmts = []

    def start(self) -> None:
        _block("init").give("init", None)

    def finish(self) -> None:
        _block("init").given["init"] = self.body


def where(predicate: Any) -> None:
    is_flag = type(predicate) is int and predicate in (0, 1)
    _block("where").give("where", tir.convert(bool(predicate) if is_flag else predicate))


def _regions(given: Sequence[Any]) -> list[tir.BufferRegion]:
    items = given[0] if len(given) == 1 and isinstance(given[0], list | tuple) else given
    regions = [tir.BufferRegion.coerce(item) for item in items]
    for region in regions:
        if not isinstance(region, tir.BufferRegion):
            raise BadTypeError(f"expected a part of a buffer, not {type(region).__name__}")
    return regions


def reads(*buffer_slices: Any) -> None:
    _block("reads").give("reads", _regions(buffer_slices))


def writes(*buffer_slices: Any) -> None:
    _block("writes").give("writes", _regions(buffer_slices))


def block_attr(attrs: Mapping[str, Any]) -> None:
    block = _block("block_attr")
    block.annotations = _merged(block.annotations, attrs)


def _merged(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    merged = {**old, **new}
    for key in old.keys() & new.keys():
        if isinstance(old[key], Mapping) and isinstance(new[key], Mapping):
            merged[key] = _merged(old[key], new[key])
        elif not structural_equal(old[key], new[key]):
            raise BadValueError(f"the annotation {key!r} is {old[key]}, so cannot be {new[key]}")
    return merged


def _made_visible(view: tir.Buffer) -> tir.Buffer:
    if function := innermost(PrimFuncFrame):
        function.visible.setdefault(view.data, view)
    return view


def alloc_buffer(*args: Any, **kwargs: Any) -> tir.Buffer:
    """A buffer, as `T.Buffer` describes it, that the innermost block allocates."""
    owner = innermost(BlockFrame) or current_function("T.alloc_buffer")
    owner.alloc_buffers.append(buffer(*args, **kwargs))
    return _made_visible(owner.alloc_buffers[-1])


def match_buffer(
    param: Any, shape: Any = None, dtype: str | None = None, *args: Any, **kwargs: Any
) -> tir.Buffer:
    """View a parameter, or a part of a buffer, as a buffer that `T.Buffer` describes."""
    source = param if isinstance(param, tir.Var) else _regions([[param]])[0]
    if shape is None:
        if isinstance(source, tir.Var):
            raise BadValueError("T.match_buffer needs a shape to match a handle with")
        shape, dtype = [span.extent for span in source.region], dtype or source.buffer.dtype
    view = buffer(shape, "float32" if dtype is None else dtype, *args, **kwargs)
    if isinstance(source, tir.Var):
        bind_parameter(source, view)
    else:
        _check_match(view, source)
        _block("match_buffer of a region").matches.append(tir.MatchBufferRegion(view, source))
    return _made_visible(view)


def _check_match(view: tir.Buffer, source: tir.BufferRegion) -> None:
    """A view has the extents of its region, less any leading ones that are 1."""
    extents = [span.extent for span in source.region]
    expected = [*[tir.const(1)] * (len(extents) - len(view.shape)), *view.shape]
    if len(expected) != len(extents) or any(
        isinstance(a, tir.IntImm) and isinstance(b, tir.IntImm) and a.value != b.value
        for a, b in zip(expected, extents, strict=True)
    ):
        raise BadValueError(f"a buffer of shape {view.shape} cannot match {source}")


def _add_axis(iter_type: int, domain: tir.Range, value: Any) -> tir.Var:
    block = _block("axis")
    if value is not None:
        block.values.append(tir.convert(value))
        if not block.values[-1].dtype.is_int:
            raise BadTypeError(f"an axis is bound to an integer, not to {value}")
    elif not block.no_realize:
        raise BadValueError("an axis needs its extent, and the value that it is bound to")
    block.axes.append(tir.IterVar(domain, tir.Var("", domain.extent.dtype), iter_type))
    return block.axes[-1].var


def _axis(iter_type: int) -> Callable[..., tir.Var]:
    def declare(dom: Any, binding: Any = None, dtype: str | None = None) -> tir.Var:
        """`dom` is an extent, a start and a stop, or a `T.Range`."""
        if not isinstance(dom, tir.Range):
            ends = dom if isinstance(dom, list | tuple) else [dom]
            dom = integer_range(*(tir.convert(x).astype(dtype) if dtype else x for x in ends))
        return _add_axis(iter_type, dom, binding)

    return declare


def remap(kinds: str, bindings: Sequence[Any], dtype: str | None = None) -> Any:
    """An axis for each loop, with the loop's range: "S" for spatial, "R" for reduction."""
    types = {letter: iter_type for iter_type, letter in AXIS_LETTERS.items()}
    loops = list(bindings) if isinstance(bindings, list | tuple) else [bindings]
    if len(kinds) != len(loops) or not set(kinds) <= set(types):
        raise BadValueError(f'expected "S" or "R" for each of {len(loops)} loops, not {kinds!r}')
    nests = [frame for frame in IRBuilder.current().frames if isinstance(frame, ForFrame)]
    domains = {id(var): domain for nest in nests for var, domain in nest.domains.items()}
    for var in loops:
        if id(var) not in domains:
            raise BadValueError(f"T.axis.remap takes the variables of loops, and {var} is none")
    axes = [_add_axis(types[k], domains[id(var)], var) for k, var in zip(kinds, loops, strict=True)]
    return axes[0] if len(axes) == 1 else axes


axis = SimpleNamespace(
    remap=remap,
    **{name: _axis(kind) for names in (AXIS_NAMES, AXIS_LETTERS) for kind, name in names.items()},
)
