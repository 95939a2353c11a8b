"""Watch a running loop for memory that grows."""
