"""IRBuilder and its stack of frames. A frame collects what is emitted inside a `with` statement."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from treadle import relax, tir
from treadle.errors import BadValueError
from treadle.ir.node import Node
from treadle.ir.span import Span

F = TypeVar("F", bound="Frame")
N = TypeVar("N")

_builders: ContextVar[tuple[IRBuilder, ...]] = ContextVar("ir_builders", default=())


class IRBuilder:
    """Assembles one node from the calls of `T`, `R` and `I` inside `with IRBuilder()`."""

    def __init__(self) -> None:
        self.frames: list[Frame] = []
        self.result: Node | None = None
        self.span: Span | None = None
        """The place in a script that is being parsed. What is emitted remembers it."""

    def __enter__(self) -> Self:
        _builders.set((*_builders.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        _builders.set(_builders.get()[:-1])

    @staticmethod
    def is_in_scope() -> bool:
        return bool(_builders.get())

    @staticmethod
    def current() -> IRBuilder:
        if not _builders.get():
            raise BadValueError("this belongs in a script, or inside `with IRBuilder()`")
        return _builders.get()[-1]

    def get(self) -> Any:
        if self.result is None:
            raise BadValueError("the builder has not finished anything yet")
        return self.result

    def close(self, depth: int) -> None:
        """Finish the open frames, innermost first, until `depth` of them are left."""
        while len(self.frames) > depth:
            frame = self.frames.pop()
            self.span = frame.span
            frame.finish()

    @staticmethod
    def name(s: str, v: N) -> N:
        """Name a variable or a buffer. It is still being built, so nothing has read its name."""
        match v:
            case relax.Var():
                v.vid._set("name_hint", s)
            case tir.IterVar():
                IRBuilder.name(s, v.var)
            case tir.Var():
                v._set("name", s)
            case tir.Buffer():
                v._set("name", s)
                for part in v.data, v.elem_offset:
                    if isinstance(part, tir.Var) and part.name in ("", "_elem_offset"):
                        part._set("name", s + part.name)
            case _:
                raise BadValueError(
                    f"only variables and buffers have names, not {type(v).__name__}"
                )
        return v

    @staticmethod
    def name_many(s: Sequence[str], vs: Sequence[N]) -> list[N]:
        return [IRBuilder.name(name, value) for name, value in zip(s, vs, strict=True)]


class Frame:
    """A scope that is being built."""

    value: Any = None
    """What `with frame as value` binds."""
    span: Span | None = None

    def start(self) -> None:
        """Called just before the frame goes on the stack."""

    def finish(self) -> None:
        """Called when the frame has left the stack: build the node, and hand it on."""

    def open(self) -> Any:
        """Enter the frame. Without `with`, it stays open until the frame around it ends."""
        builder = IRBuilder.current()
        self.start()
        self._depth, self.span = len(builder.frames), builder.span
        builder.frames.append(self)
        return self.value

    def __enter__(self) -> Any:
        return self.open()

    def __exit__(self, kind: object, *exception: object) -> None:
        if kind is None:
            IRBuilder.current().close(self._depth)
        else:
            del IRBuilder.current().frames[self._depth :]


def top_frame() -> Frame | None:
    frames = IRBuilder.current().frames
    return frames[-1] if frames else None


def innermost(kind: type[F]) -> F | None:
    frames = IRBuilder.current().frames if IRBuilder.is_in_scope() else ()
    return next((frame for frame in reversed(frames) if isinstance(frame, kind)), None)


def enclosing(kind: type[F], caller: str, place: str) -> F:
    """The innermost frame of a kind, which `caller` needs."""
    frame = innermost(kind)
    if frame is None:
        raise BadValueError(f"{caller} belongs inside {place}")
    return frame


@dataclass(frozen=True)
class MetaVar:
    """`x = T.meta_var(value)` makes `x` another name for a value, and adds nothing to the IR."""

    value: Any

    def __iter__(self) -> Iterator[MetaVar]:
        return map(MetaVar, self.value)
