"""Trace a call to a jaxpr, walk it, evaluate it again, and find its source lines."""
