"""Compute a gradient in forward mode, which keeps nothing for a backward pass."""
