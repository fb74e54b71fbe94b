"""Writing actors."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

Method = TypeVar("Method", bound=Callable[..., Any])


class Actor:
    """The base of a class that `ProcMesh.spawn` makes in each rank, on a thread of its own.

    Calls start in the order in which each process sent them. A plain endpoint has the actor to
    itself, and an async one lets others run while it awaits.
    """


def endpoint(method: Method) -> Method:
    """Lets other processes call a method of an `Actor`."""
    if not inspect.isfunction(method) or method.__name__.startswith("_"):
        raise TypeError(f"{method!r} cannot be an endpoint; use a method whose name is public")
    vars(method)["_is_endpoint"] = True
    return method


def endpoints_of(actor_class: type) -> dict[str, list[str]]:
    """With their parameters. A method that overrides an endpoint is one too."""
    names = {
        name
        for base in actor_class.__mro__
        for name, member in vars(base).items()
        if inspect.isfunction(member) and "_is_endpoint" in vars(member)
    }
    return {
        name: list(inspect.signature(getattr(actor_class, name)).parameters)[1:]
        for name in sorted(names)
    }
