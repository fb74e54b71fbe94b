"""Process meshes and actor meshes."""

import difflib
import functools
import math
import operator
from collections.abc import Mapping
from typing import Any, Generic, Self, TypeVar

from . import _core, _messages, _runtime
from ._actors import Actor, endpoints_of
from ._calls import Endpoint, Interface, result_of
from ._errors import NotFoundError
from ._futures import Future

Native = TypeVar("Native", _core.ActorMesh, _core.ProcMesh)

# A spawn is rare, so more of its arguments go in the message, where no rank has to fetch them.
_INLINE_LIMIT_FOR_SPAWN = 4 << 20


def shape_text(shape: Mapping[str, int] | str) -> str:
    if isinstance(shape, str):
        return shape
    if not isinstance(shape, Mapping):
        raise TypeError(f'the shape is {shape!r}; name its dimensions, as in {{"dp": 2, "tp": 4}}')
    return ",".join(f"{name}={operator.index(size)}" for name, size in shape.items())


def _index_text(index: int | slice) -> str:
    if not isinstance(index, slice):
        return str(operator.index(index))
    bounds = [index.start, index.stop, 1 if index.step is None else index.step]
    return ":".join("" if one is None else str(operator.index(one)) for one in bounds)


class _Mesh(Generic[Native]):
    """A cheap value that can be pickled, and that stays valid when a rank is respawned."""

    _native: Native

    def _with(self, native: Native) -> Self:
        raise NotImplementedError

    @functools.cached_property
    def name(self) -> str:
        """The name of the actors, or for a process mesh its own name, which may be empty."""
        return self._native.name

    @functools.cached_property
    def shape(self) -> dict[str, int]:
        """The size of each dimension, in order, such as `{"dp": 2, "tp": 4}`."""
        return dict(zip(self._native.dimensions, self._native.sizes, strict=True))

    def __len__(self) -> int:
        return math.prod(self._native.sizes)

    def slice(self, **indices: int | slice) -> Self:
        """Selects some of the ranks, as in `mesh.slice(dp=0, tp=slice(2, 4))`.

        Args:
            **indices: An index for any of the dimensions. An integer removes its dimension, and a
                `slice` keeps it. Negative numbers count from the end.

        Returns:
            A mesh of the selected ranks.

        Raises:
            ArgumentError: A dimension is unknown, an index is out of range, or a slice is empty.
        """
        text = ",".join(f"{name}={_index_text(index)}" for name, index in indices.items())
        return self._with(self._native.slice(text))

    def split(self, dimension: str, into: Mapping[str, int]) -> Self:
        """Splits one dimension into several, as in `mesh.split("gpus", {"dp": 2, "tp": 4})`.

        Args:
            dimension: The name of the dimension to split.
            into: The new dimensions and their sizes, whose product must be the old size.

        Returns:
            A mesh of the same ranks, in the new shape.

        Raises:
            ArgumentError: The dimension is unknown, the sizes do not match, or a name is invalid.
        """
        return self._with(self._native.split(dimension, shape_text(into)))

    def flatten(self, name: str) -> Self:
        """Joins all dimensions into one.

        Args:
            name: The name of the new dimension.

        Returns:
            A mesh of the same ranks, in the same order.

        Raises:
            ArgumentError: The name is invalid.
        """
        return self._with(self._native.flatten(name))

    def rename(self, old: str, new: str) -> Self:
        """Gives one dimension another name.

        Args:
            old: The dimension's current name.
            new: Its new name.

        Returns:
            A mesh of the same ranks. This one is unchanged.

        Raises:
            ArgumentError: `old` is unknown, or `new` is invalid.
        """
        return self._with(self._native.rename(old, new))

    def _to_plain(self) -> Any:
        return self._native.to_plain()

    def __repr__(self) -> str:
        shape = ",".join(map("{}={}".format, self._native.dimensions, self._native.sizes))
        return f"<shardwire.{type(self).__name__} {self._native.name!r}, {shape or 'one rank'}>"


