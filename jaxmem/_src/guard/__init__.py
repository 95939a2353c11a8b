"""Look at each program before it runs: in a block, in a script, or in a notebook."""
