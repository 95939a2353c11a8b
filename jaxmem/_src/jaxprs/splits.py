"""The axes along which each primitive can be computed in tiles. An unlisted primitive has none."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxmem._src import compat
from jaxmem._src.compat import Atom, Equation
from jaxmem._src.jaxprs import high_level, primitives

Axis = int | None  # None: the whole array
SUMMED = -1  # in place of an axis: the tiles' values add up to the whole
FINAL = -2  # in place of an axis: a scan's last carry, which is known only after the last tile


class Split(NamedTuple):
    """One way to compute an equation in tiles: the axis to cut in each operand and each result.

    For `x @ y`, `Split((0, None), (0,))` says that some rows of `x` and all of `y` give those rows
    of the result. `Split((1, 0), (None,), "sum")` cuts the contracted axis, and adds the tiles up.

    Attributes:
      merge: if the result lacks the cut axis, how to combine the tiles' results, such as "sum".
      inner_units: for a call, the greatest common divisor of the lengths of the axes cut inside it.
      is_local: whether its uncut results, such as a count of steps, hold for one tile only.
    """

    operands: tuple[Axis, ...]
    results: tuple[Axis, ...]
    merge: str | None = None
    inner_units: int = 0
    is_local: bool = False

    @property
    def axes(self) -> tuple[Axis, ...]:
        """The axes of the results, which are all `SUMMED` if there is a `merge` of any kind."""
        return (SUMMED,) * len(self.results) if self.merge else self.results


def of_primitive(eqn: Equation) -> Iterable[Split]:
    name = eqn.primitive.name
    if name in primitives.ELEMENTWISE or compat.high_level_name(eqn) in high_level.ELEMENTWISE:
        return _elementwise(eqn)
    return _RULES[name](eqn) if name in _RULES else ()


def is_known(eqn: Equation) -> bool:
    name = eqn.primitive.name
    return name in primitives.ELEMENTWISE or name in _RULES


def _shape(atom: Atom) -> tuple[int, ...]:
    return atom.aval.shape


def _elementwise(eqn: Equation) -> Iterator[Split]:
    shape = _shape(eqn.outvars[0])
    if all(len(_shape(atom)) in (0, len(shape)) for atom in eqn.invars) and all(
        _shape(var) == shape for var in eqn.outvars
    ):
        for d, length in enumerate(shape):
            axes = (d if _shape(atom)[d : d + 1] == (length,) else None for atom in eqn.invars)
            yield Split(tuple(axes), (d,) * len(eqn.outvars))


def _alike(eqn: Equation, axes: Iterable[int]) -> Iterator[Split]:
    """Yields, for each of `axes`, the split that cuts it in every array that is not a scalar."""
    for d in axes:
        operands = tuple(d if _shape(atom) else None for atom in eqn.invars)
        yield Split(operands, (d,) * len(eqn.outvars))


def _but(busy: Callable[[Equation], Iterable[int]]) -> Callable[[Equation], Iterator[Split]]:
    """Returns a rule that splits along every axis except those that `busy(eqn)` lists."""

    def rule(eqn: Equation) -> Iterator[Split]:
        rank = len(_shape(eqn.invars[0]))
        return _alike(eqn, sorted({*range(rank)} - {d % rank for d in busy(eqn)}))

    return rule


def _resized(eqn: Equation) -> list[int]:
    pairs = zip(_shape(eqn.invars[0]), _shape(eqn.outvars[0]), strict=True)
    return [d for d, (before, after) in enumerate(pairs) if before != after]


def _updated(eqn: Equation) -> list[int]:
    pairs = zip(_shape(eqn.invars[0]), _shape(eqn.invars[1]), strict=True)
    return [d for d, (whole, part) in enumerate(pairs) if whole != part]


def _padded(eqn: Equation) -> list[int]:
    return [d for d, widths in enumerate(eqn.params["padding_config"]) if any(widths)]


def _windowed(eqn: Equation) -> list[int]:
    every = "window_dimensions", "window_strides", "base_dilation", "window_dilation"
    names = [name for name in every if name in eqn.params]
    return [
        d
        for d, padding in enumerate(eqn.params["padding"])
        if any(padding) or any(eqn.params[name][d] != 1 for name in names)
    ]


def _dropping(eqn: Equation, dropped: Sequence[int]) -> Iterator[Split]:
    kept = [d for d in range(len(_shape(eqn.invars[0]))) if d not in dropped]
    return (Split((d,), (k,) * len(eqn.outvars)) for k, d in enumerate(kept))


def _reduce(eqn: Equation) -> Iterator[Split]:
    yield from _dropping(eqn, eqn.params["axes"])
    if eqn.primitive.name.startswith("reduce_"):
        merge = eqn.primitive.name.removeprefix("reduce_")
        yield from (Split((d,), (None,), merge) for d in eqn.params["axes"])


def _dot(eqn: Equation) -> Iterator[Split]:
    summed, batch = eqn.params["dimension_numbers"]
    left, right = (
        [d for d in range(len(_shape(atom))) if d not in (*summed[side], *batch[side])]
        for side, atom in enumerate(eqn.invars)
    )
    kept = [*zip(*batch, strict=True), *((d, None) for d in left), *((None, d) for d in right)]
    yield from (Split(axes, (k,)) for k, axes in enumerate(kept))
    yield from (Split(axes, (None,), "sum") for axes in zip(*summed, strict=True))


def _broadcast(eqn: Equation) -> Iterator[Split]:
    sources = {d: k for k, d in enumerate(eqn.params["broadcast_dimensions"])}
    for d, length in enumerate(_shape(eqn.outvars[0])):
        is_spread = d not in sources or _shape(eqn.invars[0])[sources[d]] != length
        yield Split((None if is_spread else sources[d],), (d,))


def _reshape(eqn: Equation) -> Iterator[Split]:
    """Matches an operand's axis with a result's if the axes before each have the same total size.

    Their lengths need only share a factor. From (6, 4) to (24,), axis 0 matches axis 0.
    """
    before, after = _shape(eqn.invars[0]), _shape(eqn.outvars[0])
    starts = {math.prod(after[:k]): k for k, length in enumerate(after) if length > 1}
    for d, length in enumerate(before if eqn.params["dimensions"] is None else ()):
        k = starts.get(math.prod(before[:d]))
        if k is not None and math.gcd(length, after[k]) > 1:
            yield Split((d,), (k,))


def _stack(eqn: Equation) -> Iterator[Split]:
    for d in range(len(_shape(eqn.invars[0]))):
        yield Split((d,) * len(eqn.invars), (d + (d >= eqn.params["axis"]),))


def _gather(eqn: Equation) -> Iterator[Split]:
    numbers, sizes = eqn.params["dimension_numbers"], eqn.params["slice_sizes"]
    table, result = _shape(eqn.invars[0]), eqn.outvars[0].aval
    paired = _paired(numbers.start_indices_batching_dims, numbers)
    for d, k in enumerate(index_axes(eqn)):
        yield Split((paired.get(d), d), (k,))
    gone = *numbers.collapsed_slice_dims, *numbers.operand_batching_dims
    kept = (d for d in range(len(table)) if d not in gone)
    for d, k in zip(kept, numbers.offset_dims, strict=True):
        if sizes[d] == table[d] and d not in numbers.start_index_map:
            yield Split((d, None), (k,))
    if jnp.issubdtype(result.dtype, jnp.number):
        indexed = (d for d in numbers.start_index_map if sizes[d] == 1)
        yield from (Split((d, None), (None,), "sum") for d in indexed)


def _paired(of_indices: Sequence[int], numbers: Any) -> dict[int, int]:
    """Maps each batch axis of the indices to the matching batch axis of the operand."""
    return dict(zip(of_indices, numbers.operand_batching_dims, strict=True))


def index_axes(gather: Equation) -> list[int]:
    """The axes of the result that come from the indices."""
    offsets = gather.params["dimension_numbers"].offset_dims
    return [k for k in range(len(_shape(gather.outvars[0]))) if k not in offsets]


def _scatter(eqn: Equation) -> Iterator[Split]:
    numbers = eqn.params["dimension_numbers"]
    table, _, updates = map(_shape, eqn.invars)
    paired = _paired(numbers.scatter_indices_batching_dims, numbers)
    scattered = (d for d in range(len(updates)) if d not in numbers.update_window_dims)
    for k, d in enumerate(scattered):
        if k in paired or eqn.primitive.name == "scatter-add":
            yield Split((paired.get(k), k, d), (paired.get(k),), None if k in paired else "sum")
    gone = *numbers.inserted_window_dims, *numbers.operand_batching_dims
    kept = (d for d in range(len(table)) if d not in gone)
    for d, k in zip(kept, numbers.update_window_dims, strict=True):
        if updates[k] == table[d] and d not in numbers.scatter_dims_to_operand_dims:
            yield Split((d, None, int(k)), (d,))
    if 16 * math.prod(updates) <= math.prod(table):  # each tile goes through all the updates
        indexed = {*numbers.scatter_dims_to_operand_dims} & {*numbers.inserted_window_dims}
        yield from (Split((d, None, None), (d,)) for d in sorted(indexed))


def _convolve(eqn: Equation) -> Iterator[Split]:
    image, kernel, result = eqn.params["dimension_numbers"]
    if eqn.params["batch_group_count"] == 1:
        yield Split((image[0], None), (result[0],))
        if eqn.params["feature_group_count"] == 1:
            yield Split((None, kernel[0]), (result[1],))
            yield Split((image[1], kernel[1]), (None,), "sum")


def _matrices(eqn: Equation) -> Iterator[Split]:
    return _alike(eqn, range(len(_shape(eqn.invars[0])) - 2))


def _solve(eqn: Equation) -> Iterator[Split]:
    yield from _matrices(eqn)
    free = len(_shape(eqn.invars[1])) - (1 if eqn.params["left_side"] else 2)
    yield Split((None, free), (free,))


def is_threefry(keys: Atom) -> bool:
    return str(keys.aval.dtype) == "key<fry>"


def _is_partitionable(eqn: Equation) -> bool:
    with eqn.ctx.manager:
        return bool(jax.config.jax_threefry_partitionable)


def _for_each_key(eqn: Equation) -> Iterator[Split]:
    """Yields the splits of a random primitive, which has some only if its keys are threefry's.

    Other generators draw for a whole batch of keys from the first one, so a tile would differ.
    """
    keys = eqn.invars[0].aval
    if not is_threefry(eqn.invars[0]):
        return
    yield from _alike(eqn, range(keys.ndim))
    if eqn.primitive.name == "random_bits" and _is_partitionable(eqn):
        yield from (Split((None,), (d,)) for d in range(keys.ndim, eqn.outvars[0].aval.ndim))


def _leading(eqn: Equation) -> Iterator[Split]:
    """Yields a split for each leading axis that all the operands and results have."""
    ranks = [atom.aval.ndim for atom in (*eqn.invars, *eqn.outvars)]
    return _alike(eqn, range(min(ranks)))


def _passed_on(eqn: Equation) -> Iterator[Split]:
    """Yields the splits of a primitive that returns its operands unchanged.

    Operands that have an axis of the same length are cut along it together.
    """
    shapes = [getattr(atom.aval, "shape", ()) for atom in eqn.invars]
    for d, length in dict.fromkeys(pair for shape in shapes for pair in enumerate(shape)):
        axes = tuple(axis_of(shape, length, d) for shape in shapes)
        yield Split(axes, axes)


def axis_of(shape: Sequence[int], length: int, preferred: int) -> Axis:
    matches = [d for d, own in enumerate(shape) if own == length]
    return preferred if preferred in matches else min(matches, default=None)


def _reduce_together(eqn: Equation) -> Iterator[Split]:
    for split in _dropping(eqn, eqn.params["dimensions"]):
        operands = (split.operands[0] if _shape(atom) else None for atom in eqn.invars)
        yield split._replace(operands=tuple(operands))


def _along_vmap(eqn: Equation) -> Iterator[Split]:
    """Yields the split along the batch axis of `vprim`, Equinox's primitive for a `vmap`."""
    yield Split(tuple(eqn.params["__batch_axes"]), (0,) * len(eqn.outvars))


