import gc
import os

import jax

# The figures in the tests are a CPU's, also on a machine with a GPU.
jax.config.update("jax_platforms", "cpu")
# For parallel chains and for sharding. Everything else runs on the first.
jax.config.update("jax_num_cpu_devices", 4)
# Tracing makes many small objects, and each full collection walks all of JAX's caches.
gc.set_threshold(100_000, 50, 100)
# A bug in a remedy would otherwise show only as a remedy that does not apply.
os.environ["JAXMEM_STRICT"] = "1"
# Most of the time goes into polishing machine code, which changes no figure of memory.
os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_backend_optimization_level=0"
