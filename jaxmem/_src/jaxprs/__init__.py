"""Walk and evaluate jaxprs, find their source lines, and say what each primitive means."""
