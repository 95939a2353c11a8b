"""Apply a function to rows, or to pairs of rows, a batch at a time."""
