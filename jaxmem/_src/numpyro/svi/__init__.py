"""SVI: its report, and its shrunk class."""
