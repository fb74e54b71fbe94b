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
        return self._native.name

    @functools.cached_property
    def shape(self) -> dict[str, int]:
        return dict(zip(self._native.dimensions, self._native.sizes, strict=True))

    def __len__(self) -> int:
        return math.prod(self._native.sizes)

    def slice(self, **indices: int | slice) -> Self:
        """An integer removes its dimension, and a `slice` keeps it."""
        text = ",".join(f"{name}={_index_text(index)}" for name, index in indices.items())
        return self._with(self._native.slice(text))

    def split(self, dimension: str, into: Mapping[str, int]) -> Self:
        return self._with(self._native.split(dimension, shape_text(into)))

    def flatten(self, name: str) -> Self:
        return self._with(self._native.flatten(name))

    def rename(self, old: str, new: str) -> Self:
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
    """One actor in each of some processes. Its endpoints are its attributes."""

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
        """The actors end once they have handled what was sent before."""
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
    """Some processes, called ranks, in named dimensions."""

    def __init__(self, native: _core.ProcMesh, stops_on_exit: bool = False) -> None:
        self._native = native
        self._stops_on_exit = stops_on_exit

    def _with(self, native: _core.ProcMesh) -> Self:
        return type(self)(native)

    def spawn(self, name: str, actor: type[Actor] | str, /, *args: Any, **kwargs: Any) -> ActorMesh:
        """Makes an actor in each rank, or in none, from a class or the name of a C++ type."""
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
        """The actors of that name, in the shape that they were spawned in."""
        found = Future(self._native.actors(name), result_of).get()
        return ActorMesh(found, _interface_of(found.procs(), name))

    def states(self) -> list[dict[str, Any]]:
        """For each rank its `state`, `host`, `pid` and `generation`, and how it ended."""
        Future[None](self._native.refresh()).get()
        return self._native.states()

    def respawn(self, timeout: float = 120) -> None:
        """Kills these processes if they live, and starts them and their actors again."""
        Future(self._native.respawn(timeout), result_of).get()

    def stop(self, grace: float = 30) -> None:
        """Sends SIGTERM, and SIGKILL after `grace` seconds, or at once if that is 0."""
        Future[None](self._native.stop(grace)).get()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._stops_on_exit:
            self.stop()

    def __reduce__(self) -> tuple[Any, ...]:
        return mesh_from_plain, (self._to_plain(),)
