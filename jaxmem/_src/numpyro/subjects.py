"""The subject that `jaxmem.numpyro` is given: its name, its module and its classes.

A "stock" class or object is the original one. A "shrunk" one is what `shrink` makes of it.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import numpyro
from numpyro.infer import AIES, ESS, MCMC, SA, SVI, Predictive
from numpyro.infer.mcmc import MCMCKernel

from jaxmem._src.calls import arguments, tracing, trees
from jaxmem._src.calls.arguments import Args, Kwargs
from jaxmem._src.calls.transforms import ValueAndGrad
from jaxmem._src.compat import PyTree
from jaxmem._src.cost.device import default_device
from jaxmem._src.errors import JaxmemError, UsageError
from jaxmem._src.jaxprs import avals, source
from jaxmem._src.numpyro import compat as numpyro_compat
from jaxmem._src.planning.allowance import Allowance
from jaxmem._src.planning.problem import Problem

ALGORITHMS = MCMCKernel, MCMC, SVI
OfParameters = Callable[[PyTree], PyTree]  # a potential or a loss
IN_TURN = "one particle at a time"


@dataclasses.dataclass(frozen=True)
class ModelCode:
    """The name of the user's model or potential, and the module whose lines count as theirs."""

    name: str
    module: str

    @property
    def user(self) -> source.UserCode:
        return source.UserCode(self.module)

    @classmethod
    def of(cls, algorithm: Any) -> "ModelCode":
        if isinstance(algorithm, SVI | Predictive):
            fn = algorithm.model
        else:
            kernel = stock_copy(algorithm.sampler if isinstance(algorithm, MCMC) else algorithm)
            fn = numpyro_compat.model_of(kernel) or numpyro_compat.potential_fn_of(kernel) or kernel
        # Kernels wrap the model in partials of their own.
        while isinstance(fn, functools.partial) and _is_numpyros(fn.func) and fn.args:
            fn = fn.args[0]
        return cls(arguments.name_of(fn), source.module_of(fn))

    def problem(
        self,
        fn: OfParameters,
        params: PyTree,
        has_aux: bool,
        batch: int,
        allowance: Allowance,
    ) -> Problem:
        """Returns the planning problem for the gradient of `fn`, for `batch` chains at once."""
        call = self._call(fn, params)
        if not call.arrays:
            raise UsageError(
                f"{self.name} has no continuous latent site and no parameter, so there is no "
                "gradient to take."
            )
        program = tracing.trace(call, self.user)
        transform = ValueAndGrad.of(call, program, 0, has_aux, batch)
        return Problem(program, transform, default_device(), allowance, call=call)

    def program(self, fn: OfParameters, params: PyTree) -> tracing.Program:
        """Traces `fn`. The program takes the leaves of `params`, and then the captured tracers."""
        leaves, tree = jax.tree.flatten(params)
        call = self._call(
            lambda leaves: fn(jax.tree.unflatten(tree, leaves)),
            [avals.as_shape(jax.typeof(x)) for x in leaves],
        )
        return tracing.trace(call, self.user)

    def _call(self, fn: OfParameters, params: PyTree) -> arguments.Call:
        # The model gets a copy, since NumPyro ignores any change that it makes to its parameters.
        return arguments.Call.of(lambda params: fn(trees.copy(params)), [params], {}, self.name)


def _is_numpyros(fn: Any) -> bool:
    return getattr(fn, "__module__", "").startswith("numpyro.")


_classes: dict[tuple[type, type], type] = {}


class ShrunkMixin:
    """The base of the mixins that make a shrunk subclass of a NumPyro class.

    The mixin comes before the NumPyro class among the bases, so `isinstance` tests still pass.
    """

    stock: ClassVar[type]
    mixin: ClassVar[type["ShrunkMixin"]]

    @classmethod
    def over(cls, stock: type) -> type:
        if (cls, stock) not in _classes:
            attributes = {"stock": stock, "mixin": cls}
            _classes[cls, stock] = type(stock)(stock.__name__, (cls, stock), attributes)
        return _classes[cls, stock]

    @classmethod
    def of(cls, stock: Any, **attributes: Any) -> Any:
        twin = _uninitialised(cls, type(stock))
        vars(twin).update(vars(stock), **attributes)
        return twin

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _uninitialised, (self.mixin, self.stock), self.__getstate__()


