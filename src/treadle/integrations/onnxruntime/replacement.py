"""`replace_onnxruntime`: Treadle runs the sessions that libraries build for themselves.

ONNX Runtime's classes are changed in place. So it does not matter when or how a library imported
them, and subclasses and `isinstance` work as before. An object that Treadle serves has Treadle's
own in its attribute `treadle`, and hands its calls to that. In any other, the attribute is None.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial, wraps
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from inspect import getmembers, isfunction
from types import ModuleType
from typing import Any

from treadle.integrations.onnxruntime.environment import set_seed
from treadle.integrations.onnxruntime.guest import GuestBinding, GuestSession, log, title_of
from treadle.integrations.onnxruntime.session import InferenceSession

_NAME, _API_VERSION = "onnxruntime", "1.32.0"
_ATTRIBUTES = (
    "_model_path _model_bytes _sess_options _providers _provider_options _enable_fallback "
    "_inputs_meta _outputs_meta _overridable_initializers _model_meta _sess"
)

_active: list[Replacement] = []


class Replacement:
    """It lasts until `undo()`, or the end of a `with` block. Its sessions stay with Treadle."""

    def __init__(self, is_strict: bool) -> None:
        self.is_strict = is_strict
        _active.append(self)

    def undo(self) -> None:
        with suppress(ValueError):
            _active.remove(self)
        if not _active and sys.modules.get(_NAME) is _stand_in():
            del sys.modules[_NAME]

    def __enter__(self) -> Replacement:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def replace_onnxruntime(*, strict: bool = False) -> Replacement:
    """From now on, `onnxruntime.InferenceSession` compiles its model with Treadle.

    What Treadle refuses stays with ONNX Runtime, and the logger `treadle.onnxruntime` says why.
    With `strict`, it is an error instead. If ONNX Runtime is not installed, `import onnxruntime`
    gives Treadle's classes.
    """
    if find_spec(_NAME) is None:
        sys.modules[_NAME] = _stand_in()
    elif (ort := import_module(_NAME)).InferenceSession is not InferenceSession:
        _patch(ort)
    return Replacement(strict)


@cache
def _stand_in() -> ModuleType:
    module = module_from_spec(ModuleSpec(_NAME, None, is_package=True))
    vars(module).update(
        __version__=_API_VERSION, __getattr__=partial(getattr, sys.modules["treadle"])
    )
    return module


@cache
def _patch(ort: Any) -> None:
    """Once and for good, since sessions outlive a replacement. With none active, it is inert."""
    session, binding = ort.InferenceSession, ort.IOBinding
    create, set_providers = session.__init__, session.set_providers
    bind, seed = binding.__init__, ort.set_seed

    @wraps(create)
    def new_session(
        self: Any,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        *,
        treadle: bool = True,
        **kwargs: Any,
    ) -> None:
        given = path_or_bytes, sess_options, providers, provider_options
        self.treadle = None
        if not (treadle and _active):
            create(self, *given, **kwargs)
            return
        is_strict = _active[-1].is_strict
        ours = partial(GuestSession, *given, is_strict=is_strict)
        _serve(self, path_or_bytes, is_strict, ours, partial(create, self, *given, **kwargs))

    @wraps(set_providers)
    def new_providers(self: Any, providers: Any = None, provider_options: Any = None) -> None:
        if self.treadle is None:
            set_providers(self, providers, provider_options)
            return
        guest: GuestSession = self.treadle

        def ours() -> GuestSession:
            guest.set_providers(providers, provider_options)
            return guest

        source = guest._model_path or guest._model_bytes
        theirs = partial(create, self, source, guest._sess_options, providers, provider_options)
        _serve(self, source, guest._is_strict, ours, theirs)

    @wraps(bind)
    def new_binding(self: Any, session: Any) -> None:
        if (guest := getattr(session, "treadle", None)) is None:
            bind(self, session)
        self.treadle = guest and GuestBinding(guest)

    @wraps(seed)
    def new_seed(number: int) -> None:
        seed(number)
        set_seed(number)

    for kind in session, binding:
        kind.treadle = None
        for name, method in getmembers(kind, isfunction):
            if not name.startswith("_") and name != "io_binding":  # which makes their class
                setattr(kind, name, _forwarded(name, method))
    session.__init__, session.set_providers = new_session, new_providers
    binding.__init__, ort.set_seed = new_binding, new_seed


def _serve(
    session: Any,
    source: object,
    is_strict: bool,
    ours: Callable[[], GuestSession],
    theirs: Callable[[], None],
) -> None:
    """Give ONNX Runtime's object what `ours` makes, or else let `theirs` set it up."""
    try:
        guest = ours()
    except Exception as error:  # even a fault of the compiler's must not stop the program
        if is_strict:
            raise
        reason = str(error)
    else:
        session.treadle = guest
        vars(session).update({name: getattr(guest, name) for name in _ATTRIBUTES.split()})
        log.info("Treadle runs %s", title_of(source))
        return
    theirs()
    session.treadle = None
    log.warning("%s stays with ONNX Runtime: %s", title_of(source), reason)


def _forwarded(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (guest := self.treadle) is None:
            return original(self, *args, **kwargs)
        return (getattr(guest, name, None) or getattr(guest.native, name))(*args, **kwargs)

    return method
