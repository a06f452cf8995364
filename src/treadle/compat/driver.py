"""`tvm.compile` and its older names. They all run Treadle's one pipeline."""

from typing import Any

from treadle.driver.build import build as build_executable
from treadle.errors import BadValueError, UnsupportedError
from treadle.ir.transform import Pass, Sequential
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


def get_tir_pipeline(name: str = "default") -> Pass:
    """The steps of lowering follow any pipeline of TensorIR, so the default one adds nothing."""
    if name != "default":
        raise BadValueError(f'a pipeline of TensorIR is a pass or "default", not {name!r}')
    return Sequential(name="tir_pipeline")


def get_default_tir_pipeline(target: Any) -> Pass:
    return get_tir_pipeline()


def compile(
    mod: Any, target: Any = None, *, relax_pipeline: Any = "default", tir_pipeline: Any = "default"
) -> Executable:
    if not isinstance(tir_pipeline, Pass):
        get_tir_pipeline(tir_pipeline or "default")
    last = [tir_pipeline] if isinstance(tir_pipeline, Pass) else []
    return Executable(Module(build_executable(mod, target, relax_pipeline, last)))


def build(mod: Any, target: Any = None, pipeline: Any = "default") -> Module:
    return compile(mod, target, tir_pipeline=pipeline).mod


def relax_build(
    mod: Any,
    target: Any = None,
    params: Any = None,
    relax_pipeline: Any = "default",
    tir_pipeline: Any = "default",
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
    return compile(mod, target, relax_pipeline=relax_pipeline, tir_pipeline=tir_pipeline, **options)
