"""Schedules: checked, traced rewrites of a PrimFunc that keep its meaning."""
