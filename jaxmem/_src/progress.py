"""Lets slow work announce what it is doing to a listener, such as the command line."""

from jaxmem._src.hooks import PerThread

listener = PerThread()  # a function that takes the words


def announce(activity: str) -> None:
    if listener.value:
        listener.value(activity)
