"""Make again inside a loop, a branch or a `shard_map` the large arrays that it is given.

Nothing then ties them to the code outside, so other remedies can tile or checkpoint them there.
"""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import jax
from jax import lax

from jaxmem._src import compat
from jaxmem._src.autodiff.rewriter import Rewriter
from jaxmem._src.compat import Array, Arrays, Atom, Equation, FlatFunction, Jaxpr, Var
from jaxmem._src.jaxprs import avals, effects, scopes, walk
from jaxmem._src.jaxprs.evaluate import (
    as_function,
    bind,
    context_of,
    evaluate,
    function_of,
    group_equation,
    in_place_of,
    input_avals,
    retrace,
)
from jaxmem._src.jaxprs.inlining import inlined, is_only_for_derivatives
from jaxmem._src.jaxprs.loop import Loop
from jaxmem._src.jaxprs.selections import compared_with_own_elements
from jaxmem._src.jaxprs.source import UserCode
from jaxmem._src.rewrites.remedy import Goal, Proposal, Proposals, Remedy, Role
from jaxmem._src.rewrites.steps import Rewrite, Stage, Step, Steps

RUN_ONCE = "cond", "shard_map"

_ACTION = "make-inside"
_LARGE = 64  # an array this many times smaller than the goal is passed in as it is


def constants_of(eqn: Equation) -> Sequence[Atom]:
    """Returns the operands that `eqn` only reads, if it is one in which they can be made."""
    name = eqn.primitive.name
    if name in ("scan", "while"):
        return eqn.invars[: Loop.of(eqn).consts]
    is_branch = name == "cond" and eqn.params.get("branches_platforms") is None
    return eqn.invars if is_branch or name == "shard_map" else ()


def with_makers_inside(jaxpr: Jaxpr, makers: dict[int, list[Equation]]) -> Jaxpr:
    """Returns straight-line code in which each equation, by its id, runs its `makers` itself."""
    if not makers:
        return jaxpr

    def moved(eqn: Equation) -> Equation:
        own, count = makers[id(eqn)], len(constants_of(eqn))
        sources = _read_for(eqn.invars[:count], own, eqn)
        run = functools.partial(_RUNNERS[eqn.primitive.name], eqn, own, sources)
        others = eqn.invars[:1] if eqn.primitive.name == "cond" else eqn.invars[count:]
        group = group_equation(run, [*sources, *others], eqn.outvars, eqn)
        return group.replace(effects=eqn.effects)

    eqns = [moved(eqn) if id(eqn) in makers else eqn for eqn in jaxpr.eqns]
    return compat.without_dead_code(
        retrace(functools.partial(evaluate, jaxpr, eqns=eqns), input_avals(jaxpr))
    )


def _read_for(atoms: Sequence[Atom], makers: list[Equation], reader: Equation) -> list[Var]:
    """Returns what must be passed in for `reader` to have these `atoms`."""
    return walk.free_variables([*makers, group_equation(list, atoms, [], reader)])


def _after_making(
    body: Jaxpr, consts: Sequence[Atom], makers: list[Equation], sources: list[Var], *args: Array
) -> Arrays:
    """Runs the `body` of a loop, and is given `sources` in place of its constants."""
    count = len(sources)
    return evaluate(body, *function_of(makers, sources, consts)(*args[:count]), *args[count:])


def _in_scan(eqn: Equation, makers: list[Equation], sources: list[Var], *args: Array) -> Arrays:
    loop, count = Loop.of(eqn), len(sources)
    given, init, xs = args[:count], [*args[count:][: loop.carries]], [*args[count:][loop.carries :]]
    body = functools.partial(_after_making, loop.body, eqn.invars[: loop.consts], makers, sources)
    with context_of(eqn):
        carry, ys = loop.scan(loop.stepping(body, given), loop.length, init, xs)
    return [*carry, *ys]


