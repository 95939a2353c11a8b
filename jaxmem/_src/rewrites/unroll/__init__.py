"""Run several steps of a scan in each pass, where launching kernels takes most of the time."""
