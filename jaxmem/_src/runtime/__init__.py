"""Watch a loop as it runs."""
