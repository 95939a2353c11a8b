"""A convolution that keeps its operands in the order that XLA's fast CPU kernels want.

XLA puts them into that order only outside loops and branches. Inside, those that JAX makes for a
gradient run about thirty times as long, and rewrites put code into loops and branches.
"""

import functools
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.interpreters import ad

from jaxmem._src import compat
from jaxmem._src.autodiff.rewriter import Rewriter
from jaxmem._src.compat import Array, Arrays, Equation, FlatFunction, Jaxpr, Primitive, Pushed
from jaxmem._src.jaxprs import avals
from jaxmem._src.jaxprs.evaluate import evaluate, restricted, retrace

# If input features times output features is at most this, XLA's plain loop is up to four times
# faster than its fast kernels.
_FEW_FEATURES = 4


def with_features_last(jaxpr: Jaxpr) -> Jaxpr:
    """Returns `jaxpr` with our convolution in place of JAX's, wherever that is faster.

    If no convolution would gain, it returns the same object.
    """
    return _Replacer().jaxpr(jaxpr)


class _Replacer(Rewriter):
    def is_target(self, eqn: Equation) -> bool:
        if eqn.primitive is not lax.conv_general_dilated_p or eqn.params["out_sharding"]:
            return False
        kernel, (out, into, *_) = eqn.invars[1].aval, eqn.params["dimension_numbers"].rhs_spec
        return kernel.shape[out] * kernel.shape[into] > _FEW_FEATURES

    def replace(self, eqn: Equation, *args: Array) -> Arrays:
        return _convolve.bind(*args, **eqn.params)


def _jaxs(lhs: Array, rhs: Array, **params: Any) -> list[Array]:
    return [lax.conv_general_dilated_p.bind(lhs, rhs, **params)]


def _as_ours(fn: FlatFunction, *args: Array) -> Arrays:
    return evaluate(with_features_last(retrace(fn, avals.of(args))), *args)


def _expand(lhs: Array, rhs: Array, *, dimension_numbers: Any, **params: Any) -> list[Array]:
    (batch, feature, *space), (out, into, *window), result = dimension_numbers
    last, spatial = len(space) + 1, range(1, len(space) + 1)
    image = (0, last, *spatial)
    numbers = lax.ConvDimensionNumbers(image, (last, last - 1, *range(len(space))), image)
    lhs = lax.transpose(lhs, (batch, *space, feature))
    rhs = lax.transpose(rhs, (*window, into, out))
    (found,) = _jaxs(lhs, rhs, dimension_numbers=numbers, **params)
    return [lax.transpose(found, np.argsort((result[0], *result[2:], result[1])).tolist())]


def _jvp(primals: Arrays, tangents: Arrays, **params: Any) -> Pushed:
    convolve = functools.partial(_convolve.bind, **params)
    terms = [
        restricted(convolve, primals, [i])(tangent)[0]
        for i, tangent in enumerate(tangents)
        if type(tangent) is not ad.Zero
    ]
    return convolve(*primals), [functools.reduce(lax.add, terms)]


def _transpose(cotangents: Arrays, *args: Array, **params: Any) -> list[Array]:
    if type(cotangents[0]) is ad.Zero:
        return [None, None]
    linear = int(ad.is_undefined_primal(args[1]))

    def pull(cotangent: Array, other: Array) -> Arrays:
        along = restricted(functools.partial(_jaxs, **params), [other, other], [linear])
        return jax.linear_transpose(along, args[linear].aval)([cotangent])

    (pulled,) = _as_ours(pull, *cotangents, args[1 - linear])
    return [None, pulled] if linear else [pulled, None]


def _batched(args: Arrays, axes: compat.BatchAxes, axis: compat.BatchAxis, **params: Any) -> Any:
    if all(each is None for each in axes):
        return _convolve.bind(*args, **params), [None]
    return _as_ours(jax.vmap(functools.partial(_jaxs, **params), tuple(axes)), *args), [0]


def _types(*operands: compat.Aval, **params: Any) -> list[compat.Aval]:
    return [lax.conv_general_dilated_p.abstract_eval(*operands, **params)[0]]


# This primitive has the same name as JAX's, so all of jaxmem's rules for that name apply to it.
_convolve: Primitive = compat.new_primitive(
    lax.conv_general_dilated_p.name, _types, _expand, _batched, jvp=_jvp, transpose=_transpose
)
