"""Makes `import tvm` give Treadle's implementation of TVM 0.23's module tree.

This is one file rather than a package, so that installing Treadle overwrites nothing of an
installed Apache TVM. It replaces itself in `sys.modules` with `treadle/compat`.
"""

import importlib.util
import sys
from pathlib import Path

import treadle

_spec = importlib.util.spec_from_file_location(
    __name__, Path(treadle.__file__).parent / "compat" / "__init__.py"
)
assert _spec is not None
assert _spec.loader is not None
sys.modules[__name__] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(sys.modules[__name__])
