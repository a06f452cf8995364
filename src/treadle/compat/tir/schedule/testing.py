"""`tvm.tir.schedule.testing`."""

from treadle.testing.schedules import (
    assert_structural_equal_ignore_global_symbol,
    verify_trace_roundtrip,
)
