"""All that a target decides: algorithms, layouts, weight packing and default schedules."""
