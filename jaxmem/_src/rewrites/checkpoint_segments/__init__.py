"""Cut straight-line code into segments, and compute each again in the backward pass."""
