"""Sample a stretch at a time, and move each stretch's draws off the device.

A stretch is a series of consecutive steps, taken in one call of a compiled program. The steps are
NumPyro's own, in the same order and with the same keys. Only the loop is new.
"""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpyro.infer import MCMC
from tqdm.auto import tqdm

from jaxmem._src.compat import Array, PyTree
from jaxmem._src.cost import heap
from jaxmem._src.errors import JaxmemError
from jaxmem._src.numpyro import compat as numpyro_compat
from jaxmem._src.numpyro.compat import Loop
from jaxmem._src.numpyro.draws import folder as folders

# A stretch grows until it takes about this long. A killed run loses only its current stretch.
_SECONDS = 0.5

# Takes the state of a group of chains, how many draws to make, and how many steps to take for each.
# Returns the new state and the draws.
Advance = Callable[[PyTree, int, int], tuple[PyTree, PyTree]]


def sample(mcmc: MCMC, set_up: Callable[[], None], rows: int, folder: Path | None) -> None:
    """Samples as `MCMC.run` does, but stores the draws in `folder`, or on the host if it is None.

    Args:
      set_up: calls NumPyro's own `run`, which takes no step here.
      rows: the most draws in a stretch.
    """
    with numpyro_compat.taking_no_steps(mcmc) as loops:
        set_up()
    run = _Run(mcmc, loops[0], rows, folder)
    try:
        with run.keeping_what_is_finished():
            run.take_steps()
    except OSError as error:
        raise JaxmemError(f"The draws cannot be written: {error}. {run.progress}") from error
    except BaseException as error:
        error.add_note(f"jaxmem: {run.progress}")
        raise


class _OnHost:
    folder = None

    def __init__(self, shapes: PyTree) -> None:
        self._arrays = [np.empty(x.shape, x.dtype) for x in jax.tree.leaves(shapes)]

    def write(self, chain: int, start: int, stretch: Sequence[np.ndarray]) -> None:
        for array, rows in zip(self._arrays, stretch, strict=True):
            array[chain, start : start + len(rows)] = rows

    def commit(self, finished: int) -> None:
        pass

    def arrays(self) -> list[np.ndarray]:
        return self._arrays


