"""What `jaxmem run` puts between a script and the programs that it runs."""
