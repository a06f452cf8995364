"""The pass manager. A pass maps a module to a new one, under the current `PassContext`."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ClassVar, Self, TypeVar

from treadle.errors import BadKeyError, BadTypeError
from treadle.ir.expr import BaseFunc
from treadle.ir.instrument import PassInstrument
from treadle.ir.late import load
from treadle.ir.module import IRModule
from treadle.ir.structural import structural_equal

F = TypeVar("F", bound=BaseFunc)


@dataclass(frozen=True)
class PassInfo:
    opt_level: int
    name: str
    required: Sequence[str] = ()
    traceable: bool = False

    def __str__(self) -> str:
        return f"pass name: {self.name}, opt_level: {self.opt_level}"


class PassContext:
    """The options and instruments under which passes run. Each thread has its own."""

    _options: ClassVar[dict[str, Any]] = {}
    _stack: ClassVar[ContextVar[tuple[PassContext, ...]]] = ContextVar("passes", default=())

    def __init__(
        self,
        opt_level: int = 2,
        required_pass: Sequence[str] | None = None,
        disabled_pass: Sequence[str] | None = None,
        instruments: Sequence[PassInstrument] | None = None,
        config: Mapping[str, Any] | None = None,
    ) -> None:
        self.opt_level = opt_level
        self.required_pass = list(required_pass or ())
        self.disabled_pass = list(disabled_pass or ())
        self.instruments = list(instruments or ())
        self.config = dict(config or {})
        if self.config.keys() - self._options.keys():
            for package in "driver.build", "passes.tvm_api":  # which declare what they read
                load(f"treadle.{package}")
        for key in self.config.keys() - self._options.keys():
            raise BadKeyError(f"there is no option {key!r}; there are {sorted(self._options)}")

    @classmethod
    def declare_option(cls, key: str, default: Any) -> Callable[[], Any]:
        """Allow `key` in `config`, and return a function that reads its current value."""
        cls._options[key] = default
        return lambda: cls.current().config.get(key, default)

    @classmethod
    def list_configs(cls) -> dict[str, dict[str, str]]:
        return {key: {"type": type(value).__name__} for key, value in cls._options.items()}

    @classmethod
    def current(cls) -> PassContext:
        if not cls._stack.get():
            cls._stack.set((cls(),))
        return cls._stack.get()[-1]

    @property
    def options(self) -> dict[str, Any]:
        """The arguments that make this context again, without its instruments."""
        return {
            "opt_level": self.opt_level,
            "required_pass": self.required_pass,
            "disabled_pass": self.disabled_pass,
            "config": dict(sorted(self.config.items())),
        }

    def __enter__(self) -> Self:
        self.current()
        self._enter_instruments()
        self._stack.set((*self._stack.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.set(self._stack.get()[:-1])
        self._exit_instruments()

    def override_instruments(self, instruments: Sequence[PassInstrument] | None) -> None:
        self._exit_instruments()
        self.instruments = list(instruments or ())
        self._enter_instruments()

    # An instrument that fails to enter or to exit takes all of them out of the context.

    def _enter_instruments(self) -> None:
        waiting, self.instruments = self.instruments, []
        try:
            for instrument in waiting:
                instrument.enter_pass_ctx()
                self.instruments.append(instrument)
        except BaseException:
            self._exit_instruments()
            self.instruments = []
            raise

    def _exit_instruments(self) -> None:
        entered, self.instruments = self.instruments, []
        for instrument in entered:
            instrument.exit_pass_ctx()
        self.instruments = entered

    def enables(self, info: PassInfo) -> bool:
        """Whether a `Sequential` runs this pass."""
        if info.name in self.disabled_pass:
            return False
        return info.name in self.required_pass or info.opt_level <= self.opt_level


class Pass:
    """Call a pass on a module to get the transformed module. The argument is left as it was."""

    def __init__(self, info: PassInfo) -> None:
        self.info = info

    def run(self, mod: IRModule, ctx: PassContext) -> IRModule:
        """Transform `mod`, which is a copy that the pass may change."""
        raise NotImplementedError

    def __call__(self, mod: IRModule) -> IRModule:
        if not isinstance(mod, IRModule):
            raise BadTypeError(f"{self.info.name} takes an IRModule, not {type(mod).__name__}")
        ctx = PassContext.current()
        if self.info.name not in ctx.required_pass:
            votes = [instrument.should_run(mod, self.info) for instrument in ctx.instruments]
            if not all(votes):
                return mod
        for instrument in ctx.instruments:
            instrument.run_before_pass(mod, self.info)
        result = self.run(mod.clone(), ctx)
        if not isinstance(result, IRModule):
            raise BadTypeError(f"{self.info.name} returned {type(result).__name__}, not a module")
        for instrument in ctx.instruments:
            instrument.run_after_pass(result, self.info)
        return result

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.info})"


class ModulePass(Pass):
    def __init__(
        self, transform: Callable[[IRModule, PassContext], IRModule], info: PassInfo
    ) -> None:
        super().__init__(info)
        self._transform = transform

    def run(self, mod: IRModule, ctx: PassContext) -> IRModule:
        return self._transform(mod, ctx)


class FunctionPass(Pass):
    """Transforms each function of one class on its own. A result of None removes the function."""

    def __init__(
        self,
        kind: type[F],
        transform: Callable[[F, IRModule, PassContext], BaseFunc | None],
        info: PassInfo,
    ) -> None:
        super().__init__(info)
        self._kind: type[BaseFunc] = kind
        self._transform: Callable[..., BaseFunc | None] = transform

    def run(self, mod: IRModule, ctx: PassContext) -> IRModule:
        result = mod.clone()
        for var, func in mod.functions.items():
            if isinstance(func, self._kind):
                if (changed := self._transform(func, mod, ctx)) is None:
                    del result[var]
                else:
                    result[var] = changed
        return result


class Sequential(Pass):
    """Runs, in order, those of its passes that the context enables."""

    def __init__(
        self,
        passes: Sequence[Pass] | None = None,
        opt_level: int = 0,
        name: str = "sequential",
        required: Sequence[str] | None = None,
        traceable: bool = False,
    ) -> None:
        super().__init__(PassInfo(opt_level, name, required or (), traceable))
        self.passes = list(passes or ())

    def run(self, mod: IRModule, ctx: PassContext) -> IRModule:
        for step in self.passes:
            if ctx.enables(step.info):
                mod = step(mod)
        return mod


def pass_decorator(build: Callable[[Any, PassInfo], Pass], method: str) -> Callable[..., Any]:
    """Make a decorator such as `module_pass`, for a function or for a class that has `method`."""

    def decorator(
        pass_func: Any = None,
        opt_level: int = 0,
        name: str | None = None,
        required: Sequence[str] | None = None,
        traceable: bool = False,
    ) -> Any:
        def wrap(given: Any) -> Any:
            info = PassInfo(opt_level, name or given.__name__, required or (), traceable)
            if not isinstance(given, type):
                return build(given, info)

            class FromClass(given, Pass):  # type: ignore[misc]
                def __init__(self, *args: Any, **kwargs: Any) -> None:
                    Pass.__init__(self, info)
                    if given.__init__ is not object.__init__:
                        given.__init__(self, *args, **kwargs)

                def run(self, mod: IRModule, ctx: PassContext) -> IRModule:
                    return build(getattr(self, method), info).run(mod, ctx)

            return type(given.__name__, (FromClass,), {"__doc__": given.__doc__})

        return wrap if pass_func is None else wrap(pass_func)

    return decorator


module_pass = pass_decorator(ModulePass, "transform_module")


def ApplyPassToFunction(
    transform: Pass, func_name_regex: str, error_if_no_function_matches_regex: bool = False
) -> Pass:
    """A pass that shows `transform` only the functions whose whole names match."""

    def apply(mod: IRModule, ctx: PassContext) -> IRModule:
        chosen = {
            var: func
            for var, func in mod.functions.items()
            if re.fullmatch(func_name_regex, var.name_hint)
        }
        if error_if_no_function_matches_regex and not chosen:
            known = sorted(mod.global_var_map)
            raise BadKeyError(f"no function matches {func_name_regex!r}; there are {known}")
        # The others may call a private one, so it is public for as long as they are hidden.
        private = {v.name_hint for v, func in chosen.items() if "global_symbol" not in func.attrs}
        part = IRModule(chosen, mod.attrs, mod.global_infos)
        for name in private:
            part[name] = part[name].with_attr("global_symbol", name)
        names = set(part.global_var_map)
        # Instruments see the whole module, before and after this pass, and not the part.
        for var, func in transform.run(part, ctx).functions.items():
            name = var.name_hint
            if name in mod and name not in names and not structural_equal(mod[name], func):
                raise BadKeyError(f"{transform.info.name} made a {name!r}, but the module has one")
            mod[name if name in mod else var] = (
                func.without_attr("global_symbol") if name in private else func
            )
        return mod

    return ModulePass(apply, PassInfo(0, "ApplyPassToFunction"))


def PrintIR(header: str = "") -> Pass:
    """A pass that prints the module and changes nothing."""

    def show(mod: IRModule, ctx: PassContext) -> IRModule:
        print(f"PrintIR({header}):\n{mod}")
        return mod

    return ModulePass(show, PassInfo(0, "PrintIR"))
