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
        failure = Error(
            f"result {place} cannot be unpickled here ({problem!r}); make its class's "
            "module importable in this process"
        )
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
    """One endpoint of a mesh of actors. Get it as an attribute, as in `trainers.step`.

    A call has no timeout. It waits for as long as its rank lives and is not frozen. Ranks may be
    waiting for each other, as in a collective. So once one rank of a `call` or a `stream` is dead
    or frozen, the others have the `frozen_after` setting to answer, and then get its error.

    Threads:
        Any number of threads may use it. Its methods copy the arguments and return without waiting
        for the actors. Calls from one process to one actor arrive in order, whichever method sent
        them. Results are unpickled on the thread that waits for them.

    ### Errors

    An exception in an endpoint fails that call alone, with an `ActorError` that has `rank`,
    `traceback` and `exception`. A call fails with `PeerLostError` if its rank has died, with
    `DeadlineError` if the rank is frozen, and with `LimitError` if more calls are waiting for the
    rank than the `call_queue` setting allows.

    If some ranks of a `call` or a `stream` fail, the error of the lowest one is raised. Its
    `results` has the other ranks' results, and its `errors` has every failure.

    ### Messages

    Arguments and results are pickled. The tensors in them are copied before the method returns, so
    you may change them at once. To share memory between processes without a copy, send the handle
    of a `Buffer`.

    A message is large if it has more than 256 KiB of tensors, more than 4 MiB of anything else, or
    a GPU tensor. The receiver reads a large message straight from the sender's copy, so there is no
    limit on its size. This has some consequences:

    - A caller that sends one to another host opens a port on every address for it, unless the
      `listen` setting is given.
    - The caller must live until the message has been read. A constructor's arguments have been read
      when `spawn` returns, and each host keeps one copy of them in memory for respawns.
    - The copy of a result stays until the caller has read it or is lost.

    Tensors or arrays that share memory, such as tied weights, share it on arrival too. The
    exception is views that span more than twice their own size, such as a row and a column of a
    large matrix. Those arrive as separate tensors.

    ### C++ and the REPL

    Between Python and C++ or the REPL, values are limited to numbers, strings, lists, dicts,
    handles and meshes. Arrays and tensors become lists, and any other type raises `TypeError`.

    To call C++ actors, start their program with `spawn_procs(shape, program=[...])` or find it with
    `attach`, and then use `procs.spawn(name, "type")`. The REPL and `shardwire top` see Python
    actors too. In the REPL, `new NAME python {"class": "MODULE:CLASS", "arguments": {...}}` makes
    one.
    """

    def __init__(self, mesh: _core.ActorMesh, name: str, interface: Interface) -> None:
        self._mesh, self._name = mesh, name
        self._is_python, self._parameters = interface[0], interface[1][name]
        self._shadowed: Callable[..., Any] | None = None

    def call(self, /, *args: Any, **kwargs: Any) -> Future[list[Any]]:
        """Calls the endpoint on every rank.

        Args:
            *args: The endpoint's positional arguments.
            **kwargs: Its keyword arguments.

        Returns:
            A future of the list of results, in rank order.

        Raises:
            Error: From the future, if any rank has failed, once all have answered or failed.
        """
        pending = self._mesh.call(*self._message(args, kwargs))
        return Future(pending, _all_answers)

    def call_one(self, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Calls the endpoint on a mesh of one rank, such as a slice.

        Args:
            *args: The endpoint's positional arguments.
            **kwargs: Its keyword arguments.

        Returns:
            A future of the result.

        Raises:
            ArgumentError: From the future, if the mesh has more than one rank.
            Error: From the future, if the call has failed.
        """
        return Future(self._mesh.call_one(*self._message(args, kwargs)), _one_answer)

    def choose(self, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Calls the endpoint on the rank that has the fewest unanswered calls from this process.

        Args:
            *args: The endpoint's positional arguments.
            **kwargs: Its keyword arguments.

        Returns:
            A future of the result.

        Raises:
            Error: From the future, if the call has failed.
        """
        return Future(self._mesh.choose(*self._message(args, kwargs)), _one_answer)

    def broadcast(self, /, *args: Any, **kwargs: Any) -> Future[None]:
        """Calls the endpoint on every rank, and discards the results.

        If the call later fails on a rank, the error replaces that actor's next answer to this
        process, although that next call has run.

        Args:
            *args: The endpoint's positional arguments.
            **kwargs: Its keyword arguments.

        Returns:
            A future that is done once the call is queued for every rank.

        Raises:
            Error: From the future, if the call cannot be queued.
        """
        runtime, name, value, attachment = self._message(args, kwargs)
        if self._is_python:
            value["unheard"] = True
        return Future(self._mesh.broadcast(runtime, name, value, attachment), result_of)

    def stream(self, /, *args: Any, **kwargs: Any) -> Stream:
        """Calls the endpoint on every rank, and gives the results in the order of their arrival.

        Args:
            *args: The endpoint's positional arguments.
            **kwargs: Its keyword arguments.

        Returns:
            An iterable of the results, for `for` or `async for`.

        Raises:
            Error: From the loop, after the last result, if any rank has failed.
        """
        return Stream(self._mesh.stream(*self._message(args, kwargs)))

    def _message(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[_core.Runtime, str, Any, _core.Attachment | None]:
        runtime = _runtime.current().native
        if self._is_python:
            return runtime, self._name, *_messages.pack((args, kwargs), to=self._mesh)
        named = dict(zip(self._parameters, args, strict=False))
        if len(named) < len(args) or named.keys() & kwargs.keys():
            raise TypeError(
                f"{self._name} takes ({', '.join(self._parameters)}); give each argument once"
            )
        return runtime, self._name, _messages.to_plain(named | kwargs), None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._shadowed is None:
            raise TypeError(f"{self._name} is an endpoint; use {self._name}.call(...) or .call_one")
        return self._shadowed(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<shardwire.Endpoint {self._mesh.name}.{self._name}({', '.join(self._parameters)})>"