class _Run:
    """One run, which is sampled a stretch at a time.

    Sequential chains take turns after each stretch, so that all have equally many draws.
    """

    def __init__(self, mcmc: MCMC, loop: Loop, rows: int, folder: Path | None) -> None:
        self._mcmc, self._loop, self._rows, self._folder = mcmc, loop, rows, folder
        self._shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((len(x), loop.draws, *x.shape[2:]), x.dtype),
            numpyro_compat.draws_of(mcmc),
        )
        self._advance = _compile(mcmc, loop, rows)
        self._in_turn = mcmc.chain_method == "sequential" and mcmc.num_chains > 1
        self._states = [_strongly_typed(mcmc.last_state)]
        if self._in_turn:
            self._states = [_row(self._states[0], chain) for chain in range(mcmc.num_chains)]
        self._store: folders.Writer | _OnHost = _OnHost(None)
        self._finished, self._pace = 0, 1

    @property
    def progress(self) -> str:
        return folders.describe_unfinished(self._finished, self._loop.draws, self._store.folder)

    def take_steps(self) -> None:
        loop, mcmc = self._loop, self._mcmc
        if self._folder and loop.draws:
            self._store = folders.Writer(self._folder, self._shapes, mcmc.sampler.sample_field)
        else:
            self._store = _OnHost(self._shapes)
        total = loop.skipped + loop.draws * mcmc.thinning
        with tqdm(total=total, disable=not mcmc.progress_bar, desc="warmup") as bar:
            done = 0
            while done < total:
                if is_kept := done >= loop.skipped:
                    left = loop.draws - self._finished
                    count = min(max(self._pace // mcmc.thinning, 1), self._rows, left)
                    each = mcmc.thinning
                else:
                    count, each = 1, min(self._pace, loop.skipped - done)
                bar.set_description(loop.phase(done), refresh=False)
                self._take_stretch(count, each, is_kept)
                if mcmc.progress_bar and mcmc.num_chains == 1:
                    bar.set_postfix_str(mcmc.sampler.get_diagnostics_str(self._states[0]), False)
                if not done:  # free the memory that compiling the first stretch has left behind
                    heap.give_back()
                bar.update(count * each)
                done += count * each

    def _take_stretch(self, count: int, each: int, is_kept: bool) -> None:
        started, states = time.monotonic(), []
        for turn, state in enumerate(self._states):
            state, stretch = self._advance(state, count, each)
            states.append(state)
            if is_kept:
                self._write(turn, count, stretch)
            del stretch  # free it before the next chain's stretch is made
        if is_kept:
            self._store.commit(self._finished + count)
        self._states, self._finished = states, self._finished + count * is_kept
        ratio = _SECONDS / max(time.monotonic() - started, 1e-6)
        self._pace = max(round(count * each * min(ratio, 8)), 1)

    def _write(self, turn: int, count: int, stretch: PyTree) -> None:
        arrays = jax.tree.leaves(stretch)
        for chain in range(len(arrays[0])):
            self._store.write(turn + chain, self._finished, [x[chain, :count] for x in arrays])

    @contextlib.contextmanager
    def keeping_what_is_finished(self) -> Iterator[None]:
        try:
            yield
        finally:
            last = jax.tree.map(_stack, *self._states) if self._in_turn else self._states[0]
            draws = numpyro_compat.draws_of(self._mcmc)
            if self._finished:
                arrays = [x[:, : self._finished] for x in self._store.arrays()]
                draws = jax.tree.unflatten(jax.tree.structure(self._shapes), arrays)
            numpyro_compat.set_results(self._mcmc, draws, last)


def _row(tree: PyTree, index: int) -> PyTree:
    return jax.tree.map(lambda x: x[index], tree)


def _stack(*arrays: Array) -> Array:
    return jnp.stack(arrays)


def _strongly_typed(state: PyTree) -> PyTree:
    """Makes the state's weak types strong, or a step that changed one would cause a recompile."""
    return jax.tree.map(
        lambda x: jnp.asarray(x, aval.dtype) if (aval := jax.typeof(x)).weak_type else x, state
    )


def _compile(mcmc: MCMC, loop: Loop, rows: int) -> Advance:
    """Returns one compiled function that runs the warm-up and every stretch.

    The draws that it returns are NumPy arrays that start with an axis of chains.
    """
    method: Any = mcmc.chain_method if mcmc.num_chains > 1 else "sequential"
    is_mapped = method not in ("sequential", "vectorized")

    def advance(state: PyTree, data: PyTree, count: Array, each: Array) -> tuple[PyTree, PyTree]:
        if is_mapped:
            numpyro_compat.set_up_again(mcmc, state)

        def take_draw(row: Array, carry: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
            state = lax.fori_loop(0, each, lambda _, state: loop.step(state, data), carry[0])
            draw = loop.collect(state, data)
            return state, jax.tree.map(lambda xs, x: xs.at[row].set(x), carry[1], draw)

        shapes = jax.eval_shape(lambda: loop.collect(state, data))
        empty = jax.tree.map(lambda x: jnp.zeros((rows, *x.shape), x.dtype), shapes)
        state, draws = lax.fori_loop(0, count, take_draw, (state, empty))
        return _strongly_typed(state), draws

    def each_chain(state: PyTree, *shared: Any) -> tuple[PyTree, PyTree]:
        # A chain method is given keys, states and initial values, and returns draws and states.
        chains = method(lambda start: advance(start[1], *shared)[::-1])
        return chains((state.rng_key, state, None))[::-1]

    if method in ("parallel", jax.pmap):
        compiled = jax.pmap(advance, in_axes=(0, None, None, None))
    else:
        compiled = jax.jit(each_chain if is_mapped else advance)

    def with_chains_first(state: PyTree, count: int, each: int) -> tuple[PyTree, PyTree]:
        state, draws = compiled(state, loop.data, count, each)
        draws = jax.tree.map(np.asarray, draws)  # so that the new axes below are views, not copies
        if method == "vectorized":
            return state, jax.tree.map(lambda x: x.swapaxes(0, 1), draws)
        return state, draws if is_mapped else jax.tree.map(lambda x: x[None], draws)

    return with_chains_first
