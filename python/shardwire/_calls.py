"""Calling endpoints, and reading their answers."""

import contextlib
import copy
import operator
import pickle
import re
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from . import _core, _messages, _runtime
from ._errors import ActorError, Error
from ._futures import Future

# Whether actors are Python's, and their endpoints with the parameters of each.
Interface = tuple[bool, dict[str, list[str]]]


def _describe(failure: Error) -> Error:
    """Adds what the rank said beside the text."""
    if place := re.match(r"rank (\d+)", failure.peer or ""):
        failure.rank = int(place[1])
    if isinstance(failure, ActorError):
        failure.traceback = "".join(str(failure).partition("Traceback (most recent call")[1:])
        if detail := vars(failure).pop("_detail", b""):
            rank, _, exception = detail.partition(b" ")
            failure.rank = int(rank)
            with contextlib.suppress(Exception):
                failure.exception = pickle.loads(exception)
    return failure


def _read(value: Any, pieces: list[_core.Tensor]) -> Any:
    if _messages.is_pickled(value):
        return _messages.unpack(value, pieces)
    return _messages.from_plain(value)


def result_of(done: _core.Future) -> Any:
    try:
        return done.result()
    except Error as failure:
        _describe(failure)
        raise


def _one_answer(done: _core.Future) -> Any:
    return _read(*result_of(done))


Outcome = tuple[int, Any, Error | None]


def _outcome(place: int, answer: Any) -> Outcome:
    if isinstance(answer, Error):
        return place, None, _describe(answer)
    try:
        return place, _read(*answer), None
    except Exception as problem:
        failure = Error(f"result {place} cannot be unpickled here ({problem!r}); import its module")
        failure.__cause__ = problem
        return place, None, failure


def _all_answers(done: _core.Future) -> list[Any]:
    return _results([_outcome(*one) for one in done.result()])


def _results(outcomes: list[Outcome]) -> list[Any]:
    outcomes.sort(key=operator.itemgetter(0))
    results = [result for _, result, _ in outcomes]
    errors = {place: failure for place, _, failure in outcomes if failure}
    if not errors:
        return results
    failure = copy.copy(next(iter(errors.values())))
    failure.results, failure.errors = results, errors
    if len(errors) > 1:
        failure.add_note(f"{len(errors)} of {len(results)} ranks failed; see .errors and .results")
    raise failure


class Stream:
    """Gives each result as it comes, to `for` or `async for`. It raises after the last."""

    def __init__(self, pending: list[_core.Future]) -> None:
        self._pending = [Future(one, lambda done: _outcome(*done.result()[0])) for one in pending]

    def __iter__(self) -> Iterator[Any]:
        for one in self._pending:
            _, result, failure = one.get()
            if not failure:
                yield result
        _results([one.get() for one in self._pending])

    async def __aiter__(self) -> AsyncIterator[Any]:
        for one in self._pending:
            _, result, failure = await one
            if not failure:
                yield result
        _results([one.get() for one in self._pending])


class Endpoint:
    """One endpoint of some actors. Arguments are copied before these methods return."""

    def __init__(self, mesh: _core.ActorMesh, name: str, interface: Interface) -> None:
        self._mesh, self._name = mesh, name
        self._is_python, self._parameters = interface[0], interface[1][name]
        self._shadowed: Callable[..., Any] | None = None

    def call(self, /, *args: Any, **kwargs: Any) -> Future[list[Any]]:
        """Calls every rank, and gives their results in rank order."""
        pending = self._mesh.call(*self._message(args, kwargs))
        return Future(pending, _all_answers)

    def call_one(self, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """For a mesh of one rank."""
        return Future(self._mesh.call_one(*self._message(args, kwargs)), _one_answer)

    def choose(self, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Calls the rank with the fewest open calls."""
        return Future(self._mesh.choose(*self._message(args, kwargs)), _one_answer)

    def broadcast(self, /, *args: Any, **kwargs: Any) -> Future[None]:
        """Calls every rank, and is done once that is queued.

        If it fails on a rank later, that rank's next answer to this process is the error.
        """
        runtime, name, value, attachment = self._message(args, kwargs)
        if self._is_python:
            value["unheard"] = True
        return Future(self._mesh.broadcast(runtime, name, value, attachment), result_of)

    def stream(self, /, *args: Any, **kwargs: Any) -> Stream:
        """Calls every rank, and gives their results as they come."""
        return Stream(self._mesh.stream(*self._message(args, kwargs)))

    def _message(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[_core.Runtime, str, Any, _core.Attachment | None]:
        runtime = _runtime.current().native
        if self._is_python:
            return runtime, self._name, *_messages.pack((args, kwargs), to=self._mesh)
        named = dict(zip(self._parameters, args, strict=False))
        if len(named) < len(args) or named.keys() & kwargs.keys():
            raise TypeError(f"{self._name} takes ({', '.join(self._parameters)}); give each once")
        return runtime, self._name, _messages.to_plain(named | kwargs), None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._shadowed is None:
            raise TypeError(f"{self._name} is an endpoint; use {self._name}.call(...) or .call_one")
        return self._shadowed(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<shardwire.Endpoint {self._mesh.name}.{self._name}({', '.join(self._parameters)})>"
