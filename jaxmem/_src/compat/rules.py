"""Recognise the custom rules and the solvers of JAX, and of the libraries built on it."""

import itertools
import os
from typing import Any

import jax

from jaxmem._src.compat.aliases import Equation
from jaxmem._src.compat.jaxprs import function_name
from jaxmem._src.compat.primitives import basic_primitives
from jaxmem._src.compat.private import JAX_FOLDER, VERSION
from jaxmem._src.compat.sources import code_locations


def is_jaxs_own_rule(eqn: Equation) -> bool:
    """Whether a custom rule is that of one of JAX's functions, such as `relu` or `odeint`."""
    if eqn.primitive.name == "custom_vjp_call":
        info = eqn.params["call_jaxpr"].jaxpr.debug_info
        return os.path.join(JAX_FOLDER, "experimental", "ode.py") in info.func_src_info
    info = getattr(eqn.params.get("jvp_jaxpr_fun"), "debug_info", None)
    folders = (os.path.join(JAX_FOLDER, "_src", name) for name in ("nn", "numpy", "ops", "scipy"))
    return any(folder in getattr(info, "func_src_info", "") for folder in folders)


def is_jaxs_own_primitive(eqn: Equation) -> bool:
    """Whether it is one of JAX's basic primitives, whose rules change only with its version."""
    return basic_primitives().get(eqn.primitive.name) is eqn.primitive


def is_rule_of_smooth_function(eqn: Equation) -> bool:
    """Whether it is a rule of JAX's that agrees everywhere with its function's own derivative.

    The rule of `relu` differs at zero, and that of `logaddexp` where its operands are equal.
    """
    smooth = "_softmax", "logit"
    return is_jaxs_own_rule(eqn) and function_name(eqn.params["call_jaxpr"]) in smooth


def is_normaliser(eqn: Equation) -> bool:
    """Whether it is JAX's `logsumexp` or `softmax`, with no weights and no mask.

    From 0.12 they have custom rules. Their bodies, with the maximum held constant, are what JAX
    differentiated before, and have the same derivatives.
    """
    if eqn.primitive.name != "custom_jvp_call" or not is_jaxs_own_rule(eqn):
        return False
    types = [atom.aval.dtype for atom in (*eqn.invars, *eqn.outvars)]
    is_plain = len(types) == 2 and jax.dtypes.issubdtype(types[0], jax.numpy.floating)
    return is_plain and function_name(eqn.params["call_jaxpr"]) in ("_logsumexp_impl", "_softmax")


def is_called_by_solver(eqn: Equation) -> bool:
    """Whether Equinox, or one of the solvers that are built on it, makes this call itself."""
    files = (code.co_filename for code, _ in code_locations(eqn.source_info.traceback))
    outside = (file for file in files if not file.startswith(JAX_FOLDER) and "_unvmap" not in file)
    return not {"equinox", "diffrax", "optimistix", "lineax"}.isdisjoint(
        next(outside, "").split(os.sep)
    )


def file_that_calls(rule: Equation) -> str:
    """Returns the file that calls a custom rule's function, skipping JAX and Equinox's wrapper."""
    files = (code.co_filename for code, _ in code_locations(rule.source_info.traceback))
    wrapper = os.path.join("equinox", "_ad.py")
    return next((f for f in files if not (f.startswith(JAX_FOLDER) or f.endswith(wrapper))), "")


def is_lineaxs_solve(eqn: Equation) -> bool:
    """Whether it is the primitive of `lineax.linear_solve`, whose `impl` JAX can trace."""
    primitive, params = eqn.primitive, eqn.params
    while primitive.name == "vprim":  # Equinox wraps it in one of these for each `vmap`
        primitive, params = params["prim"], dict(params["params"])
    return primitive.name == "linear_solve" and any(map(is_equinox_side_channel, params.values()))


def is_equinox_side_channel(value: Any) -> bool:
    """Whether a parameter only hands the structure of a primitive's results to its caller."""
    return type(value).__module__ == "equinox.internal._primitive"


def is_librarys_solver(eqn: Equation) -> bool:
    """Whether a custom rule is that of `odeint`, of Equinox's loops or of a library of solvers."""
    files = (code.co_filename for code, _ in code_locations(eqn.source_info.traceback))
    folders = (set(file.split(os.sep)) for file in files)
    known = {"diffrax", "optimistix", "lineax", "jaxopt", "ott"}
    for parts in itertools.takewhile({"jax", "equinox", *known}.intersection, folders):
        if parts & known or parts >= {"equinox", "_loop"} or parts >= {"jax", "ode.py"}:
            return True
    return False


def is_while_reversal_error(error: BaseException) -> bool:
    return "Reverse-mode differentiation does not work for lax.while_loop" in str(error)


def is_custom_vjp_error(error: BaseException) -> bool:
    return "forward-mode autodiff (jvp) to a custom_vjp" in str(error)


def can_rebuild_scans_in_jvp_rules() -> bool:
    """Before 0.10, such a scan marks which operands are linear, and a rebuilt one would not."""
    return VERSION >= (0, 10)


def hoisting_drops_custom_jvp() -> bool:
    """Whether a scan inlines a `custom_jvp` in its body when it moves constant work out of that."""
    return VERSION < (0, 12)
