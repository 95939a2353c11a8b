"""The predicted time of each option against the measured one, and the cost of a wrong ranking."""

import jax
from common import MIB, best_seconds, compile_gradient, workloads

import jaxmem

if __name__ == "__main__":
    regrets = []
    for module in workloads():
        fn, args = module.build()
        report = jaxmem.inspect(
            lambda *args, fn=fn: fn(*args), args, budget=module.BUDGET_MIB * MIB
        )
        options = [option for option in report.options if not option.why_not]
        if not options:
            continue
        cured = [eval(option.how, {"jaxmem": jaxmem, "fn": fn}) for option in options]
        if len(options) == 1:
            continue  # there is nothing to rank
        times = best_seconds([compile_gradient(f, args) for f in cured], args, 5)
        # Apart, because whatever runs next pays for freeing its gigabytes.
        (plain,) = best_seconds([compile_gradient(fn, args)], args, 2)
        for option, seconds in zip(options, times, strict=True):
            print(
                f"{module.__name__:30} {'>' if option.recommended else ' '} {option.summary:46} "
                f"predicted {option.relative_time:.2f}x  measured {seconds / plain:.2f}x"
            )
        regrets.append(times[0] / min(times))
    print(
        f"jax {jax.__version__}: recommended over fastest:", *(f"{r:.2f}" for r in sorted(regrets))
    )
