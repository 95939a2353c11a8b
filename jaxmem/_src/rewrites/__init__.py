"""The remedies, one to a folder. `maps/` holds the batching that jaxmem's own maps use."""
