"""Checkpoint scans that share their stacks, as the passes of a second derivative do."""
