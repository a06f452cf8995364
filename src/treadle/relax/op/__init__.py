"""Relax's operators, each defined in one place."""
