"""Code for the ways in which a function can fail."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.codegen.llvm.arithmetic import Arithmetic
from treadle.codegen.llvm.builder import ModuleBuilder, Value
from treadle.errors import BadValueError
from treadle.runtime.native import FAULT_VALUES


class Failures(Arithmetic):
    """Each function takes `%fault` first, and returns 0, or else 1 with that record filled in."""

    def __init__(self, module: ModuleBuilder) -> None:
        super().__init__(module)
        self.heap: list[Value] = []
        """What has to be freed before the function returns."""
        self.where: str | None = None
        """The part of the model that this code stands for."""

    def require(self, condition: Value, message: str | None, values: Sequence[Value] = ()) -> None:
        """Return a failure unless the condition holds. No message: a callee has recorded one."""
        failed, fine = self.label("failed"), self.label("fine")
        likely = self.call("@llvm.expect.i1", "i1", [("i1", condition), ("i1", "true")])
        self.do(f"br i1 {likely}, label %{fine}, label %{failed}")
        with self.region(failed):
            if message is not None:
                self._record(message, values)
            if self.where is not None:
                self.do(f"store ptr {self.module.string(self.where)}, ptr {self._fault_field(1)}")
            self.leave(1)
        self.start(fine)

    def _record(self, message: str, values: Sequence[Value]) -> None:
        if len(values) > FAULT_VALUES:
            raise BadValueError(f"an error message can show at most {FAULT_VALUES} values")
        # Of the threads that fail at once, the first to set the message sets the values too.
        text = self.module.string(message)
        claim = self.value(f"cmpxchg ptr %fault, ptr null, ptr {text} seq_cst seq_cst")
        first, done = self.label("first"), self.label("done")
        claimed = self.value(f"extractvalue {{ptr, i1}} {claim}, 1")
        self.do(f"br i1 {claimed}, label %{first}, label %{done}")
        with self.region(first):
            for position, value in enumerate(values, 2):
                self.do(f"store i64 {value}, ptr {self._fault_field(position)}")
            self.do(f"br label %{done}")
        self.start(done)

    def _fault_field(self, position: int) -> Value:
        return self.pure(f"getelementptr i64, ptr %fault, i64 {position}")

    def leave(self, status: int) -> None:
        for pointer in self.heap:
            self.call("@free", "void", [("ptr", pointer)])
        self.do(f"ret i32 {status}")

    def check_status(self, status: Value) -> None:
        self.require(self.pure(f"icmp eq i32 {status}, 0"), None)
