"""Code for the ways in which a function can fail."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.codegen.llvm.builder import FunctionBuilder, Value
from treadle.errors import BadValueError
from treadle.runtime.native import FAULT_VALUES


class Failures:
    """Each function takes `%fault` first, and returns 0, or else 1 with that record filled in."""

    def __init__(self, out: FunctionBuilder) -> None:
        self.out = out
        self.heap: list[Value] = []
        """What has to be freed before the function returns."""
        self.where: str | None = None
        """The part of the model that this code stands for."""

    def require(self, condition: Value, message: str | None, values: Sequence[Value] = ()) -> None:
        """Return a failure unless the condition holds. No message: a callee has recorded one."""
        out = self.out
        failed, fine = out.label("failed"), out.label("fine")
        likely = out.call("@llvm.expect.i1", "i1", [("i1", condition), ("i1", "true")])
        out.do(f"br i1 {likely}, label %{fine}, label %{failed}")
        with out.region(failed):
            if message is not None:
                self._record(message, values)
            if self.where is not None:
                out.do(f"store ptr {out.module.string(self.where)}, ptr {self._fault_field(1)}")
            self.leave(1)
        out.start(fine)

    def _record(self, message: str, values: Sequence[Value]) -> None:
        out = self.out
        if len(values) > FAULT_VALUES:
            raise BadValueError(f"an error message can show at most {FAULT_VALUES} values")
        # Of the threads that fail at once, the first to set the message sets the values too.
        text = out.module.string(message)
        claim = out.value(f"cmpxchg ptr %fault, ptr null, ptr {text} seq_cst seq_cst")
        first, done = out.label("first"), out.label("done")
        claimed = out.value(f"extractvalue {{ptr, i1}} {claim}, 1")
        out.do(f"br i1 {claimed}, label %{first}, label %{done}")
        with out.region(first):
            for position, value in enumerate(values, 2):
                out.do(f"store i64 {value}, ptr {self._fault_field(position)}")
            out.do(f"br label %{done}")
        out.start(done)

    def _fault_field(self, position: int) -> Value:
        return self.out.pure(f"getelementptr i64, ptr %fault, i64 {position}")

    def leave(self, status: int) -> None:
        for pointer in self.heap:
            self.out.call("@free", "void", [("ptr", pointer)])
        self.out.leave(status)

    def check_status(self, status: Value) -> None:
        self.require(self.out.pure(f"icmp eq i32 {status}, 0"), None)