def _uninitialised(mixin: type[ShrunkMixin], stock: type) -> Any:
    return object.__new__(mixin.over(stock))


def stock_class(kind: type) -> type:
    return kind.stock if issubclass(kind, ShrunkMixin) else kind


def stock_copy(kernel: MCMCKernel) -> Any:
    """Returns an unshrunk copy of the kernel, which can be set up without changing the user's."""
    twin = numpyro_compat.fresh_copy(kernel, stock_class)
    for each in numpyro_compat.kernels_in(twin):
        if (potential := vars(each).pop("jaxmem_potential", None)) and potential.potential_fn:
            numpyro_compat.set_potential_fn(each, potential.potential_fn)
    return twin


def stock_twin(algorithm: MCMC | SVI | Predictive) -> Any:
    twin: Any = object.__new__(stock_class(type(algorithm)))
    vars(twin).update({k: v for k, v in vars(algorithm).items() if not k.startswith("jaxmem_")})
    return twin


def fitter_of(algorithm: Any) -> Any:
    """Returns the algorithm's `Fitter`, or None if the algorithm has not been shrunk."""
    if isinstance(algorithm, MCMC):
        return fitter_of(algorithm.sampler)
    if not isinstance(algorithm, MCMCKernel):
        return getattr(algorithm, "jaxmem_fitter", None)
    shrunk = [
        each for each in numpyro_compat.kernels_in(algorithm) if isinstance(each, ShrunkMixin)
    ]
    return vars(shrunk[0])["jaxmem_potential"].fitter if shrunk else None


def takes_gradients(kernel: MCMCKernel) -> bool:
    return not isinstance(kernel, SA | AIES | ESS)


def call_on_shapes(fn: Callable[..., Any], args: tuple[Any, ...], name: str) -> arguments.Call:
    """Returns a call of `fn` in which only the `jax.ShapeDtypeStruct`s in `args` are traced.

    Real data stays concrete, as in NumPyro, since a model may read the values of a NumPy array.
    """
    arrays, skeleton = trees.split(args)
    shapes = {i: x for i, x in enumerate(arrays) if isinstance(x, jax.ShapeDtypeStruct)}

    def of_shapes(traced: dict[int, Any]) -> Any:
        filled = [traced.get(i, x) for i, x in enumerate(arrays)]
        return fn(*(skeleton.fill(filled) if shapes else args))

    return arguments.Call.of(of_shapes, [shapes], {}, name)


class _FirstStatement(BaseException):
    def __init__(self, is_keyless: bool) -> None:
        self.is_left_open = is_keyless and not numpyro_compat.is_inference_under_way()
        self.is_recorded = numpyro_compat.is_recording()


class _Probe(numpyro.handlers.Messenger):
    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] in ("sample", "control_flow"):
            raise _FirstStatement(msg["kwargs"].get("rng_key") is None)


def _first_statement(fn: Callable[..., Any], args: Args, kwargs: Kwargs) -> _FirstStatement | None:
    call = call_on_shapes(lambda a, k: fn(*a, **k), (tuple(args), kwargs), arguments.name_of(fn))
    try:
        with _Probe():
            tracing.trace(call, source.UserCode(source.module_of(fn)))
    except _FirstStatement as statement:
        return statement
    return None


def is_model(fn: Callable[..., Any], args: Args) -> bool:
    """Whether `fn` is a NumPyro model, and not a function such as a potential that runs one.

    A model's first `sample` or `scan` has no key, and no `seed` or `trace` handler around it.
    """
    with contextlib.suppress(JaxmemError):  # the later inspection reports the error
        return bool((first := _first_statement(fn, args, {})) and first.is_left_open)
    return False


def check_is_model(fn: Callable[..., Any], args: Args, kwargs: Kwargs) -> None:
    try:
        first = _first_statement(fn, args, kwargs)
    except JaxmemError:
        # It may only need a handler, such as `seed`. If not, the inspection reports the error.
        return
    if first is None or first.is_recorded:
        what = "runs a model itself" if first else "has no numpyro.sample statement"
        raise UsageError(
            f"{arguments.name_of(fn)} is no NumPyro model: it {what}. Pass the model, its kernel, "
            "MCMC, SVI or Predictive, or give this function to jaxmem.inspect."
        )
