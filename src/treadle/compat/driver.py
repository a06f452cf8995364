"""`tvm.compile` and its older names. They all run Treadle's one pipeline."""

from typing import Any

from treadle import driver
from treadle.errors import BadValueError, UnsupportedError
from treadle.runtime.module import Module


class Executable(Module):
    """What `tvm.compile` returns. TVM's has to be linked by `jit`; this one is ready to call."""

    def __init__(self, mod: Module) -> None:
        super().__init__(mod.executable)
        self.mod = mod
        self._jitted_mod: Module | None = None

    def jit(self, *, force_recompile: bool = False, **linking: Any) -> Module:
        if force_recompile or self._jitted_mod is None:
            self._jitted_mod = Module(self.executable)
        return self._jitted_mod


def compile(mod: Any, target: Any = None, *, relax_pipeline: Any = "default") -> Executable:
    return Executable(Module(driver.build(mod, target, relax_pipeline)))


def build(mod: Any, target: Any = None) -> Module:
    return Module(driver.build(mod, target))


def relax_build(
    mod: Any,
    target: Any = None,
    params: Any = None,
    relax_pipeline: Any = "default",
    *,
    exec_mode: str = "bytecode",
    **options: Any,
) -> Executable:
    """`relax.build`. There is one virtual machine, whichever `exec_mode` is asked for."""
    if exec_mode not in ("bytecode", "compiled"):
        raise BadValueError(f'exec_mode is "bytecode" or "compiled", not {exec_mode!r}')
    if params:
        raise UnsupportedError("a build takes no `params`: bind them first, with BindParams")
    if options.pop("system_lib", None):
        raise UnsupportedError("Treadle makes no system library: use export_library")
    return compile(mod, target, relax_pipeline=relax_pipeline, **options)
