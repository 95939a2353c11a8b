"""Every measured figure of the manual. Run `python -m benchmarks --help`."""
