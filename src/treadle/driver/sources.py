"""Whatever `treadle.compile` accepts, as an IRModule."""

from __future__ import annotations

import os
import runpy
import sys
from collections.abc import Mapping
from importlib.util import find_spec
from numbers import Integral
from pathlib import Path
from typing import Any

from treadle import tir
from treadle.driver.files import HUB, local_path
from treadle.errors import BadKeyError, BadTypeError, BadValueError, Error, UnsupportedError
from treadle.ir.expr import BaseFunc
from treadle.ir.late import late
from treadle.ir.module import IRModule
from treadle.passes import BindSymbolicVars
from treadle.passes.quantize_weights import require_format, with_quantization
from treadle.relax.expr import Function
from treadle.relax.sizes import used_sizes
from treadle.runtime import artifact
from treadle.runtime.model import ENTRY

# These import onnx and torch, which are slow to load.
_from_onnx_file = late("treadle.frontend.onnx:from_file")
_from_onnx = late("treadle.frontend.onnx:from_onnx")
_read_program = late("treadle.frontend.torch:read_program")
_from_program = late("treadle.frontend.torch:from_exported_program")
_export = late("treadle.frontend.torch.modules:export")


def import_source(source: Any, dims: Mapping[str, int], quantize: str | None = None) -> IRModule:
    """A module whose function `main` is the model, with the named sizes in `dims` pinned."""
    require_format(quantize)  # before the model is read
    return with_quantization(_imported(source, dims), quantize)


def exported(source: Any, example_inputs: Any) -> Any:
    """A PyTorch module as a program for inputs like these. Any other source is left as it is."""
    is_module = "torch" in sys.modules and isinstance(source, sys.modules["torch"].nn.Module)
    if is_module and example_inputs is None:
        raise BadTypeError("a module needs example inputs, or to go through torch.export.export")
    if not is_module and example_inputs is not None:
        raise BadTypeError(
            f"example inputs are for a torch.nn.Module, not a {type(source).__name__}; "
            "the other arguments go by name, as in target=..."
        )
    return _export(source, example_inputs) if is_module else source


def _imported(source: Any, dims: Mapping[str, int]) -> IRModule:
    if isinstance(source, str | os.PathLike):
        path = local_path(source)
        if artifact.is_artifact(path):
            raise BadValueError(f"{path} is already compiled: open it with treadle.load")
        match path.suffix.lower():
            case ".py":
                source = _read_script(path)
            case ".pt2":
                source = _read_exported(path)
            case _:
                return _from_onnx_file(path, dims)  # type: ignore[no-any-return]
    if isinstance(source, Function):
        source = IRModule({ENTRY: source.without_attr("global_symbol")})
    if isinstance(source, IRModule):
        return _pinned(source, dims)
    if "onnx" in sys.modules and isinstance(source, sys.modules["onnx"].ModelProto):
        return _from_onnx(source, dims=dims)  # type: ignore[no-any-return]
    if "torch" in sys.modules and isinstance(source, sys.modules["torch"].export.ExportedProgram):
        return _from_program(source, dims=dims)  # type: ignore[no-any-return]
    raise BadTypeError(
        f"cannot compile a {type(source).__name__}: give a path, an {HUB} address, an "
        "onnx.ModelProto, a torch.nn.Module, what torch.export.export makes of one, or an IRModule"
    )


def _read_exported(path: Path) -> Any:
    if find_spec("torch") is None:
        raise UnsupportedError(f"{path} needs PyTorch: pip install 'treadle[torch]'")
    return _read_program(path)


def _read_script(path: Path) -> IRModule | BaseFunc:
    """Run a TVMScript file, and take the module that it defines, or else its one function."""
    try:
        defined = runpy.run_path(str(path)).values()
    except Error:
        raise
    except (Exception, SystemExit) as error:
        raise BadValueError(f"cannot run {path}: {type(error).__name__}: {error}") from error
    for kind in (IRModule, Function):
        found = list({id(value): value for value in defined if isinstance(value, kind)}.values())
        if len(found) > 1:
            raise BadValueError(
                f"{path} defines {len(found)} of {kind.__name__}, and should define one"
            )
        if found:
            return found[0]
    raise BadValueError(f"{path} defines no IRModule and no Relax function")


def _pinned(mod: IRModule, dims: Mapping[str, int]) -> IRModule:
    if ENTRY not in mod or not isinstance(mod[ENTRY], Function):
        raise BadValueError(f"a model is a module with a Relax function named {ENTRY!r}")
    sizes = used_sizes(*(param.struct_info for param in mod[ENTRY].params))
    names = [size.name for size in sizes]
    for name, value in dims.items():
        if name not in names:
            raise BadKeyError(f"the model has no size named {name!r}; it has {names}")
        if not isinstance(value, Integral) or value < 0:
            raise BadValueError(f"the size {name!r} must be a whole number, not {value!r}")
    values: dict[str | tir.Var, tir.ExprLike] = {
        size: tir.index(int(dims[size.name])) for size in sizes if size.name in dims
    }
    return BindSymbolicVars(values, ENTRY)(mod) if values else mod
