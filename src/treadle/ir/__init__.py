"""What every IR shares: nodes, modules and the pass manager."""
