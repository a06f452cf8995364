"""From lowered TensorIR to machine code."""