def _in_while(eqn: Equation, makers: list[Equation], sources: list[Var], *args: Array) -> Arrays:
    """Binds the primitive, because `lax.while_loop` takes no condition that `vmap` has batched."""
    loop, params, operands = Loop.of(eqn), dict(eqn.params), []
    given, all_consts = dict(zip(sources, args, strict=False)), eqn.invars[: loop.consts]
    parts = {"cond": all_consts[: loop.test_consts], "body": all_consts[loop.test_consts :]}
    with context_of(eqn):
        for part, consts in parts.items():
            old, own = params[f"{part}_jaxpr"], walk.live_equations(makers, consts)
            read = _read_for(consts, own, eqn)
            types = [*(var.aval for var in read), *input_avals(old)[len(consts) :]]
            new = retrace(functools.partial(_after_making, old, consts, own, read), types)
            params |= {f"{part}_jaxpr": in_place_of(old, new), f"{part}_nconsts": len(read)}
            operands += [given[var] for var in read]
        return bind(eqn.replace(params=params), *operands, *args[len(sources) :])


def _in_branches(eqn: Equation, makers: list[Equation], sources: list[Var], *args: Array) -> Arrays:
    index, *operands = eqn.invars

    def branch(k: int) -> Arrays:
        def taken(maker: Equation) -> Equation:
            """The `cond` of the forward pass is known to have taken the same branch."""
            if maker.primitive.name != "cond" or maker.invars[0] is not index:
                return maker
            fn = as_function(maker.params["branches"][k])
            return group_equation(fn, maker.invars[1:], maker.outvars, maker)

        given = function_of([*map(taken, makers)], sources, operands)(*args[:-1])
        return evaluate(eqn.params["branches"][k], *given)

    with context_of(eqn):
        branches = [functools.partial(branch, k) for k in range(len(eqn.params["branches"]))]
        return lax.switch(args[-1], branches)


def _on_each_device(
    eqn: Equation, makers: list[Equation], sources: list[Var], *args: Array
) -> Arrays:
    made = {id(var) for maker in makers for var in maker.outvars}
    mapped = (each for each in (*makers, eqn) if each.primitive.name == "shard_map")
    pairs = (pair for e in mapped for pair in zip(e.invars, e.params["in_specs"], strict=True))
    outer, specs = zip(*((atom, spec) for atom, spec in pairs if id(atom) not in made), strict=True)

    def all_passes(*inputs: Array) -> tuple[Array, ...]:
        supply, local = iter(inputs), dict[int, Array]()
        for each in *makers, eqn:
            own = [local[id(x)] if id(x) in made else next(supply) for x in each.invars]
            if body := each.params.get("jaxpr"):
                results = evaluate(body, *map(compat.as_varying_as, own, input_avals(body)))
            else:
                results = [own[0] + own[1]]
            local.update(zip(map(id, each.outvars), results, strict=True))
        return tuple(results)

    with context_of(eqn):
        options = compat.shard_map_options(eqn) | {"in_specs": specs}
        return jax.shard_map(all_passes, **options)(*function_of([], sources, outer)(*args))


_RUNNERS = {
    "scan": _in_scan,
    "while": _in_while,
    "cond": _in_branches,
    "shard_map": _on_each_device,
}


