"""What `jaxmem run` puts between a script and the gradients that it takes."""
