"""Go through NumPyro's own set-up on shapes alone, and see which gradients it would take."""

import collections
import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from numpyro.infer import MCMC, SVI

from jaxmem._src.calls import tracing
from jaxmem._src.calls.arguments import Args, Kwargs
from jaxmem._src.compat import Equation, Jaxpr, PyTree, eager, zeros_like_aval
from jaxmem._src.errors import JaxmemError, UsageError
from jaxmem._src.jaxprs import avals, source, walk
from jaxmem._src.jaxprs.scopes import Site, marks_of
from jaxmem._src.numpyro import compat as numpyro_compat
from jaxmem._src.numpyro import subjects
from jaxmem._src.numpyro.sampling.chains import Chains
from jaxmem._src.numpyro.subjects import ModelCode, OfParameters
from jaxmem._src.planning.allowance import Allowance
from jaxmem._src.planning.problem import Problem


@dataclasses.dataclass
class Gradient:
    problem: Problem  # its budget is 0 until the caller sets one
    parameters: PyTree  # the shapes of the parameters, by site

    @property
    def variable(self) -> str:
        """What to call the model in a line that the user is to type."""
        name = self.problem.program.name
        return name if name.isidentifier() else "model"


@dataclasses.dataclass
class AbstractRun:
    """What NumPyro would do, found by running its set-up on shapes.

    Attributes:
      gradients: the gradients that are taken at each step. Gibbs kernels can have several.
      set_up: the gradients that an autoguide takes once, to set itself up.
      state: the shapes of the sampler's or the optimiser's state.
      forward_runs: the runs of the model and the guide that the set-up makes outside `jax.jit`.
      postprocess: the program that makes a sampler's draw, with its deterministic sites.
      proxy: the programs with which HMCECS sets up its Taylor proxy.
    """

    gradients: list[Gradient]
    set_up: list[Gradient]
    state: PyTree
    sites: Mapping[str, Site]
    forward_runs: list[Jaxpr]
    postprocess: tracing.Program | None = None
    proxy: Sequence[tracing.Program] = ()

    @property
    def largest(self) -> Gradient:
        if not self.gradients:
            raise JaxmemError(
                "jaxmem cannot reach this kernel's potential. Inspect the model instead, or give "
                "its potential to jaxmem.inspect."
            )
        return max(self.gradients, key=lambda gradient: gradient.problem.unchanged_peak)

    @property
    def draw(self) -> PyTree:
        """The shapes of one draw, by site."""
        assert self.postprocess is not None
        return self.postprocess.outputs.fill(self.postprocess.output_avals)


class _Recorder:
    """Records each function that NumPyro would differentiate, and returns a dummy value for it.

    The dummy is the sum of the parameters, since reverse mode may fail on the real function.
    """

    def __init__(self, code: ModelCode, batch: int, is_wanted: bool = True) -> None:
        self._code, self._batch, self._is_wanted = code, batch, is_wanted
        self.gradients: dict[Any, Gradient] = {}

    def record(self, fn: OfParameters, params: PyTree, has_aux: bool = False) -> Any:
        shapes = jax.tree.map(jax.typeof, params)
        key = jax.tree.structure(params)
        if self._is_wanted and key not in self.gradients:
            problem = self._code.problem(fn, params, has_aux, self._batch, Allowance(0))
            self.gradients[key] = Gradient(problem.trace_now(), shapes)
        return sum(map(jnp.sum, jax.tree.leaves(params)), jnp.zeros(()))

    def potential_energy(
        self, model: Any, args: Args, kwargs: Kwargs, params: PyTree, enum: bool = False
    ) -> Any:
        energy = numpyro_compat.stock_potential_energy
        return self.record(lambda z: energy(model, args, kwargs, z, enum=enum), params)


