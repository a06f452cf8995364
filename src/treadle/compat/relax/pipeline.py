"""`tvm.relax.pipeline`."""

from treadle.driver.pipeline import (
    get_default_pipeline,
    get_pipeline,
    register_pipeline,
    zero_pipeline,
)

default_build_pipeline = get_default_pipeline
