"""The remedies, one to a folder, and in `maps/` the batching that they share with our maps."""
