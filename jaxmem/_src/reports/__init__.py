"""Explain the memory of a program to a person."""
