"""`tvm.compile` and its older names. They all run Treadle's one pipeline."""

from typing import Any

from treadle import driver
from treadle.runtime.machine import VirtualMachine


class Executable(VirtualMachine):
    """What TVM's builds return: functions by name, ready to call."""

    def jit(self, **options: Any) -> "Executable":
        return self


def compile(mod: Any, target: Any = None) -> Executable:
    return Executable(driver.build(mod, target))


build = compile
