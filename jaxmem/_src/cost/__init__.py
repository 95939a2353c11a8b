"""What a jaxpr costs on a device: its memory, who holds that, and its time."""