class _Mover(Rewriter):
    def __init__(self, user: UserCode, goal: int, kinds: Collection[str] = (*_RUNNERS,)) -> None:
        super().__init__()
        self.done: list[Equation] = []
        self._user, self._goal, self._kinds = user, goal, kinds
        self._readers = walk.Tally(self._is_given_much)

    def _is_given_much(self, eqn: Equation) -> bool:
        given = constants_of(eqn) if eqn.primitive.name in self._kinds else ()
        return 2 * sum(avals.nbytes(atom.aval) for atom in given) >= self._goal

    def function(self, jaxpr: Jaxpr, context: Any = None) -> FlatFunction | None:
        if not self._readers(jaxpr):
            return None
        flat = inlined(jaxpr, self._user, is_only_for_derivatives)
        once = compared_with_own_elements(flat.eqns)
        readers = filter(self._is_given_much, flat.eqns)
        makers = {id(eqn): own for eqn in readers if (own := self._makers(eqn, flat.eqns, once))}
        self.done += [eqn for eqn in flat.eqns if id(eqn) in makers]
        moved = with_makers_inside(flat, makers)
        return functools.partial(evaluate, moved, eqns=[*map(self.within, moved.eqns)])

    def _makers(
        self, reader: Equation, eqns: Sequence[Equation], once: Collection[Var]
    ) -> list[Equation]:
        def large(atoms: Sequence[Atom]) -> set[Var]:
            return {v for v in walk.variables(atoms) if _LARGE * avals.nbytes(v.aval) >= self._goal}

        given, found = large(constants_of(reader)), []
        wanted = {*given}
        for eqn in reversed(eqns):
            is_stored = any(var in once for var in eqn.outvars) or effects.has_effects(eqn)
            # Devices may take different branches or steps, and would then wait for each other.
            crosses = any(compat.axes_crossed(each.eqn) for each in walk.equations_of(eqn))
            is_stored |= crosses and reader.primitive.name in ("cond", "while")
            if wanted.intersection(eqn.outvars) and not is_stored:
                found.append(eqn)
                wanted |= large(eqn.invars)
        if reader.primitive.name == "shard_map":
            found = _earlier_passes(reader, found[::-1])[::-1]
        saved = sum(avals.nbytes(var.aval) for eqn in found for var in given & {*eqn.outvars})
        return found[::-1] if 2 * saved >= self._goal else []


def _earlier_passes(reader: Equation, makers: Sequence[Equation]) -> list[Equation]:
    """Returns the `makers` that can run in the `shard_map` of `reader`.

    There are none if an array is passed on with an `in_spec` that is not its `out_spec`.
    """
    specs, found = dict[int, Any](), []
    for eqn in *makers, reader:
        given = [specs.get(id(atom)) for atom in eqn.invars]
        if eqn.primitive.name == "add_any" and given[0] is not None and given[0] == given[1]:
            specs[id(eqn.outvars[0])] = given[0]
            found.append(eqn)
        elif eqn.primitive.name == "shard_map":
            own, model = map(compat.shard_map_options, (eqn, reader))
            pairs = zip(given, own["in_specs"], strict=True)
            is_alike = all(own[key] == model[key] for key in ("mesh", "axis_names", "check_vma"))
            if not is_alike or any(made is not None and made != read for made, read in pairs):
                return []
            specs.update(zip(map(id, eqn.outvars), own["out_specs"], strict=True))
            found.append(eqn)
    return walk.live_equations(found[:-1], reader.invars)


def with_passes_joined(jaxpr: Jaxpr, user: UserCode, goal: int) -> Jaxpr:
    """Returns code in which a branch or a `shard_map` makes its large residuals itself."""
    return _Mover(user, goal, RUN_ONCE).jaxpr(jaxpr)


def propose(start: Stage, goal: Goal) -> Proposals:
    steps = (Step(_ACTION, (goal.nbytes,)),)
    if not start.transform.parameters and start.once(apply, steps).details:
        yield Proposal(steps, "the arrays are as large inside")


def apply(start: Stage, steps: Steps) -> Rewrite:
    mover = _Mover(user := start.program.user, *steps[0].params)
    fn = as_function(mover.jaxpr(start.program.jaxpr))

    def name(eqn: Equation) -> str:
        return (
            scopes.loop_name(eqn) if eqn.primitive.name in ("scan", "while") else eqn.primitive.name
        )

    # A library's loop has the user's line only from the calls around it, which have been inlined.
    before = {id(e.eqn.source_info.traceback): e for e in walk.equations(start.program.jaxpr)}

    def place(eqn: Equation) -> str:
        return before.get(id(eqn.source_info.traceback), walk.Located(eqn, None)).place(user)

    details = dict.fromkeys(
        f"{name(eqn)} at {place(eqn)}, its operands made again inside" for eqn in mover.done
    )
    return Rewrite(
        fn, f"recompute inside the {name(mover.done[0])}" if details else "", (*details,)
    )


MAKE_INSIDE = Remedy(
    "checkpoint-loop", _ACTION, propose, apply, lambda start, goal: False, Role.PREPARES
)
