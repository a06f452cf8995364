"""Object code in memory: loading it with no linker, and reading the failures that it reports."""

from __future__ import annotations

import ctypes
import signal
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import count
from typing import Any

import llvmlite.binding as llvm

from treadle.errors import BadValueError
from treadle.runtime.systems import system

FAULT_VALUES = 6

_serial = count()  # the name of a JIT library can never be used again
_raised: dict[int, BaseException] = {}


class Fault(ctypes.Structure):
    """What a generated function fills in when it fails. `message` has a `%d` for each value."""

    _fields_ = (
        ("message", ctypes.c_char_p),
        ("where", ctypes.c_char_p),
        ("values", ctypes.c_int64 * FAULT_VALUES),
    )

    def keep(self, error: BaseException) -> None:
        """Record what a Python function raised when a kernel called it."""
        _raised.setdefault(ctypes.addressof(self), error)

    def error(self) -> BaseException:
        if ctypes.addressof(self) in _raised:
            return _raised.pop(ctypes.addressof(self))
        text = formatted(self.message.decode(), self.values)
        return BadValueError(f"{self.where.decode()}: {text}" if self.where else text)


def formatted(template: str, values: Sequence[int]) -> str:
    """A failure's message, with as many of the values as it asks for."""
    return template % tuple(values[: template.replace("%%", "").count("%d")])


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Put off Ctrl-C, which could leave llvmlite's lock held, or be lost in a finaliser."""
    handler, arrived = signal.getsignal(signal.SIGINT), []
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    signal.signal(signal.SIGINT, lambda *interrupt: arrived.append(interrupt))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if arrived:
            handler(*arrived[0])


@cache
def _jit() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    jit = system.create_jit()
    # It is never destroyed: workers may still be in its code while the interpreter exits.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(jit))
    return jit


class Library:
    """Loaded object files or LLVM IR, which go when the last function from them is dropped."""

    @uninterrupted()
    def __init__(
        self, objects: Sequence[bytes | str], exports: Iterable[str], imports: Mapping[str, int]
    ) -> None:
        builder = llvm.JITLibraryBuilder().add_current_process()
        for image in objects:
            (builder.add_ir if isinstance(image, str) else builder.add_object_img)(image)
        for name in exports:
            builder.export_symbol(name)
        for name, address in {**system.c_symbols(), **imports}.items():
            builder.import_symbol(name, address)
        try:
            self._tracker = builder.link(_jit(), f"treadle{next(_serial)}")
        except RuntimeError as error:
            raise BadValueError(f"the compiled code cannot be loaded: {error}") from None

    def address(self, name: str) -> int:
        return int(self._tracker[name])

    def function(self, name: str, result: Any, *parameters: Any) -> Any:
        """A callable that releases the GIL while it runs."""
        function: Any = ctypes.CFUNCTYPE(result, *parameters)(self.address(name))
        function.library = self
        return function


def _hold_llvm() -> None:
    llvm.ffi.lib._lock.__enter__()


def _release_llvm() -> None:
    llvm.ffi.lib._lock.__exit__()


def _renew_llvm_lock() -> None:
    llvm.ffi.lib._lock._lock._at_fork_reinit()


# A child would otherwise inherit LLVM in the middle of another thread's call, and its lock held.
system.register_at_fork(
    before=_hold_llvm, after_in_parent=_release_llvm, after_in_child=_renew_llvm_lock
)
