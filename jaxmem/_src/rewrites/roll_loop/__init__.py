"""Turn what a Python loop left behind, the same equations again and again, into a scan."""
