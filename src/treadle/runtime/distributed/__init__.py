"""Running on several workers: who holds what, the collectives, and the ways to start workers."""
