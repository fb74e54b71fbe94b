"""Running a rank's actors, each on its own thread."""

import contextlib
import inspect
import pkgutil
from collections.abc import Callable
from typing import Any

import cloudpickle

from . import _actors, _context, _core, _messages, _runtime
from ._errors import Error
from ._gpus import use_gpu
from ._meshes import ActorMesh, ProcMesh
from ._runtime import report_exception, requests_of

_LARGEST_EXCEPTION = 1 << 20


def _plain_arguments(value: Any) -> tuple[list[Any], dict[str, Any]]:
    """An object is by name, a list by position, and anything else is one value."""
    given = _messages.from_plain(value)
    if isinstance(given, dict):
        return [], given
    return given if isinstance(given, list) else [] if given is None else [given], {}


def _context_of(order: dict[str, Any], endpoints: dict[str, list[str]]) -> _context.Context:
    runtime = _runtime.current().native
    native = _core.ActorMesh.from_plain(runtime, order["peers"])
    coordinates, rest = {}, order["rank"]
    for name, size in zip(native.dimensions[::-1], native.sizes[::-1], strict=True):
        rest, coordinates[name] = divmod(rest, size)
    return _context.Context(
        order["rank"],
        dict(reversed(coordinates.items())),
        ActorMesh(native, (True, endpoints)),
        ProcMesh(_core.ProcMesh.from_plain(runtime, order["procs"])),
        order["generation"],
        None if order["device"] < 0 else order["device"],
    )


class _Call:
    def __init__(self, request: _core.Request, name: str, value: Any, pieces: Any) -> None:
        self._request, self._name, self._value, self._pieces = request, name, value, pieces
        self._is_pickled = _messages.is_pickled(value)
        self._is_heard = not (self._is_pickled and value.get("unheard"))

    def bind(self, actor: object) -> tuple[Callable[..., Any], Any, Any]:
        method = getattr(actor, self._name)
        if self._is_pickled:
            return method, *_messages.unpack(self._value, self._pieces)
        return method, *_plain_arguments(self._value)

    def answer(self, result: object) -> None:
        if not self._is_heard:
            self._request.answer(None)
        elif not self._is_pickled:
            self._request.answer(_messages.to_plain(result))
        else:
            value, attachment = _messages.pack(result)
            runtime = _runtime.current().native
            if attachment:
                value = attachment.leave_with(runtime, value, self._value["caller"])
            self._request.answer(value)

    def fail(self, failure: BaseException) -> None:
        detail = b""
        if self._is_pickled and self._is_heard:
            copy = b""
            with contextlib.suppress(Exception):
                copy = cloudpickle.dumps(failure)
            detail = b"%d " % _context.current_rank() + copy * (len(copy) <= _LARGEST_EXCEPTION)
        report_exception(self._request, failure, detail)


def _next_call(request: _core.Request) -> _Call | None:
    """None asks the actor to end."""
    asked, pieces = request.open()
    return None if asked is None else _Call(request, asked[0], asked[1], pieces)


def _run(actor: object, call: _Call) -> None:
    try:
        method, args, kwargs = call.bind(actor)
        call.answer(method(*args, **kwargs))
    except BaseException as failure:
        call.fail(failure)


async def _run_async(actor: object, call: _Call) -> None:
    try:
        method, args, kwargs = call.bind(actor)
        result = method(*args, **kwargs)
        call.answer(await result if inspect.iscoroutine(result) else result)
    except BaseException as failure:
        call.fail(failure)


class _Host:
    def __init__(self, order: _core.Request) -> None:
        self.box = order.attached()
        self._order = order
        self._actor: object = None
        self._last_request: _core.Request | None = None

    def live(self) -> None:
        contexts: list[_context.Context] = []
        try:
            self._live(contexts)
        except BaseException as failure:
            report_exception(self._order, failure)
        self._actor = None
        for one in contexts:
            _context.process_contexts.remove(one)
        if self._last_request:
            self._last_request.answer(None)

    def _live(self, contexts: list[_context.Context]) -> None:
        order, pieces = self._order.open()
        with contextlib.suppress(Error):  # An actor can do without a driver, or GPU support.
            use_gpu(None if order["device"] < 0 else order["device"])
        given = order["arguments"]
        if _messages.is_pickled(given):
            actor_class, args, kwargs = _messages.unpack(given, pieces)
        elif isinstance(given, dict) and "class" in given:
            actor_class = pkgutil.resolve_name(given["class"])
            args, kwargs = _plain_arguments(given.get("arguments"))
        else:
            mend = b'it names no class; write {"class": "MODULE:CLASS", "arguments": ...}'
            return self._order.fail("invalid_argument", mend)
        endpoints = _actors.endpoints_of(actor_class)
        contexts.append(_context_of(order, endpoints))
        _context.process_contexts.append(contexts[0])
        _context.own_context.set(contexts[0])
        recipe = [(actor_class, args, kwargs)]
        del order, given, pieces, args, kwargs

        def make() -> None:
            actor_class, args, kwargs = recipe.pop()
            self._actor = actor_class(*args, **kwargs)
            self._order.answer({"class": actor_class.__name__, "endpoints": endpoints})

        if any(_is_async(getattr(actor_class, name)) for name in endpoints):
            import asyncio

            asyncio.run(self._serve_async(make))
        else:
            self._serve(make)

    def _serve(self, make: Callable[[], None]) -> None:
        make()
        for request in requests_of(self.box):
            if (call := _next_call(request)) is None:
                self._last_request = request
                return
            _run(self._actor, call)
            del call

    async def _serve_async(self, make: Callable[[], None]) -> None:
        import asyncio

        make()
        running: set[asyncio.Task[None]] = set()
        loop = asyncio.get_running_loop()
        is_over = asyncio.Event()

        def take() -> None:
            for request in self.box.take():
                if (call := _next_call(request)) is None:
                    self._last_request = request
                    last = asyncio.gather(*running, return_exceptions=True)
                    last.add_done_callback(lambda _: is_over.set())
                else:
                    running.add(task := loop.create_task(_run_async(self._actor, call)))
                    task.add_done_callback(running.discard)
            if self.box.is_closed:
                is_over.set()

        loop.add_reader(self.box.fileno(), take)
        await is_over.wait()
        loop.remove_reader(self.box.fileno())


def _is_async(method: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(method) or inspect.iscoroutinefunction(
        inspect.unwrap(method)
    )


def start_makers(runtime: _runtime.Runtime) -> _core.Mailbox:
    """The mailbox that takes orders for new actors."""
    makers = _core.Mailbox.open()

    def work() -> None:
        for order in requests_of(makers):
            host = _Host(order)
            runtime.start_thread("actor", host.box, host.live)

    runtime.start_thread("makers", makers, work)
    return makers
