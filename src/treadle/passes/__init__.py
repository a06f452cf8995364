"""Passes from Relax to Relax."""
