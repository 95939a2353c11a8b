"""Trace a call of the user's function to a program, and answer later calls with a rewrite of it."""
