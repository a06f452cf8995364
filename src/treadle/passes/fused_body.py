"""Joins the kernels that a group calls into one PrimFunc, which runs their loop nests in turn.

Intermediate tensors become allocated buffers. It is for a schedule to inline them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from treadle import tir
from treadle.errors import BadValueError
from treadle.ir.names import NameSupply
from treadle.ir.node import Node
from treadle.ir.structural import StructuralKey
from treadle.ir.traversal import rewrite


@dataclass(eq=False)
class Storage:
    """A tensor of the group. Its buffer is declared when a kernel first touches it."""

    name: str
    shape: Sequence[tir.PrimExpr]
    is_input: bool = False
    buffer: tir.Buffer | None = None

    def view(self, formal: tir.Buffer) -> tir.Buffer:
        """The buffer that stands for a kernel's parameter `formal`."""
        if self.buffer is None:
            keeps_offset = not self.is_input and isinstance(formal.elem_offset, tir.IntImm)
            self.buffer = tir.decl_buffer(
                self.shape,
                formal.dtype,
                self.name,
                elem_offset=formal.elem_offset if keeps_offset else None,
                scope=formal.scope(),
                axis_separators=formal.axis_separators,
            )
        if _layout(self.buffer) != _layout(formal):
            raise BadValueError(
                f"Inconsistent buffers {_layout(self.buffer)} and {_layout(formal)} (dtype, rank, "
                f"axis separators) are mapped to the same relax var: {self.name}"
            )
        return self.buffer


def _layout(buffer: tir.Buffer) -> tuple[str, int, list[int]]:
    return str(buffer.dtype), len(buffer.shape), list(buffer.axis_separators)


class FusedBody:
    """The body of a PrimFunc, which grows by one inlined kernel at a time."""

    def __init__(self) -> None:
        self.nests: list[tir.Stmt] = []
        self.allocated: list[tir.Buffer] = []
        self.annotations: dict[str, Any] = {}
        self.block_names = NameSupply(["root"])
        self.buffer_names = NameSupply()

    def inline(
        self, kernel: tir.PrimFunc, tensors: Sequence[Storage], scalars: Sequence[tir.PrimExpr]
    ) -> None:
        """Append a copy of `kernel` that shares no variable with it."""
        known: dict[Node, Node] = {}
        for param, tensor in zip(kernel.params, tensors, strict=False):
            formal = kernel.buffer_map[param]
            _bind_buffer(formal, tensor.view(formal), known)
        for param, value in zip(kernel.params[len(tensors) :], scalars, strict=True):
            known[param] = value.astype(param.dtype)
        body = kernel.body
        if isinstance(body, tir.BlockRealize) and _is_root(body):
            self.allocated += [self._copy(buffer, known) for buffer in body.block.alloc_buffers]
            self.annotations.update(body.block.annotations)
            body = body.block.body
        self.nests.append(self._copy(body, known))

    def _copy(self, root: Node, known: dict[Node, Node]) -> Any:
        def renew(old: Node) -> Node | None:
            if not isinstance(old, tir.Var | tir.Buffer):
                return None
            if old not in known:
                known[old] = self._fresh(old, known)
            return known[old]

        def rename(new: Node) -> Node | None:
            if isinstance(new, tir.Block):
                name = self.block_names.fresh_name(new.name_hint)
                return new.replace(name_hint=name, reads=_distinct(new.reads))
            return None

        return rewrite(root, rename, before=renew)

    def _fresh(self, old: tir.Var | tir.Buffer, known: dict[Node, Node]) -> Node:
        if isinstance(old, tir.Buffer):
            copied = old.map_children(lambda part: self._copy(part, known))
            return copied.replace(name=self.buffer_names.fresh_name(old.name))
        return old.renamed()

    def finish(
        self, params: Sequence[tir.Buffer | tir.Var], attrs: Mapping[str, Any]
    ) -> tir.PrimFunc:
        passed = set(params)
        scratch = [buffer for buffer in self.allocated if buffer not in passed]
        body = tir.sequence(self.nests)
        root = tir.Block([], [], [], "root", body, None, scratch, (), self.annotations)
        return tir.PrimFunc(params, tir.BlockRealize([], tir.const(True), root), attrs=attrs)


def _distinct(regions: Sequence[tir.BufferRegion]) -> Sequence[tir.BufferRegion]:
    """Without the repeats that come of passing one tensor for two parameters."""
    if len({region.buffer for region in regions}) == len(regions):
        return regions
    return [key.value for key in dict.fromkeys(map(StructuralKey, regions))]


def _is_root(realize: tir.BlockRealize) -> bool:
    block = realize.block
    always = isinstance(realize.predicate, tir.IntImm) and realize.predicate.value
    return bool(always) and not (block.iter_vars or block.match_buffers or block.init)


def _bind_buffer(formal: tir.Buffer, actual: tir.Buffer, known: dict[Node, Node]) -> None:
    """Record what a parameter stands for, and so do the variables that it defines."""
    known[formal] = actual
    known[formal.data] = actual.data
    pairs = [*zip(formal.shape, actual.shape, strict=True), (formal.elem_offset, tir.index(0))]
    stride = tir.index(1)
    for declared, extent in zip(formal.strides[::-1], actual.shape[::-1], strict=False):
        pairs.append((declared, stride))
        stride *= extent
    for declared, value in pairs:
        if isinstance(declared, tir.Var):
            known.setdefault(declared, value.astype(declared.dtype))
