"""`pytest -p tvm.testing.plugin`."""

from treadle.testing.plugin import (
    dev,
    pytest_collection_modifyitems,
    pytest_configure,
    pytest_generate_tests,
)
