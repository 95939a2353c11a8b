"""Call a function as `jaxmem run` does outside `jax.jit`, with its operations held back."""

from jax.extend import core

from jaxmem._src import compat
from jaxmem._src.jaxprs.deferral import Deferral


class Runner:
    """With no room, all that depends on the arguments is deferred."""

    def __init__(self, has_room_for_all, room=0):
        self.ran, self._has_room_for_all, self._room = [], has_room_for_all, room

    def room(self):
        return self._room

    def fits(self, jaxpr):
        return self._has_room_for_all

    def run(self, jaxpr, inputs):
        self.ran.append(jaxpr)
        return core.jaxpr_as_fun(jaxpr)(*inputs)


def deferred(fn, x, runner):
    deferral = Deferral(runner, [x], records=True)
    with compat.set_current_trace(deferral):
        result = fn(x)
    return deferral.finish(result)
