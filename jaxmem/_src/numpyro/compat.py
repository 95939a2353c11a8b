"""Every private or version-dependent NumPyro name, behind helpers named for their meaning.

Tested with NumPyro 0.21 and 0.22. Importing this imports NumPyro.
"""

import contextlib
import copy
import functools
import itertools
import operator
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from numpyro import diagnostics, handlers, primitives
from numpyro.distributions import Distribution, constraints
from numpyro.infer import HMC, MCMC, NUTS, BarkerMH, autoguide, util
from numpyro.infer import mcmc as mcmc_module
from numpyro.infer.mcmc import MCMCKernel
from numpyro.util import not_jax_tracer

from jaxmem._src.compat import PyTree
from jaxmem._src.errors import JaxmemError
from jaxmem._src.hooks import Hook, PerThread, replaced

# Sites

_settling_message = Hook(primitives, "default_process_message")
_SUMS_OF_FUNSOR = [
    ("funsor.optimizer", "apply_optimizer"),
    ("numpyro.contrib.funsor.infer_util", "compute_markov_factors"),
]


@contextlib.contextmanager
def scoping_sites(scope_for: Callable[[str, bool, bool], Callable[[], Any]]) -> Iterator[None]:
    """Score and draw each site inside a context that `scope_for` makes.

    `scope_for` takes the site's name, whether it is replayed, and whether it is deterministic.
    NumPyro's scan states each site twice: in its body, and replayed after the loop. The sum over
    all enumerated sites is put down to the last of them.
    """
    enumerated: list[Callable[[], Any]] = [contextlib.nullcontext]

    def settle(original: Callable[..., None], message: dict[str, Any]) -> None:
        if message["type"] in ("sample", "deterministic"):
            name = str(message["name"]).replace("_PREV_", "")  # an enumerated scan's first steps
            is_replayed = message.get("_control_flow_done", False)
            scope = scope_for(name, is_replayed, message["type"] == "deterministic")
            if isinstance(message.get("fn"), Distribution):
                message["fn"] = _scoped(message["fn"], scope)
                if message["fn"].has_enumerate_support and not message["is_observed"]:
                    enumerated.append(scope)
        original(message)

    def sum_out(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with enumerated[-1]():
            return original(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        stack.enter_context(_settling_message.around(settle))
        for module, name in _SUMS_OF_FUNSOR:
            if module in sys.modules:
                stack.enter_context(_hook_on(module, name).around(sum_out))
        yield


@functools.cache
def _hook_on(module: str, name: str) -> Hook:
    return Hook(sys.modules[module], name)


def _scoped(distribution: Distribution, scope: Callable[[], Any]) -> Distribution:
    """Returns a copy of the distribution that computes `log_prob` and samples inside `scope`.

    The copy has the same type, since `kl_divergence` and others dispatch on the type.
    """

    def call(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with scope():
            return method(*args, **kwargs)

    twin = _twin_of(distribution)
    for name in "log_prob", "sample_with_intermediates":
        vars(twin)[name] = functools.partial(call, getattr(twin, name))
    # A copy of the twin is made from the original, or its methods would stay bound to the twin.
    vars(twin)["__reduce_ex__"] = distribution.__reduce_ex__
    return twin


def _twin_of(distribution: Distribution) -> Distribution:
    twin = object.__new__(type(distribution))
    vars(twin).update(vars(distribution))
    return twin


_validating = Hook(Distribution, "validate_args")


def staging_validation() -> contextlib.AbstractContextManager[None]:
    """Trace the checks of a distribution's traced arguments, like any other code.

    NumPyro runs what it can of them eagerly, and so builds real N x N masks for a covariance.
    """

    def is_staged(distribution: Any, name: str, value: Any) -> bool:
        constraint = distribution.arg_constraints[name]
        if not_jax_tracer(value) or constraints.is_dependent(constraint):
            return False
        return not not_jax_tracer(constraint(value))

    def validate(original: Callable[..., None], distribution: Any, strict: bool = True) -> None:
        arguments = distribution.get_args()
        traced = (
            [] if strict else [k for k in arguments if is_staged(distribution, k, arguments[k])]
        )
        twin = _twin_of(distribution)
        vars(twin)["get_args"] = lambda: {k: x for k, x in arguments.items() if k not in traced}
        return original(twin, strict)

    return _validating.around(validate)


@contextlib.contextmanager
def raising_as_stock() -> Iterator[None]:
    """Lets NumPyro's error for an invalid argument through, where a trace of ours has met it."""
    try:
        yield
    except JaxmemError as error:
        cause = error.__cause__
        if isinstance(cause, ValueError) and "distribution got invalid" in str(cause):
            raise cause from None
        raise


class Check(NamedTuple):
    """Whether a distribution's argument is valid, and a function that raises NumPyro's error."""

    is_valid: Any
    fail: Callable[[], None]


def postponing_validation(
    answer_of: Callable[[Any, Any], tuple[Any, bool]], checks: list[Check]
) -> contextlib.AbstractContextManager[None]:
    """Collects in `checks` the argument checks that NumPyro would skip as not yet computed.

    Args:
      answer_of: takes a constraint and a value. Returns whether the value meets the constraint,
        and whether that answer is deferred.
    """

    def checking(distribution: Any, name: str, test: Callable[[Any], Any]) -> Distribution:
        twin, value = _twin_of(distribution), distribution.get_args()[name]
        vars(twin).update(get_args=lambda: {name: value}, arg_constraints={name: test})
        return twin

    def validate(original: Callable[..., None], distribution: Any, strict: bool = True) -> None:
        for name in distribution.get_args():
            if not constraints.is_dependent(constraint := distribution.arg_constraints[name]):
                fail = functools.partial(original, checking(distribution, name, lambda x: False))

                def test(value: Any, constraint: Any = constraint, fail: Any = fail) -> Any:
                    answer, has_to_wait = answer_of(constraint, value)
                    checks.extend([Check(answer, fail)] * has_to_wait)
                    return has_to_wait or answer

                original(checking(distribution, name, test), strict)

    return _validating.around(validate)


# Forward runs

handling = Hook(primitives.Messenger, "__call__")  # called to run a model under a handler
under_handler = primitives.Messenger  # wraps a function in a handler that changes nothing


def chosen_sites(handler: Any) -> list[dict[str, Any]]:
    """Returns the sites that a `trace` handler has recorded, except observed and deterministic."""
    sites = handler.trace.values() if isinstance(handler, handlers.trace) else ()
    return [s for s in sites if s["type"] != "deterministic" and not s.get("is_observed")]


def is_recording() -> bool:
    return any(isinstance(handler, handlers.trace) for handler in primitives._PYRO_STACK)


def is_inference_under_way() -> bool:
    """Whether a handler is giving the sites their values or recording them."""
    kinds = handlers.trace, handlers.seed
    return any(isinstance(handler, kinds) for handler in primitives._PYRO_STACK)


# The potential

stock_potential_energy = util.potential_energy
_replacement = PerThread()
taking_turns = threading.RLock()  # NumPyro has one stack of handlers for all threads


class _PartialType(type):
    """Makes `partial(potential_energy, ...)` in `numpyro.infer.util` bind our replacement."""

    def __call__(cls, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if func is vars(util)["potential_energy"]:
            func = _replacement.value or func
        return functools.partial(func, *args, **kwargs)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, functools.partial)


class _Partial(metaclass=_PartialType):
    pass


class _Util(types.ModuleType):
    """A module class that makes `util.potential_energy` give this thread's replacement.

    Kernels from outside NumPyro reach the potential through that attribute.
    """

    def __getattribute__(self, name: str) -> Any:
        # A module that is being imported would keep the replacement for every thread.
        is_replaced = name == "potential_energy" and sys._getframe(1).f_code.co_name != "<module>"
        return (is_replaced and _replacement.value) or super().__getattribute__(name)


@contextlib.contextmanager
def potential_energy_as(replacement: Callable[..., Any]) -> Iterator[None]:
    """Makes whatever this thread sets up in the block use `replacement` as `potential_energy`.

    It keeps the replacement after the block has ended, and in any thread. No other design covers
    the first gradient and also keeps the Jacobian terms and enumeration. The name
    `potential_energy` is never rebound, so other threads get NumPyro's own function.
    """
    with taking_turns, _replacement.set_to(replacement):
        previous = util.partial, util.__class__
        util.partial, util.__class__ = _Partial, _Util
        try:
            yield
        finally:
            util.partial, util.__class__ = previous


# Kernels


def fresh_copy(kernel: MCMCKernel, class_for: Callable[[type], type]) -> Any:
    """Copies a kernel and its inner kernels, with the same settings and no shared state."""
    copies: dict[int, Any] = {}

    def detach(value: Any) -> Any:
        if id(value) not in copies:
            copies[id(value)] = rebuild(value)
        return copies[id(value)]

    def rebuild(value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(detach, value))
        if type(value) is dict and not value:  # a handler fills it as the model runs
            return {}
        if type(value) is functools.partial:
            if not getattr(value.func, "__module__", "").startswith("numpyro."):
                return value
            keywords = {key: detach(item) for key, item in value.keywords.items()}
            return functools.partial(value.func, *map(detach, value.args), **keywords)
        # The only handler that a kernel changes is HMCECS's `estimate_likelihood`, so it is copied.
        if not isinstance(value, MCMCKernel) and type(value).__name__ != "estimate_likelihood":
            return value
        twin: Any = object.__new__(class_for(type(value)))
        state: PyTree = value.__getstate__()  # which leaves out what `init` compiled
        vars(twin).update({key: detach(item) for key, item in (state or {}).items()})
        return twin

    return detach(kernel)


def kernels_in(kernel: MCMCKernel) -> list[MCMCKernel]:
    """Returns the kernel and all its inner kernels, each once."""
    found = [kernel]
    for each in found:
        inner = jax.tree.leaves([v for v in vars(each).values() if not isinstance(v, dict)])
        found += dict.fromkeys(k for k in inner if isinstance(k, MCMCKernel) and k not in found)
    return found


def model_of(kernel: MCMCKernel) -> Callable[..., Any] | None:
    return getattr(kernel, "model", None) or getattr(kernel, "_model", None)


def potential_fn_of(kernel: MCMCKernel) -> Callable[..., Any] | None:
    """Returns the kernel's `potential_fn`, or None if the kernel has a model."""
    return None if model_of(kernel) else getattr(kernel, "_potential_fn", None)


def set_potential_fn(kernel: Any, fn: Callable[..., Any]) -> None:
    kernel._potential_fn = fn


def use_reverse_mode(kernel: MCMCKernel) -> None:
    for each in kernels_in(kernel):
        if isinstance(each, HMC):
            each._forward_mode_differentiation = False


def has_proxy(kernel: MCMCKernel) -> bool:
    return any(getattr(each, "_proxy", None) for each in kernels_in(kernel))


def has_unknown_proxy(kernel: MCMCKernel) -> bool:
    proxies = (getattr(each, "_proxy", None) for each in kernels_in(kernel))
    return any(proxy and not _is_taylors(proxy) for proxy in proxies)


def _is_taylors(proxy: Any) -> bool:
    return getattr(proxy, "__module__", "") == "numpyro.contrib.ecs_proxies"


Runner = Callable[[Callable[[PyTree], PyTree], PyTree], PyTree]  # stands in for `fn(inputs)`


@contextlib.contextmanager
def running_proxy_by(run: Runner, kernel: MCMCKernel) -> Iterator[None]:
    """An HMCECS that is set up in this block gives the work of its Taylor proxy to `run`.

    That is the expansion on all the data, that on the first subsample, and each later update.
    """

    def construct(proxy: Any, *args: Any, **kwargs: Any) -> Any:
        made: list[Any] = []

        def expand(_: PyTree) -> PyTree:
            made[:] = proxy(*args, **kwargs)
            return {name: cell.cell_contents for name, cell in _expansion_in(made).items()}

        for name, value in run(expand, ()).items():
            _expansion_in(made)[name].cell_contents = value
        evaluate, *steps = made
        return evaluate, *(lambda *xs, step=step: run(lambda xs: step(*xs), xs) for step in steps)

    with contextlib.ExitStack() as stack:
        for each in kernels_in(kernel):
            if _is_taylors(getattr(each, "_proxy", None)):
                stack.enter_context(
                    replaced(each, "_proxy", lambda f: functools.partial(construct, f))
                )
        yield


def _expansion_in(functions: list[Any]) -> dict[str, types.CellType]:
    """Returns the cells in which the proxy's functions keep the terms of the expansion."""
    pairs = (zip(fn.__code__.co_freevars, fn.__closure__, strict=True) for fn in functions)
    cells = dict(itertools.chain(*pairs))
    return {k: cell for k, cell in cells.items() if k.startswith("ref_") and _is_set(cell)}


def _is_set(cell: types.CellType) -> bool:
    with contextlib.suppress(ValueError):  # an expansion of the first degree has no Hessian
        return cell.cell_contents is not None
    return False


class Sampler(NamedTuple):
    """The settings of a kernel that takes gradients."""

    algorithm: str  # "NUTS", "HMC" or "BarkerMH"
    tree_depth: int
    dense_mass: bool | list[tuple[str, ...]]
    forward_mode: bool
    heeds_forward_mode: bool  # whether `forward_mode_differentiation` covers all its gradients


def sampler_in(kernel: MCMCKernel) -> Sampler | None:
    for each in kernels_in(kernel):
        if isinstance(each, BarkerMH):
            return Sampler("BarkerMH", 0, each._dense_mass, False, False)
        if isinstance(each, HMC):
            heeds = not each._find_heuristic_step_size and not has_proxy(kernel)
            algorithm = "NUTS" if isinstance(each, NUTS) else "HMC"
            depth = max(jax.tree.leaves(each._max_tree_depth)) if algorithm == "NUTS" else 0
            forward = each._forward_mode_differentiation
            return Sampler(algorithm, depth, each._dense_mass, forward, heeds)
    return None


# Runs


def fresh_run(mcmc: MCMC, kind: type, kernel: MCMCKernel) -> Any:
    """Copies `mcmc` as an instance of `kind`, with `kernel` as its sampler.

    The copy keeps the settings, the results and the warm-up, but none of the compiled code.
    """
    twin: Any = object.__new__(kind)
    vars(twin).update(vars(mcmc), sampler=kernel, _cache={}, _init_state_cache={})
    twin._collection_params = dict(mcmc._collection_params)
    return twin


def draws_a_chain(mcmc: MCMC) -> int:
    """Returns how many draws of each chain the next `run` or `warmup` allocates room for."""
    return steps_kept(mcmc) // mcmc.thinning


def steps_kept(mcmc: MCMC) -> int:
    """Returns how many steps of each chain the next run collects, before thinning."""
    size = mcmc._collection_params["collection_size"]
    return mcmc.num_samples if size is None else size


def earlier_draws(mcmc: MCMC) -> Any:
    """Returns the draws of the last run, which `mcmc` holds until the next `run` has ended."""
    return mcmc._states, mcmc._states_flat


def draws_of(mcmc: MCMC) -> dict[str, PyTree]:
    """Returns the stored draws by field. Each array starts with an axis of chains."""
    return mcmc._states


def set_results(mcmc: MCMC, draws: dict[str, PyTree], last_state: PyTree) -> None:
    mcmc._states, mcmc._states_flat, mcmc._last_state = draws, None, last_state


class Loop(NamedTuple):
    """The sampling loop that `MCMC.run` would execute.

    Attributes:
      step: takes a state and `data`, and returns the next state.
      collect: takes a state and `data`, and returns the fields that are kept of a draw.
      skipped: how many steps are discarded at the start: the warm-up, and any that thinning
        leaves over.
      phase: takes the index of a step, and returns "warmup" or "sample".
    """

    step: Callable[[PyTree, PyTree], PyTree]
    collect: Callable[[PyTree, PyTree], dict[str, PyTree]]
    data: PyTree
    skipped: int
    draws: int
    phase: Callable[[int], str]


_collecting = Hook(mcmc_module, "fori_collect")
_choosing_fields = Hook(mcmc_module, "_collect_and_postprocess")


@contextlib.contextmanager
def taking_no_steps(mcmc: MCMC) -> Iterator[list[Loop]]:
    """A `run` in this block sets up its chains and stores no draws. Yields each chain's loop."""
    loops: list[Loop] = []
    fields: list[str] = []

    def choose(original: Callable[..., Any], postprocess: Any, names: Any, left_out: Any) -> Any:
        fields[:] = names
        return original(postprocess, names, left_out)

    def collect(_: Any, lower: int, upper: int, body: Any, start: Any, **options: Any) -> Any:
        transform = options["transform"]

        def kept(state: PyTree, data: PyTree) -> dict[str, PyTree]:
            values = transform((state, *data))
            return dict(zip(fields, values if len(fields) > 1 else [values], strict=True))

        def step(state: PyTree, data: PyTree) -> PyTree:
            return body((state, *data))[0]

        draws, rest = divmod(upper - lower, mcmc.thinning)
        loops.append(Loop(step, kept, start[1:], lower + rest, draws, options["progbar_desc"]))
        shapes = jax.eval_shape(lambda: transform(start))
        return jax.tree.map(lambda x: jnp.zeros((0, *x.shape), x.dtype), shapes), start

    with _choosing_fields.around(choose), _collecting.around(collect):
        yield loops


def set_up_again(mcmc: MCMC, state: PyTree) -> None:
    """Calls the kernel's `init` again, as `MCMC.run` does each time that it traces a chain.

    A kernel may otherwise keep tracers from the last trace. One that has a `_sample_fn` is skipped.
    """
    if getattr(mcmc.sampler, "_sample_fn", None) is None:
        start = getattr(state, mcmc.sampler.sample_field) if potential_fn_of(mcmc.sampler) else None
        mcmc.sampler.init(state.rng_key, mcmc.num_warmup, start, mcmc._args, mcmc._kwargs)


summarising = Hook(diagnostics, "summary")  # which `print_summary` calls


def drop_earlier_draws(mcmc: MCMC) -> None:
    mcmc._states = mcmc._states_flat = None


def drop_compiled_code(mcmc: MCMC) -> None:
    mcmc._cache = {}


def traces_model_args(mcmc: MCMC) -> bool:
    return bool(mcmc._jit_model_args)


def field_of(state: PyTree, path: str) -> Any:
    """Returns the field of `state` that an `extra_fields` path names, such as "z.mu"."""
    for part in path.split("."):
        state = state[part] if isinstance(state, dict) else operator.attrgetter(part)(state)
    return state


# Predictive

_mapping_draws = Hook(util, "soft_vmap")


def batch_shape_of(predictive: Any) -> tuple[int, ...]:
    return tuple(predictive._batch_shape)


def with_samples(predictive: Any, samples: PyTree, batch_shape: tuple[int, ...]) -> Any:
    twin = copy.copy(predictive)
    twin.posterior_samples, twin._batch_shape = samples, batch_shape
    return twin


@contextlib.contextmanager
def predicting_only(start: Any, size: int) -> Iterator[list[PyTree]]:
    """Makes a Predictive in this block compute only `size` draws, from the index `start`.

    Each draw gets the key that it would have in the full call. The Predictive must hold the
    posterior samples of these draws alone. Yields a list that receives the guide's draws, if there
    is a guide, and then the model's.
    """
    made: list[PyTree] = []

    def map_draws(original: Callable[..., Any], fn: Any, xs: Any, _: int, chunk: int) -> Any:
        keys, samples = xs
        with _mapping_draws.around(None):
            keys = jax.lax.dynamic_slice_in_dim(keys, start, size)
            made.append(original(fn, (keys, samples), 1, chunk))
        return made[-1]

    with _mapping_draws.around(map_draws):
        yield made


# SVI

guide_setup = Hook(autoguide.AutoGuide, "_setup_prototype")


@contextlib.contextmanager
def undoing_guide_setup() -> Iterator[None]:
    """Restores afterwards each autoguide that is set up in this block, even one in a closure."""
    saved: dict[int, tuple[Any, dict[str, Any]]] = {}

    def set_up(original: Callable[..., None], guide: Any, *args: Any, **kwargs: Any) -> None:
        state = dict(vars(guide))
        saved.setdefault(id(guide), (guide, state))
        vars(guide).update({k: copy.copy(v) for k, v in state.items() if type(v) in (dict, list)})
        original(guide, *args, **kwargs)

    try:
        with guide_setup.around(set_up):
            yield
    finally:
        for guide, state in saved.values():
            vars(guide).clear()
            vars(guide).update(state)


def with_particles_in_turn(loss: Any) -> Any | None:
    """The same ELBO, with a loop over its particles. None if it does not vectorize them."""
    if getattr(loss, "num_particles", 1) == 1 or loss.vectorize_particles is not True:
        return None
    twin = copy.copy(loss)
    twin.vectorize_particles, twin.vectorize_particles_fn = False, jax.lax.map
    return twin
