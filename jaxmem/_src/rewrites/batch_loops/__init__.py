"""Run loops that are alike and independent as one, under `vmap`."""
