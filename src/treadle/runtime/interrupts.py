"""Lets Ctrl-C, or any signal that Python handles, stop a native loop.

A loop calls `poll` at each step. A few times a second, on the main thread, that has Python run the
handlers of the signals that have arrived. It is native code since a callback would not do: Python
would raise the handler's exception on entering it, where nothing can catch that.
"""

from __future__ import annotations

import ctypes
import math
import threading
from functools import cache

from treadle.runtime.native import Library
from treadle.runtime.systems import system

POLL = "treadle_poll_v1"
INTERRUPTED = "a signal's handler has stopped the loop"
"""The message of the failure that `reraise` stands in for."""

_INTERVAL_NANOSECONDS = 50_000_000
_PYTHON = """PyThread_get_thread_ident PyGILState_Ensure PyGILState_Release PyErr_CheckSignals
    PyErr_Fetch"""
_CLOCK, _LONG = system.clock, f"i{8 * ctypes.sizeof(ctypes.c_ulong)}"

_SOURCE = f"""
@state = external global {{ i64, i64, ptr, ptr, ptr }}
declare i32 @{_CLOCK.function}({"i32, " * len(_CLOCK.arguments)}ptr)
declare {_LONG} @PyThread_get_thread_ident()
declare i32 @PyGILState_Ensure()
declare void @PyGILState_Release(i32)
declare i32 @PyErr_CheckSignals()
declare void @PyErr_Fetch(ptr, ptr, ptr)

define i32 @{POLL}() nounwind {{
  %time = alloca [2 x i64]
  %self = call {_LONG} @PyThread_get_thread_ident()
  %main = load {_LONG}, ptr @state
  %is_main = icmp eq {_LONG} %self, %main
  br i1 %is_main, label %clock, label %fine
clock:
  %second_at = getelementptr i64, ptr %time, i64 1
  store i64 0, ptr %second_at
  call i32 @{_CLOCK.function}({"".join(f"i32 {x}, " for x in _CLOCK.arguments)}ptr %time)
  %first = load i64, ptr %time
  %second = load i64, ptr %second_at
  %whole = mul i64 %first, {math.ceil(_CLOCK.tick)}
  %now = add i64 %whole, %second
  %due_at = getelementptr i64, ptr @state, i64 1
  %due = load i64, ptr %due_at
  %is_early = icmp slt i64 %now, %due
  br i1 %is_early, label %fine, label %handle
handle:
  %next = add i64 %now, {_INTERVAL_NANOSECONDS}
  store i64 %next, ptr %due_at
  %gil = call i32 @PyGILState_Ensure()
  %status = call i32 @PyErr_CheckSignals()
  %type = getelementptr i64, ptr @state, i64 2
  %value = getelementptr i64, ptr @state, i64 3
  %traceback = getelementptr i64, ptr @state, i64 4
  call void @PyErr_Fetch(ptr %type, ptr %value, ptr %traceback)
  call void @PyGILState_Release(i32 %gil)
  ret i32 %status
fine:
  ret i32 0
}}
"""

_state = (ctypes.c_uint64 * 5)(threading.main_thread().ident or 0)
"""The main thread, when it is next to ask, and the three parts of what a handler has raised."""


@cache
def _library() -> Library:
    functions = (getattr(ctypes.pythonapi, name) for name in _PYTHON.split())
    imports = {f.__name__: ctypes.cast(f, ctypes.c_void_p).value or 0 for f in functions}
    return Library([_SOURCE], [POLL], {**imports, "state": ctypes.addressof(_state)})


def poll_address() -> int:
    return _library().address(POLL)


def reraise() -> None:
    """Raise what the handler raised."""
    ctypes.pythonapi.PyErr_Restore(*map(ctypes.c_void_p, _state[2:]))


system.register_at_fork(after_in_child=lambda: _state.__setitem__(0, threading.get_ident()))