def _over_the_batch(eqn: Equation) -> Iterator[Split]:
    """Yields the splits of Equinox's reductions over the axis of a `vmap`, such as `unvmap_any`.

    A solver uses them to ask whether any element has more to do. It gives each element the result
    that it would have alone, so each tile may reduce only its own elements. Other code may mean to
    couple the batch, and gets no split.
    """
    if compat.is_called_by_solver(eqn):
        for d in range(eqn.invars[0].aval.ndim):
            yield Split((d,), (None,), is_local=True)


_RULES: dict[str, Callable[[Equation], Iterable[Split]]] = {
    **{f"reduce_{name}": _reduce for name in ("sum", "prod", "max", "min", "and", "or")},
    **dict.fromkeys(["argmax", "argmin"], _reduce),
    **dict.fromkeys(
        ["cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp", "split"],
        _but(lambda eqn: [eqn.params["axis"]]),
    ),
    **dict.fromkeys(["concatenate", "sort"], _but(lambda eqn: [eqn.params["dimension"]])),
    **dict.fromkeys(["slice", "dynamic_slice", "tile"], _but(_resized)),
    **{f"reduce_window_{name}": _but(_windowed) for name in ("sum", "max", "min")},
    **dict.fromkeys(primitives.FACTORISATIONS, _matrices),
    **dict.fromkeys(["select_and_scatter_add", "select_and_gather_add"], _but(_windowed)),
    **dict.fromkeys(primitives.SCATTERS, _scatter),
    **dict.fromkeys(primitives.OVER_THE_BATCH, _over_the_batch),
    **dict.fromkeys(["random_wrap", "random_unwrap", "random_seed"], _leading),
    "random_fold_in": lambda eqn: _elementwise(eqn) if is_threefry(eqn.invars[0]) else (),
    "lu_pivots_to_permutation": _but(lambda eqn: [-1]),
    "reduce_window": _but(_windowed),
    "vprim": _along_vmap,
    **dict.fromkeys(["empty", "empty2"], lambda eqn: _alike(eqn, range(eqn.outvars[0].aval.ndim))),
    **dict.fromkeys(["random_bits", "random_split", "random_gamma"], _for_each_key),
    "device_put": lambda eqn: () if any(eqn.params["devices"]) else _passed_on(eqn),
    **dict.fromkeys(["optimization_barrier", "jaxmem_checked"], _passed_on),
    **dict.fromkeys(["sharding_constraint", "reshard", "mesh_cast"], _elementwise),
    "reduce": _reduce_together,
    "tridiagonal_solve": lambda eqn: _alike(eqn, range(len(_shape(eqn.invars[0])) - 1)),
    "top_k": _but(lambda eqn: [eqn.params.get("axis", -1)]),
    "rev": _but(lambda eqn: eqn.params["dimensions"]),
    "fft": _but(lambda eqn: range(-len(eqn.params["fft_lengths"]), 0)),
    "pad": _but(_padded),
    "dynamic_update_slice": _but(_updated),
    "squeeze": lambda eqn: _dropping(eqn, eqn.params["dimensions"]),
    "unstack": lambda eqn: _dropping(eqn, [eqn.params["axis"]]),
    "transpose": lambda eqn: (Split((d,), (k,)) for k, d in enumerate(eqn.params["permutation"])),
    "iota": lambda eqn: _alike(eqn, range(len(eqn.params["shape"]))),
    "stack": _stack,
    "dot_general": _dot,
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "gather": _gather,
    "conv_general_dilated": _convolve,
    "triangular_solve": _solve,
}
