"""Writing actors."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

Method = TypeVar("Method", bound=Callable[..., Any])


class Actor:
    """The base class of actors: objects that live in a mesh's processes and answer calls.

    Derive a class from it, mark methods with `endpoint`, and pass the class to `ProcMesh.spawn`,
    which makes one instance in each rank.

    ```python
    import shardwire as sw


    class Trainer(sw.Actor):
        def __init__(self, loss):
            self.loss = loss + sw.current_rank()

        @sw.endpoint
        def step(self, rate):
            self.loss *= 1 - rate
            return self.loss


    with sw.spawn_procs({"dp": 2, "tp": 2}) as procs:
        trainers = procs.spawn("trainer", Trainer, 1)
        assert trainers.step.call(0.5).get() == [0.5, 1, 1.5, 2]
        assert trainers.slice(dp=1, tp=1).step.call_one(rate=0.5).get() == 1
    ```

    A class that is defined in the main script, at a prompt or in a notebook is sent to the ranks by
    value. A class from a module is imported there.

    An actor runs with its rank's GPU current. On a rank whose GPU is not number 0, CUDA has
    therefore started before the constructor runs, and a forked child cannot use it.

    Threads:
        Each actor has a thread of its own, which runs its constructor and its endpoints. Calls from
        one process start in the order in which they were sent. A plain endpoint has the actor to
        itself until it returns, and may block. An async endpoint lets other calls run while it
        awaits. If any endpoint is async, the thread runs an asyncio event loop, and the constructor
        runs in that loop too.
    """


def endpoint(method: Method) -> Method:
    """Marks a method of an `Actor` as one that other processes may call. Use it as a decorator.

    A subclass's method that overrides an endpoint is an endpoint too.

    Args:
        method: A plain or async method, whose name does not begin with an underscore.

    Returns:
        The same method.

    Raises:
        TypeError: `method` is not a function, or its name begins with an underscore.

    Threads:
        The method runs on its actor's thread.
    """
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
