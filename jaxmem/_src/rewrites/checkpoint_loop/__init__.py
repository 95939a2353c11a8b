"""Keep only some steps of a loop, and compute the others again in the backward pass."""
