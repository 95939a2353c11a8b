"""The public transformations. Each checks its arguments, states a problem, and applies the plan."""
