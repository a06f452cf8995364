"""Measurement: where a model's time goes, and a search for schedules that beat the default."""
