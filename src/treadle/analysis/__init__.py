"""Facts about TensorIR: access regions, dependences and well-formedness."""
