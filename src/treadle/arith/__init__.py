"""Integer reasoning: simplification, bounds, integer sets and affine maps."""
