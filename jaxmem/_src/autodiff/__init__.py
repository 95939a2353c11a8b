"""Our own primitives and derivative rules, with which a rewrite chooses its backward pass."""
