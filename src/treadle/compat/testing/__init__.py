"""`tvm.testing`."""

from typing import Any

from treadle.testing.comparison import (
    CompareBeforeAfter,
    assert_allclose,
    assert_prim_expr_equal,
    check_numerical_grads,
)
from treadle.testing.fixtures import fixture, main, parameter, parameters
from treadle.testing.requirements import (
    device_enabled,
    enabled_targets,
    exclude_targets,
    known_failing_targets,
    parametrize_targets,
    requires,
    requires_package,
    skip_if_32bit,
    slow,
    uses_gpu,
)


def __getattr__(name: str) -> Any:
    if (feature := name.removeprefix("requires_")) == name:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return requires(feature)
