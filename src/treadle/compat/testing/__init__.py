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

from .._modules import lazy

_find = lazy(__name__, "utils")


def __getattr__(name: str) -> Any:
    feature = name.removeprefix("requires_")
    return _find(name) if feature == name else requires(feature)
