"""Rewrites of a whole program, one to a file."""
