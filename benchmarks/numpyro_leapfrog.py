"""Time per leapfrog step and the whole process's peak, beside stock NumPyro and its flag."""

import time

import jax
from common import MIB, WORKLOADS, in_fresh_process, load, peak_rss
from numpyro.infer import NUTS, init_to_median

import jaxmem

# The flag carries all 2,000 tangents at once, so that model is smaller than its full size.
MODELS = {
    "16 parameters": ("numpyro_long_fori_log_prob", 1.0, "64MiB"),
    "2,000 parameters": ("numpyro_latent_epidemic_scan", None, "8MiB"),
}
WAYS = "stock", "forward-mode flag", "jaxmem"


def measure(case, way):
    name, scale, budget = MODELS[case]
    module = load(WORKLOADS / "loops" / f"{name}.py")
    args = module.model_args(scale or 1.0)
    if scale is None:
        args = args[0][:2000], args[1][:1997]
    kernel = NUTS(
        module.model,
        step_size=1e-4,
        adapt_step_size=False,
        max_tree_depth=2,
        init_strategy=init_to_median,
        forward_mode_differentiation=way == "forward-mode flag",
    )
    if way == "jaxmem":
        kernel = jaxmem.numpyro.shrink(kernel, budget)
    state = kernel.init(jax.random.key(0), 0, None, args, {})
    step = jax.jit(lambda state: kernel.sample(state, args, {})).lower(state).compile()
    times = []
    for _ in range(3):
        start = time.perf_counter()
        state = jax.block_until_ready(step(state))
        times.append((time.perf_counter() - start) / int(state.num_steps))
    return min(times), step.memory_analysis().temp_size_in_bytes, peak_rss()


if __name__ == "__main__":
    print("jax", jax.__version__)
    for case in MODELS:
        results = {way: in_fresh_process(measure, case, way) for way in WAYS}
        fastest = min(results[way][0] for way in WAYS[:2])
        for way, (seconds, temporaries, process) in results.items():
            print(
                f"{case:17} {way:18} {1000 * seconds:8.0f} ms  {seconds / fastest:6.2f}x  "
                f"a step {temporaries / MIB:6.1f} MiB  the process {process / MIB:5.0f} MiB",
                flush=True,
            )