def of_kernel(
    kernel: Any,
    args: Args,
    kwargs: Kwargs,
    init_params: PyTree,
    *,
    batch: int = 1,
    postprocess: OfParameters | None = None,
    trace_args: bool = False,
    with_gradients: bool = True,
) -> AbstractRun:
    """Runs the set-up of one chain on shapes. `init_params` has no axis of chains.

    Args:
      batch: how many chains each gradient serves.
      trace_args: trace all the arguments, ints too, as `jit_model_args` does.
    """
    code = ModelCode.of(kernel)
    recorder = _Recorder(code, batch, with_gradients)
    kernel = subjects.stock_copy(kernel)
    if potential_fn := numpyro_compat.potential_fn_of(kernel):
        numpyro_compat.set_potential_fn(kernel, lambda z: recorder.record(potential_fn, z))

    finishes: list[tracing.Program] = []
    of_proxy: list[tracing.Program] = []

    def record_proxy(fn: OfParameters, inputs: PyTree) -> PyTree:
        of_proxy.append(program := code.program(fn, inputs))
        return program.outputs.fill([*map(zeros_like_aval, program.output_avals)])

    def start(args: Args, kwargs: Kwargs, init_params: PyTree) -> Any:
        key = jax.random.key(0)
        if is_ensemble := kernel.is_ensemble_kernel:  # it cannot set up a single chain
            key = jax.random.split(key, batch + batch % 2)
        state = kernel.init(key, 1, init_params, tuple(args), dict(kwargs))
        point = getattr(state, kernel.sample_field)
        finish = postprocess or kernel.postprocess_fn(args, kwargs)
        point = jax.tree.map(lambda x: x[0], point) if is_ensemble else point
        finishes.append(code.program(finish, point))
        return state

    with (
        numpyro_compat.potential_energy_as(recorder.potential_energy),
        numpyro_compat.running_proxy_by(record_proxy, kernel),
    ):
        found = _on_shapes(code, start, (args, kwargs, init_params), trace_args)
    return AbstractRun([*recorder.gradients.values()], [], *found, finishes[-1], of_proxy)


def of_mcmc(
    mcmc: MCMC,
    args: Args,
    kwargs: Kwargs,
    init_params: PyTree,
    with_gradients: bool = True,
) -> AbstractRun:
    return of_kernel(
        mcmc.sampler,
        args,
        kwargs,
        init_params,
        batch=Chains.of_run(mcmc).batch,
        postprocess=mcmc.postprocess_fn,
        trace_args=numpyro_compat.traces_model_args(mcmc),
        with_gradients=with_gradients,
    )


def of_svi(svi: SVI, args: Args, kwargs: Kwargs, init_params: PyTree) -> AbstractRun:
    code = ModelCode.of(svi)
    set_up, steps = _Recorder(code, 1), _Recorder(code, 1)
    svi = subjects.stock_twin(svi)
    svi.optim = optimiser = copy.copy(svi.optim)

    def eval_and_update(loss_fn: OfParameters, state: PyTree, **_: Any) -> Any:
        return (steps.record(loss_fn, optimiser.get_params(state), has_aux=True), None), state

    optimiser.eval_and_update = eval_and_update

    is_set_up = False

    def energy(*args: Any, **kwargs: Any) -> Any:
        # Some autoguides keep the potential, and call it in the ELBO.
        stock = numpyro_compat.stock_potential_energy
        return (stock if is_set_up else set_up.potential_energy)(*args, **kwargs)

    def start(args: Args, kwargs: Kwargs, init_params: PyTree) -> Any:
        nonlocal is_set_up
        state = svi.init(jax.random.key(0), *args, init_params=init_params, **kwargs)
        is_set_up = True
        svi.update(state, *args, **kwargs)
        return state.optim_state

    with numpyro_compat.potential_energy_as(energy), numpyro_compat.undoing_guide_setup():
        found = _on_shapes(code, start, (args, kwargs, init_params), False)
    return AbstractRun([*steps.gradients.values()], [*set_up.gradients.values()], *found)


def _on_shapes(
    code: ModelCode, fn: Callable[..., Any], inputs: tuple[Any, ...], trace_args: bool
) -> tuple[Any, Mapping[str, Site], list[Jaxpr]]:
    """Traces `fn`, and returns the shapes of its result, its sites and its forward runs.

    There is one forward run, as a jaxpr, for each outermost call of a NumPyro handler.
    """
    if trace_args:
        inputs = jax.tree.map(_as_shape, inputs)
    with numpyro_compat.handling.around(_mark_run):
        program = tracing.trace(subjects.call_on_shapes(fn, inputs, code.name), code.user)
    return program.outputs.fill(program.output_avals), program.sites, _marked_runs(program.jaxpr)


class _Run(str):
    pass


def _mark_run(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with jax.named_scope(_Run("run")), numpyro_compat.handling.around(None):
        return original(*args, **kwargs)


def _marked_runs(jaxpr: Jaxpr) -> list[Jaxpr]:
    runs: dict[int, list[Equation]] = collections.defaultdict(list)
    for eqn in jaxpr.eqns:
        for mark in marks_of(eqn, _Run):
            runs[id(mark)].append(eqn)
    return [eager.new_jaxpr(eqns, walk.unread_results(eqns)) for eqns in runs.values()]


def _as_shape(leaf: Any) -> jax.ShapeDtypeStruct:
    try:
        return avals.as_shape(jax.typeof(leaf))
    except TypeError as error:
        raise UsageError(
            f"With jit_model_args=True each argument must be an array or a number. "
            f"{source.summarise(error)}"
        ) from None
