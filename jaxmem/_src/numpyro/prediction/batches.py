"""One call of a Predictive: its program for a batch of draws, and what the whole call holds."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmem._src.calls import tracing
from jaxmem._src.calls.arguments import Args, Kwargs
from jaxmem._src.calls.transforms import Transform
from jaxmem._src.compat import PyTree
from jaxmem._src.cost import host
from jaxmem._src.cost.device import default_device
from jaxmem._src.cost.eager import eagerly
from jaxmem._src.cost.holders import Holder, Label, total_of
from jaxmem._src.errors import UsageError
from jaxmem._src.jaxprs import avals
from jaxmem._src.numpyro import compat as numpyro_compat
from jaxmem._src.numpyro import subjects
from jaxmem._src.numpyro.run_costs import size_of, takes_device_memory
from jaxmem._src.numpyro.subjects import ModelCode
from jaxmem._src.planning.allowance import Allowance
from jaxmem._src.planning.problem import Problem
from jaxmem._src.sizes import plural

SAMPLES = "(samples)"  # the name of the program's inputs that are posterior samples


class Batch(NamedTuple):
    """The program that makes `size` draws at once.

    It takes the key, the index of its first draw, its posterior samples, and what it captured.
    """

    size: int
    problem: Problem
    of_guide: Mapping[str, Any]  # the shapes of the guide's draws, by site

    @property
    def results(self) -> Mapping[str, Any]:
        program = self.problem.program
        return program.outputs.fill(program.output_avals)


@dataclasses.dataclass(eq=False)
class Prediction:
    """A stock Predictive, and what it is called with."""

    predictive: Any
    rng_key: Any
    args: Args
    kwargs: Kwargs
    budget: int
    folder: Path | None = None  # where the results go, if not into memory

    def __post_init__(self) -> None:
        self.code = ModelCode.of(self.predictive)
        self.batch_shape = numpyro_compat.batch_shape_of(self.predictive)
        self.count = math.prod(self.batch_shape)
        self.batch: Callable[[int], Batch] = functools.cache(self._trace)
        if not self.batch(1).problem.program.sites:
            raise UsageError(
                f"{self.code.name} is no NumPyro model: it has no numpyro.sample statement."
            )

    def _trace(self, size: int) -> Batch:
        leaves, tree = jax.tree.flatten(self.predictive.posterior_samples)
        of_guide: dict[str, Any] = {}

        def predict(
            key: Any, start: Any, rows: list[Any], params: Any, args: Any, kwargs: Any
        ) -> Any:
            samples = jax.tree.unflatten(tree, rows)
            twin = numpyro_compat.with_samples(self.predictive, samples, (self.count,))
            twin.params = params
            with numpyro_compat.predicting_only(start, size) as made:
                results = twin(key, *args, **kwargs)
            of_guide.update(jax.tree.map(jax.typeof, made[0]) if twin.guide else {})
            return results

        shape = jax.ShapeDtypeStruct
        rows = [shape((size, *x.shape[len(self.batch_shape) :]), _dtype_of(x)) for x in leaves]
        own = shape(self.rng_key.shape, self.rng_key.dtype), shape((), np.int32), rows
        inputs = *own, self.predictive.params, tuple(self.args), dict(self.kwargs)
        call = subjects.call_on_shapes(predict, inputs, self.code.name)
        program = tracing.with_arrays_as_inputs(tracing.trace(call, self.code.user))
        names = [tracing.CLOSED_OVER] * len(program.input_names)
        names[2 : 2 + len(rows)] = [SAMPLES] * len(rows)
        program = dataclasses.replace(program, input_names=names)
        return Batch(size, Problem(program, Transform(), default_device(), Allowance(0)), of_guide)

    # What the whole call holds

    def _by_site(self, heading: str, one: Mapping[str, Any], copies: int = 1) -> Iterator[Holder]:
        program = self.batch(1).problem.program
        for site, value in one.items():
            leaves = [x.update(shape=x.shape[1:]) for x in jax.tree.leaves(value)]
            what = avals.describe(leaves[0]) if len(leaves) == 1 else plural(len(leaves), "array")
            stack = program.user.stack(program.sites[site]) if site in program.sites else ()
            label = Label(heading, f"{plural(self.count * copies, 'draw')} x {what}")
            yield Holder(
                self.count * copies * size_of(value), label, str(site), 1, self.count, stack
            )

    @functools.cached_property
    def results(self) -> tuple[Holder, ...]:
        return tuple(self._by_site("results", self.batch(1).results))

    @functools.cached_property
    def guide_draws(self) -> tuple[Holder, ...]:
        """The guide's draws, by site. With `batch_ndims=1`, it draws for each set of parameters."""
        params = jax.tree.leaves(self.predictive.params)
        copies = params[0].shape[0] if params and self.predictive.batch_ndims else 1
        return tuple(self._by_site("the guide's draws", self.batch(1).of_guide, copies))

    def _samples(self, is_shrunk: bool) -> Holder:
        """Returns a holder of the device memory that the posterior samples take.

        Unless it is shrunk, a Predictive copies all the samples on the host to the device, even if
        the model reads none.
        """
        needs = self.batch(1).problem.needs
        leaves = jax.tree.leaves(self.predictive.posterior_samples)
        nbytes = 0
        for x, value in zip(leaves, needs.main.graph.inputs[2:], strict=False):
            is_copied = isinstance(x, np.ndarray) or len(self.batch_shape) > 1
            is_held = value in needs.arguments and takes_device_memory(x)
            nbytes += size_of(x) * (is_held + (is_copied and not is_shrunk))
        return Holder(nbytes, Label("the posterior samples"))

    def as_it_is(self) -> Problem:
        """Returns the problem of one unshrunk draw, with all that NumPyro holds around it."""
        one = self.batch(1).problem
        held = (self._samples(is_shrunk=False), *self.guide_draws, *self.results)
        allowance = Allowance(self.budget, beside=held, purpose="prediction")
        if len(self.batch_shape) > 1:
            copy = Holder(
                total_of(self.results), Label("a copy of the results, in their last shape")
            )
            allowance = allowance.or_at_another_time([*held, copy])
        if self.is_uncompiled or self.predictive.infer_discrete:
            whole = self.batch(self.count if self.is_uncompiled else 1).problem
            needs = eagerly(whole.program.jaxpr, whole.device)
            allowance = allowance.or_at_another_time(needs.holders(whole.program.user))
        return one.within(allowance)

    @property
    def is_uncompiled(self) -> bool:
        """Whether NumPyro makes all the draws at once, outside `jax.jit`."""
        return self.predictive.parallel or self.count == 1

    # What the call holds when it is shrunk

    @functools.cached_property
    def keeps_results_on_host(self) -> bool:
        nbytes = total_of(self.results)
        has_host = not default_device().shares_host_memory and nbytes <= host.capacity()
        return has_host and 2 * nbytes > self.budget and not self.folder

    def in_batches(self, confirm: bool | None) -> Batch:
        """Returns a batch that is large enough to keep the device busy, and that fits.

        The size is halved until it fits. A batch of one draw is returned even if it does not.
        """
        results = () if self.folder or self.keeps_results_on_host else self.results
        beside = self._samples(is_shrunk=True), *results
        allowance = Allowance(self.budget, beside=beside, purpose="prediction")
        one = self.batch(1)
        needs = one.problem.needs
        each = size_of([one.results, one.of_guide, self._one_sample])
        each += needs.temp_bytes if self.predictive.parallel else 0
        room = min((allowance.for_program - needs.peak_bytes) // 2, needs.device.working_set_bytes)
        size = min(max(room // max(each, 1), 1), self.count)
        while True:
            size = math.ceil(self.count / math.ceil(self.count / size))
            batch = self.batch(size)
            batch = batch._replace(problem=batch.problem.within(allowance))
            if size == 1 or batch.problem.fits_unchanged(confirm):
                return batch
            size //= 2

    @property
    def _one_sample(self) -> PyTree:
        """The shapes of those parts of one posterior sample that the model reads."""
        problem = self.batch(1).problem
        inputs = zip(problem.program.input_names, problem.needs.main.graph.inputs, strict=True)
        return [x.aval for name, x in inputs if name == SAMPLES and x in problem.needs.arguments]


def _dtype_of(x: Any) -> Any:
    return jax.dtypes.canonicalize_dtype(x.dtype, allow_extended_dtype=True)
