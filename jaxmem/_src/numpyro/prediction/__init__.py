"""`Predictive`: its report, and its shrunk class, which draws a batch at a time."""
