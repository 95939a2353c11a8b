"""Choose a rewrite under a budget, and apply it."""
