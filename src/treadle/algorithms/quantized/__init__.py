"""Products and convolutions of quantised operands, with weights that stay narrow in memory."""
