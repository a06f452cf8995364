"""From TensorIR's blocks and buffers to flat loops over vectors."""
