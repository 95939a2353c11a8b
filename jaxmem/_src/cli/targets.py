"""Find what to report on in a module, and its arguments."""

import difflib
import functools
import inspect
import shlex
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from jaxmem._src.cli.loading import running_user_code
from jaxmem._src.errors import JaxmemError

_SUFFIX = "_args"


class Selected(NamedTuple):
    name: str
    fn: Callable[..., Any]
    make_args: Callable[[], tuple[Any, ...]]


def is_algorithm(value: object) -> bool:
    """Whether it is a NumPyro kernel, MCMC or SVI."""
    if "numpyro" not in sys.modules:
        return False
    from jaxmem._src.numpyro.subjects import ALGORITHMS

    return isinstance(value, ALGORITHMS)


def _is_reportable(value: object) -> bool:
    return callable(value) or is_algorithm(value)


def select(
    module: ModuleType, place: str, name: str | None, given: tuple[Any, ...] | None
) -> list[Selected]:
    """Returns the function `name` as a target, or with no name each `f` that has an `f_args`.

    `given` holds the arguments from `--args`. With those, there must be exactly one function.
    """
    if name is None:
        reportable = (name for name, fn in vars(module).items() if _is_reportable(fn))
        paired = [name for name in reportable if hasattr(module, name + _SUFFIX)]
        names = paired if given is None or len(paired) == 1 else _functions(module)
        if not names or (given is not None and len(names) > 1):
            problem = "Found nothing to report on" if given is None else "--args needs one function"
            raise JaxmemError(f"{problem} in {place}.\n{_guidance(module, place)}")
        return [target for n in names for target in select(module, place, n, given)]

    fn = _look_up(module, place, name)
    if given is not None:
        return [Selected(name, fn, lambda: given)]
    # For prior.log_prob, look for prior.log_prob_args, prior_log_prob_args or log_prob_args.
    siblings = [name, name.replace(".", "_"), name.rpartition(".")[2]]
    if is_algorithm(fn):
        from jaxmem._src.numpyro.subjects import ModelCode

        siblings.append(ModelCode.of(fn).name)  # the name of its model
    for sibling in siblings:
        found: Any = module
        for part in (sibling + _SUFFIX).split("."):
            found = getattr(found, part, None)
        if found is not None:
            make_args = functools.partial(_arguments, sibling + _SUFFIX, found, place)
            return [Selected(name, fn, make_args)]
    raise JaxmemError(f"{name} needs arguments.\n{_both_ways(place, name)}")


def _look_up(module: ModuleType, place: str, name: str) -> Callable[..., Any]:
    found: Any = module
    owner = place
    for part in name.split("."):
        if not hasattr(found, part):
            close = difflib.get_close_matches(part, dir(found), n=1)
            hint = f"Did you mean {close[0]}?" if close else _candidates(module)
            raise JaxmemError(f"{owner} has no {part}. {hint}")
        if inspect.isclass(found) and inspect.isfunction(inspect.getattr_static(found, part, None)):
            raise JaxmemError(
                f"{owner} is a class. Make an object of it in {place}, and name its {part}."
            )
        found, owner = getattr(found, part), part
    if not _is_reportable(found):
        raise JaxmemError(
            f"{name} is a {type(found).__name__}, not a function. {_candidates(module)}"
        )
    return found


def _arguments(name: str, found: Any, place: str) -> tuple[Any, ...]:
    if callable(found):
        with running_user_code(f"{name}() failed", place):
            found = found()
    if not isinstance(found, tuple | list) or hasattr(found, "_fields"):
        raise JaxmemError(
            f"{name} must be a tuple of arguments, or a function that returns one, but it gives a "
            f"{type(found).__name__}. For a single argument write (x,)."
        )
    return tuple(found)


def _functions(module: ModuleType) -> list[str]:
    """Returns the names of the module's own public functions, and of its objects' methods."""
    names = []
    for name, value in vars(module).items():
        is_own = getattr(value, "__module__", None) == module.__name__
        is_helper = name.startswith("_") or name.endswith(_SUFFIX) or name == "main"
        if is_helper or inspect.isclass(value):
            continue
        if callable(value) and (is_own or isinstance(value, functools.partial)):
            names.append(name)
        elif is_own:
            methods = vars(type(value)).items()
            names += [f"{name}.{m}" for m, fn in methods if inspect.isfunction(fn) and m[0] != "_"]
    return names


def _candidates(module: ModuleType) -> str:
    names = _functions(module)
    return f"Candidates: {', '.join(names)}." if names else "It defines no public function."


def _guidance(module: ModuleType, place: str) -> str:
    example = next(iter(_functions(module)), "loss")
    return f"{_candidates(module)}\n{_both_ways(place, example)}"


def _both_ways(place: str, name: str) -> str:
    is_method = "." in name
    return (
        "Either give the shapes of the arguments:\n"
        f"  jaxmem report {shlex.quote(f'{place}:{name}')} --args 'f32[1000,3]'\n"
        f"or put the arguments beside the function{', and name it' if is_method else ''}:\n"
        f"  {name.rpartition('.')[2]}{_SUFFIX} = (jnp.zeros((1000, 3)),)"
    )
