"""Run the code around a large array one tile at a time."""