def mesh_from_plain(value: Any, interface: Interface | None = None) -> "ActorMesh | ProcMesh":
    runtime = _runtime.current().native
    if value["$mesh"]["actor"]:
        return ActorMesh(_core.ActorMesh.from_plain(runtime, value), interface)
    return ProcMesh(_core.ProcMesh.from_plain(runtime, value))


_messages.plain_readers["$mesh"] = mesh_from_plain


def _interface_of(procs: _core.ProcMesh, name: str) -> Interface:
    known = Future[Any](procs.list_actors()).get()
    if name not in known:
        raise NotFoundError(f"no rank that answers has an actor '{name}'; spawn it again")
    kind, endpoints = known[name]
    return kind.partition(":")[0] == "python", endpoints


class ActorMesh(_Mesh[_core.ActorMesh]):
    """One actor in each rank of a process mesh. Get one from `ProcMesh.spawn` or `ProcMesh.actors`.

    Each of the actors' endpoints is an attribute, which is an `Endpoint`: for example,
    `trainers.step.call(0.1)`. An endpoint may have the name of a method of this class. Then
    `mesh.stop.call()` calls the endpoint, and `mesh.stop()` still calls the method.

    `len(mesh)` is the number of ranks, which are numbered in row-major order. A mesh is a cheap
    value that can be pickled, and it stays valid when a rank is respawned.

    Threads:
        Any number of threads may use it. `stop` blocks. On a mesh that came from C++ or the REPL,
        the first use of an endpoint blocks to ask the ranks which endpoints exist.
    """

    def __init__(self, native: _core.ActorMesh, interface: Interface | None) -> None:
        self._native = native
        self._interface = interface
        # An endpoint may have a name such as `stop`, and calling that still reaches the method.
        for name in interface[1] if interface else ():
            if hasattr(ActorMesh, name) and interface:
                vars(self)[name] = shadow = Endpoint(native, name, interface)
                if callable(method := getattr(ActorMesh, name)):
                    shadow._shadowed = functools.partial(method, self)

    def _with(self, native: _core.ActorMesh) -> Self:
        return type(self)(native, self._interface)

    def stop(self) -> None:
        """Ends the actors once they have handled the calls that were sent before.

        Their processes go on running.
        """
        Future[None](self._native.stop()).get()

    def __getattr__(self, name: str) -> Endpoint:
        if name.startswith("_"):
            raise AttributeError(name)
        if self._interface is None or not self._interface[1]:
            self._interface = _interface_of(self._native.procs(), self._native.name)
        if name not in (known := self._interface[1]):
            nearest = difflib.get_close_matches(name, known, 1, 0)
            mend = f"did you mean {nearest[0]}?" if nearest else "mark a method with @sw.endpoint"
            raise AttributeError(f"{self._native.name} has no endpoint '{name}'; {mend}")
        vars(self)[name] = found = Endpoint(self._native, name, self._interface)
        return found

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *(self._interface[1] if self._interface else ())})

    def __reduce__(self) -> tuple[Any, ...]:
        return mesh_from_plain, (self._to_plain(), self._interface)


