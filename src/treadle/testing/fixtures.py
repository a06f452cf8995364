"""Parameters and fixtures that are declared once and serve every test that names them."""

from __future__ import annotations

import copy
import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pytest

from treadle.errors import BadValueError

JOINT_PARAMETERS: dict[str, tuple[Sequence[Sequence[Any]], Any]] = {}
"""The rows and ids of each call of `parameters`, by the argument that the plugin fills in."""


def parameter(*values: Any, ids: Any = None, by_dict: Mapping[str, Any] | None = None) -> Any:
    """A fixture that runs each test that uses it once for each value."""
    if by_dict is not None:
        if values or ids:
            raise BadValueError("give a parameter either values and ids, or by_dict")
        ids, values = list(by_dict), tuple(by_dict.values())

    def value(request: pytest.FixtureRequest) -> Any:
        return request.param

    return pytest.fixture(params=values, ids=ids, scope="session")(staticmethod(value))


def parameters(*value_sets: Sequence[Any], ids: Any = None) -> list[Any]:
    """Fixtures that vary together: each argument holds one value for each of them."""
    row = f"joint_parameters_{len(JOINT_PARAMETERS)}"
    JOINT_PARAMETERS[row] = value_sets, ids

    def column(position: int) -> Any:
        def value(*instance: Any, **rows: Sequence[Any]) -> Any:
            return rows[row][position]

        value.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
            [
                inspect.Parameter("instance", inspect.Parameter.VAR_POSITIONAL),
                inspect.Parameter(row, inspect.Parameter.KEYWORD_ONLY),
            ]
        )
        return pytest.fixture(value)

    return [column(position) for position in range(len(value_sets[0]))]


def fixture(func: Callable[..., Any] | None = None, *, cache_return_value: bool = False) -> Any:
    """Like `pytest.fixture`. A cached one runs once for equal arguments, and hands out copies."""
    if func is None:
        return functools.partial(fixture, cache_return_value=cache_return_value)
    if not cache_return_value:
        return pytest.fixture(func)
    results: dict[str, Any] = {}

    @functools.wraps(func)
    def cached(*instance: Any, **arguments: Any) -> Any:
        key = repr([(name, id(value)) for name, value in arguments.items()])
        if key not in results:  # the entry keeps the arguments alive, and so their ids distinct
            results[key] = func(*instance, **arguments), arguments
        return copy.deepcopy(results[key][0])

    return pytest.fixture(cached)


def main() -> None:
    """Run the tests of the calling file."""
    file = sys._getframe(1).f_code.co_filename
    sys.exit(pytest.main(["-p", "tvm.testing.plugin", file, *sys.argv[1:]]))
