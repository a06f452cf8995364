"""`tvm.relax.pipeline`."""

from treadle.driver.pipeline import (
    dataflow_lower_passes,
    default_build_pipeline,
    finalize_passes,
    get_default_pipeline,
    get_pipeline,
    legalize_passes,
    library_dispatch_passes,
    register_pipeline,
    static_shape_tuning_pipeline,
    zero_pipeline,
)
