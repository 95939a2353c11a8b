"""Draws that do not fit on the device: stretches, folders, summaries and the advice on them."""
