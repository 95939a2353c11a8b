"""Run one case with plain JAX and with jaxmem, and say whether they agree."""

import linecache
import traceback
import warnings
from typing import NamedTuple

import jax
import numpy as np

import jaxmem
from generator import deferring, grammar, prelude
from generator.cases import REPLACEABLE, Case
from generator.prelude import in_64_bits

_TOLERANCE = 1e-7  # of the largest entry
# In fewer bits: times the plain program's own error, and times the type's rounding error.
_TIMES_PLAIN, _TIMES_EPSILON = 3, 2


class Outcome(NamedTuple):
    """`kind` is "agrees", "skipped", or what was found: "wrong", "inaccurate", "crash", ..."""

    kind: str
    detail: str = ""

    @property
    def is_finding(self):
        return self.kind not in ("agrees", "skipped")


class _NotRewritten(Exception):
    pass


def check(case):
    shares_s = (
        not {"grad of s", "grad of both"}.isdisjoint(case.stack) and "shard_map" in case.stack
    )
    if shares_s and "cond by lane" in case.names():
        return Outcome("skipped", "plain JAX would wait for ever at a psum in a branch")
    with in_64_bits(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        script = execute(case.script(), dict(prelude.NAMES))
        with script["configuration"]():
            return _compare(case, script)


def execute(source, names):
    """Run the script, so that its lines can be quoted, and return what it defines."""
    file = f"generated_{hash(source) % 10**8}.py"
    linecache.cache[file] = len(source), None, source.splitlines(True), file
    exec(compile(source, file, "exec"), names)
    return names


def _compare(case, script):
    p, s = script["P"], script["S"]
    try:
        ours = _rewritten(case, script)
    except _NotRewritten:
        return Outcome("skipped", "nothing was rewritten")
    except Exception as error:
        ours = error
    reference = script["transformed"](script["program"](prelude.reference_loops()))
    try:
        want = np.asarray(reference(p, s))
    except Exception as error:
        return Outcome("skipped", f"plain JAX raises {last_words(error)}")
    if not np.isfinite(want).all():
        return Outcome("skipped", "plain JAX is not finite")
    if case.is_eager and not _is_same_when_deferred(reference, p, s, want):
        return Outcome("wrong", "with its operations held back, as under jaxmem run")
    try:
        if isinstance(ours, Exception):
            raise ours
        got = np.asarray(ours(p, s))
    except jaxmem.JaxmemError as error:
        jitted = script["transformed"](script["program"](prelude.reference_loops()), jax.jit)
        if "Cannot trace" in str(error) and not _can_be_jitted(jitted, p, s):
            return Outcome("skipped", "plain JAX raises under jit")
        if "JAX cannot differentiate" in str(error) and not _has_a_gradient(script):
            return Outcome("skipped", "plain JAX raises for the gradient that is planned")
        return Outcome("skipped" if _may_refuse(case, error) else "refused", last_words(error))
    except Exception as error:
        if "_check_closed_call()" in str(error):  # as for any vmap over a checkpointed scan
            return Outcome("skipped", "JAX 0.10 fails its own checks")
        is_mapped_branch = "cond by lane" in case.names() and "vmap" in " ".join(case.stack)
        if is_mapped_branch and "varying manual" in str(error) and jax.__version_info__ < (0, 11):
            return Outcome("skipped", "JAX 0.10 fails so for any checkpoint in such a branch")
        if is_mapped_branch and isinstance(error, AssertionError) and "{V:" in str(error):
            return Outcome("skipped", "JAX's own checks fail for any checkpoint there")
        if "`JaxprInputEffect`" in str(error) and jax.__version_info__ < (0, 10):
            return Outcome(
                "skipped", "JAX 0.7 fails so for any inner jit with a ref and a constant"
            )
        if _has_while_in_rule(case) and "Reverse-mode differentiation" in str(error):
            return Outcome("skipped", "JAX cannot reverse a while_loop in a custom rule")
        if "custom_jvp" in case.names() and "(jvp) to a custom_vjp" in str(error):
            return Outcome("skipped", "JAX has no forward mode for a custom_vjp in a custom_jvp")
        return Outcome("crash", last_words(error))

    if is_close(got, want):
        return Outcome("agrees")
    detail = f"plain JAX gives {want.ravel()[:8]}, and jaxmem {got.ravel()[:8]}"
    if not np.isfinite(got).all():
        is_old = jax.__version_info__ < (0, 11)
        if is_old and not np.isfinite(_with_scans_unrolled(reference, p, s)).all():
            return Outcome("skipped", "plain JAX disagrees with itself")
        return Outcome("not finite", detail)
    if case.precision != "float64":
        exact = script["transformed"](script["program"](prelude.reference_loops(), "float64"))
        return _by_accuracy(case, got, want, np.asarray(exact(p, s)))
    nearby = (reference(p * (1 + nudge), s * (1 + nudge)) for nudge in (2**-48, -(2**-48)))
    if not all(is_close(np.asarray(each), want) for each in nearby):
        return Outcome("skipped", "rounding decides plain JAX's result")
    if not is_close(_with_scans_unrolled(reference, p, s), want):
        return Outcome("skipped", "plain JAX disagrees with itself")
    with prelude.flags("remat3", are_on=False):
        if case.configuration.startswith("new") and not is_close(np.asarray(reference(p, s)), want):
            return Outcome("skipped", "JAX's new checkpoints change its own result")
    return Outcome("wrong", detail)


def _with_scans_unrolled(fn, *args):
    """Up to JAX 0.10, a scan can drop a custom rule."""
    with jax.disable_jit():
        return np.asarray(fn(*args))


def _can_be_jitted(fn, *args):
    try:
        jax.jit(fn).trace(*args)
    except Exception:
        return False
    return True


def _has_a_gradient(script):
    loss, extra = script["program"](prelude.reference_loops()), script["make_extra"](0.5)
    gradient = jax.grad(lambda p, s: loss(p, s, extra)[0], (0, 1))
    return _can_be_jitted(gradient, script["P"], script["S"])


def _by_accuracy(case, got, plain, exact):
    ours, theirs = (np.abs(each - exact).max() / np.abs(exact).max() for each in (got, plain))
    epsilon = float(jax.numpy.finfo(case.precision).eps)
    # XLA adds up thousands of float32 numbers in an order that depends on their shape.
    if ours <= _TIMES_PLAIN * theirs + max(_TIMES_EPSILON * epsilon, 1e-5):
        return Outcome("agrees")
    return Outcome("inaccurate", f"plain JAX is {theirs:.2%} off, and jaxmem {ours:.2%}")


def _is_same_when_deferred(fn, p, s, want):
    runner = deferring.Runner(has_room_for_all=False)
    return np.array_equal(deferring.deferred(lambda p: fn(p, s), p, runner), want)


def is_close(got, want):
    is_alike = (got.shape, got.dtype) == (want.shape, want.dtype)
    return is_alike and np.all(np.abs(got - want) <= _TOLERANCE * max(np.abs(want).max(), 1e-3))


def _rewritten(case, script):
    """The transformed program, with jaxmem in it."""
    loss, transformed = script["program"](script["loops"]), script["transformed"]
    point = script["P"], script["S"]
    if "whole" in case.stack:
        return transformed(loss, lambda f: _shrunk(case, f, lambda: point, grad=False))
    if case.chunk:
        loss = jaxmem.forward_mode(loss, has_aux=True, chunk=case.chunk)
    elif case.remedies:
        loss = _shrunk(case, loss, lambda: (*point, script["make_extra"](0.5)), has_aux=True)
    elif case.names().isdisjoint(REPLACEABLE | grammar.SUMS_IN_MAPS):
        raise _NotRewritten
    return transformed(loss)


def _shrunk(case, fn, args, **options):
    def within(budget, remedies=case.remedies):
        small = jaxmem.shrink(fn, budget, remedies=remedies, **options)
        return small, small.plan(*args())

    if case.saving is None:
        small, plan = within(None)
        if not plan.remedies:
            raise _NotRewritten
        return small
    if case.names().isdisjoint(grammar.WHILE_LOOPS) or "whole" in case.stack:
        peak = within(None, [])[1].peak_bytes
    else:
        peak = 2**24  # it has no gradient as written, so any plan is a rewrite
    is_scored = "scan that is scored afterwards" in case.names()  # its outputs have to go too
    try:
        small, plan = within(max(int(case.saving ** (4 if is_scored else 1) * peak), 1))
    except jaxmem.BudgetError as error:
        if error.smallest_bytes > 0.95 * peak:
            raise _NotRewritten from None
        small, plan = within(error.smallest_bytes)
    is_for_speed = not {"batch-loops", "unroll"}.isdisjoint(case.remedies[:1])
    if case.words not in str(plan):
        raise _NotRewritten
    if not plan.remedies or (is_for_speed and plan.remedies[0] != case.remedies[0]):
        raise _NotRewritten
    return small


def _may_refuse(case, error):
    """Whether the manual says that this is refused."""
    if isinstance(error, jaxmem.BudgetError):  # another transformation can make the call larger
        return "JAX raised" not in str(error)
    if "cannot tell whether" in str(error):
        return case.configuration == "a GPU's rules" and "shard_map" in case.stack
    if "Cast that to varying" in str(error):
        return "while_loop by lane" in case.names() and "shard_map" in " ".join(case.stack)
    if "a second derivative" in str(error).lower():
        return sum(name.startswith(("grad", "jvp")) for name in case.stack) > 1 or "Newton" in str(
            case.stack
        )
    if case.form == "ref" and "mutable ref" in str(error):
        return bool(case.chunk) or {*case.remedies} <= {"forward-mode", "unroll", "batch-loops"}
    return _has_while_in_rule(case) and "has no gradient" in str(error)


def _has_while_in_rule(case):
    rules = (node for node in case.nodes() if node.name == "custom_jvp")
    return any(Case(rule.inside).names() & grammar.WHILE_LOOPS.keys() for rule in rules)


def last_words(error):
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if "/jaxmem/" in frame.filename][-1:]
    where = "".join(f" ({frame.filename.split('/')[-1]}:{frame.lineno})" for frame in own)
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}{where}"


def smallest(case, outcome, check=check, attempts=60):
    """Drop one piece after another, for as long as the case fails in the same way."""
    candidates = case.smaller()
    for _ in range(attempts):
        if (candidate := next(candidates, None)) is None:
            break
        if (found := check(candidate)).kind == outcome.kind:
            case, outcome, candidates = candidate, found, candidate.smaller()
    return case, outcome