class ProcMesh(_Mesh[_core.ProcMesh]):
    """Processes, called ranks, in named dimensions. Get one from `spawn_procs` or `attach`.

    `len(mesh)` is the number of ranks, which are numbered in row-major order. A mesh is a cheap
    value that can be pickled, and it stays valid when a rank is respawned.

    The mesh that `spawn_procs` returns stops at the end of a `with` block, unless it is detached.
    Its slices and copies do not.

    Threads:
        Any number of threads may use it. `spawn`, `actors`, `states`, `respawn` and `stop` block
        until the other processes have answered.
    """

    def __init__(self, native: _core.ProcMesh, stops_on_exit: bool = False) -> None:
        self._native = native
        self._stops_on_exit = stops_on_exit

    def _with(self, native: _core.ProcMesh) -> Self:
        return type(self)(native)

    def spawn(self, name: str, actor: type[Actor] | str, /, *args: Any, **kwargs: Any) -> ActorMesh:
        """Makes one actor in each rank. If that fails on any rank, no rank keeps its actor.

        Args:
            name: A name for the actors, of up to 100 letters, digits, `_`, `-` and `.`.
            actor: A subclass of `Actor`, or the name of an actor type of a C++ program.
            *args: The constructor's positional arguments. A C++ actor takes at most one, and then
                no keyword arguments.
            **kwargs: The constructor's keyword arguments.

        Returns:
            The new actors, in this mesh's shape.

        Raises:
            ActorError: A constructor raised an exception.
            ArgumentError: The name is invalid, or a rank already has an actor of that name.
            NotFoundError: The ranks' program has no such C++ type, or hosts no Python actors.
            TypeError: `actor` is neither a subclass of `Actor` nor a string.
        """
        interface: Interface | None = None
        if isinstance(actor, str):
            if args and (kwargs or len(args) > 1):
                raise TypeError("a C++ actor takes one argument, or any number by name")
            kind, packed = actor, _messages.Packed(_messages.to_plain(args[0] if args else kwargs))
        elif isinstance(actor, type) and issubclass(actor, Actor):
            interface = True, endpoints_of(actor)
            kind = "python"
            packed = _messages.pack((actor, args, kwargs), _INLINE_LIMIT_FOR_SPAWN, to=self._native)
        else:
            raise TypeError(f"{actor!r} cannot be spawned; pass a class that derives from sw.Actor")
        runtime = _runtime.current()
        Future(self._native.ready(), result_of).get()
        made = Future(self._native.spawn(runtime.native, name, kind, *packed), result_of).get()
        return ActorMesh(made, interface or _interface_of(self._native, name))

    def actors(self, name: str) -> ActorMesh:
        """Finds actors that any process has spawned on this mesh.

        Args:
            name: The name that was given to `spawn`.

        Returns:
            The actors, in the shape that they were spawned in.

        Raises:
            NotFoundError: No rank has an actor of that name.
        """
        found = Future(self._native.actors(name), result_of).get()
        return ActorMesh(found, _interface_of(found.procs(), name))

    def states(self) -> list[dict[str, Any]]:
        """Asks for the current state of each rank.

        A rank's dict has these keys:

        - `rank`: its number in the whole mesh.
        - `state`: `"running"`, `"frozen"` if it answers no pings, `"restarting"`, `"finished"` if
          it exited with status 0, `"failed"`, `"stopped"` on request, or `"lost"` if its host
          cannot be reached or nobody knows how it ended.
        - `host`, `pid`, `address`: where it runs. The address is `None` until it has joined.
        - `generation`: how many times it has been restarted.
        - `exit_status`, `signal`, `exception`, `last_lines`: for a rank that has ended, how it did,
          any exception that nothing caught, and its last 20 lines of output.

        Returns:
            A dict for each rank, in rank order.
        """
        Future[None](self._native.refresh()).get()
        return self._native.states()

    def respawn(self, timeout: float = 120) -> None:
        """Kills these ranks if they are alive, and starts them again.

        Each makes its actors again from their original arguments. The actors' state is lost, and
        their old handles are stale. To respawn only some ranks, call this on a slice.

        Args:
            timeout: Seconds for the new processes to join.

        Raises:
            ArgumentError: Another launcher, such as torchrun, started this mesh.
            DeadlineError: The timeout has expired.
        """
        Future(self._native.respawn(timeout), result_of).get()

    def stop(self, grace: float = 30) -> None:
        """Sends these ranks SIGTERM, and waits until they have ended.

        Ranks that another launcher started are only asked to exit.

        Args:
            grace: Seconds until a rank that is still running gets SIGKILL, up to 86,400. With 0, it
                is killed at once.

        Raises:
            ArgumentError: `grace` is out of range.
        """
        Future[None](self._native.stop(grace)).get()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._stops_on_exit:
            self.stop()

    def __reduce__(self) -> tuple[Any, ...]:
        return mesh_from_plain, (self._to_plain(),)
