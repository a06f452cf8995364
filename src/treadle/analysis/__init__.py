"""Facts about TensorIR: access regions, dependences and well-formedness."""

from treadle.analysis.access import (
    get_block_access_region,
    get_block_read_write_region,
    with_signature,
)

__all__ = ["get_block_access_region", "get_block_read_write_region", "with_signature"]
