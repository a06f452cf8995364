"""Tensor expressions, and the operator library that is written in them."""
