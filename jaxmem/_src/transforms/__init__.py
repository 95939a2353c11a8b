"""Function transformations that trade time for the memory of a gradient."""
