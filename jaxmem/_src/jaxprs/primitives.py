"""What each primitive means, on any device. One that is not listed is taken to be opaque.

`splits.py` has the axes along which each can be cut, and `cost/operations.py` how XLA runs it.
"""

from jaxmem._src import compat
from jaxmem._src.compat import Equation


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


class Derived:
    """The base class for parameters of jaxmem's primitives that follow from the rest of the jaxpr.

    They add no information, so `hashing.exact` ignores them.
    """


OPAQUE_CALL = "jaxmem_opaque_call"

LOOPS = names("scan while")
CONTROL_FLOW = LOOPS | {"cond"}

# These run their one jaxpr, and JAX differentiates that jaxpr.
PLAIN_CALLS = names("jit closed_call core_call eval_jaxpr remat2")
# These run their one jaxpr too, but their derivative comes from a rule.
CUSTOM_CALLS = names("custom_jvp_call custom_vjp_call")
# These are all the primitives that run one jaxpr exactly once.
CALLS = PLAIN_CALLS | CUSTOM_CALLS | {OPAQUE_CALL, "custom_vmap_call", "composite", "shard_map"}
# These do nothing but run their jaxprs, so an equivalent jaxpr can take the place of each.
TRANSPARENT = PLAIN_CALLS | CONTROL_FLOW | {"shard_map"}

# Each element of the result depends only on the same element of each operand.
ARITHMETIC = names("""
    add add_any sub mul neg abs sign max min clamp and or not xor eq ne lt le gt ge select_n
    convert_element_type bitcast_convert_type reduce_precision floor ceil round is_finite square
    integer_pow shift_left shift_right_logical shift_right_arithmetic real imag complex conj
    fma fmuladd one_minus_square polynomial nextafter select_if_vmap div rem
""")
TRANSCENDENTAL = names("""
    pow exp exp2 expm1 log log2 log1p sqrt rsqrt cbrt logistic sin cos tan tanh sinh cosh asin
    acos atan atan2 asinh acosh atanh erf erfc erf_inv lgamma digamma bessel_i0e bessel_i1e
    sinpi cospi tanpi asinpi acospi atanpi atan2pi exp2m1 log2p1
""")
_OTHER_ELEMENTWISE = names("""
    stop_gradient copy name igamma igammac polygamma zeta regularized_incomplete_beta
    population_count clz threefry2x32 random_clone pvary nonbatchable create_linear
    nondifferentiable nondifferentiable_backward eq_to le_to lt_to mulhi igamma_grad_a
    random_gamma_grad stage jaxmem_stored jaxmem_twin jaxmem_via_twin
""")
ELEMENTWISE = ARITHMETIC | TRANSCENDENTAL | _OTHER_ELEMENTWISE

REDUCTIONS = names("""
    reduce_sum reduce_max reduce_min reduce_prod reduce_and reduce_or reduce argmax argmin
""")

PRODUCTS = names("dot_general conv_general_dilated")
SCATTERS = names("scatter scatter-add scatter-sub scatter-mul scatter-min scatter-max")
# These work on each matrix in the last two axes of their first operand.
FACTORISATIONS = names("""
    cholesky lu qr geqrf geqp3 householder_product ormqr eig eigh svd schur hessenberg tridiagonal
    symmetric_product
""")
# Equinox's reductions over the axis of a `vmap`.
OVER_THE_BATCH = names("unvmap_any unvmap_all unvmap_max")

# These are linear in all their floating operands together, so no derivative of theirs is infinite.
ADDITIVE = names("""
    add add_any sub select_n concatenate stack pad dynamic_update_slice scatter scatter-add
    scatter-sub complex
""")

# The result holds the operand's elements, in the same order.
VIEWS = names("""
    reshape squeeze expand_dims stop_gradient copy name pvary sharding_constraint reshard
    device_put random_wrap random_unwrap random_clone to_edtype from_edtype stage
    jaxmem_batch_max jaxmem_true jaxmem_tie jaxmem_aligned jaxmem_shared jaxmem_twin jaxmem_via_twin
    jaxmem_checked layout_constraint create_linear nonbatchable nondifferentiable_backward
    announce_transform
""")

# The result is large, but has no more content than a small operand.
FILLERS = names("broadcast_in_dim iota empty empty2 zeros_like")


def is_loop(eqn: Equation) -> bool:
    return eqn.primitive.name in LOOPS


def is_plain_call(eqn: Equation) -> bool:
    """Whether the equation is a call that can be inlined with the same results and derivatives."""
    name = eqn.primitive.name
    return name in PLAIN_CALLS and (name != "jit" or not compat.sets_shardings(eqn))
