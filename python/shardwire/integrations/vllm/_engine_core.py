"""What an update needs of vLLM's engine core, which has the scheduler and the prefix cache.

vLLM tells a back end only about the workers. By itself it would keep the keys and values of the
old weights, and would answer from a mixture after a failed update. So a few methods of the core,
and of the offline engine in front of it, are wrapped. The wrappers do nothing in an engine that has
another back end.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from ..._errors import ArgumentError, Error
from . import _worker_calls
from ._release import vllm_interface

_INCOMPLETE = "a failed update or a sleep has left the weights incomplete; update them again"
_STALE_CACHE = (
    "vLLM could not empty its cache of the old weights' keys and values; wait for its KV "
    "transfers to end, and check its KV connector"
)
_CHANGING_CALLS = ("update_weights", "reload_weights", "reset_weights", "shardwire_load_adapter")

Call = Callable[..., Any]


@functools.cache
def install() -> None:
    with vllm_interface():
        from vllm.v1.engine.core import EngineCore
        from vllm.v1.engine.llm_engine import LLMEngine

        wrappers = [
            (EngineCore, _wrapped(EngineCore.collective_rpc, _call_in_core, _call_elsewhere)),
            (EngineCore, _wrapped(EngineCore.add_request, _add_in_core)),
            (EngineCore, _wrapped(EngineCore.resume_scheduler, _resume_core)),
            (LLMEngine, _wrapped(LLMEngine.collective_rpc, _call_offline)),
            (LLMEngine, _wrapped(LLMEngine.add_request, _add_offline)),
            (LLMEngine, _wrapped(LLMEngine.wake_up, _call_offline)),
        ]
    for owner, wrapper in wrappers:
        owner._shardwire_must_check, owner._shardwire_changes = False, 0
        setattr(owner, wrapper.__name__, wrapper)


def _wrapped(original: Call, ours: Call, others: Call | None = None) -> Call:
    """`ours` and `others` take the engine, the bound original, and the call's arguments."""

    @functools.wraps(original)
    def wrapper(engine: Any, *args: Any, **kwargs: Any) -> Any:
        config = getattr(getattr(engine, "vllm_config", None), "weight_transfer_config", None)
        handler = ours if getattr(config, "backend", None) == "shardwire" else others
        bound = functools.partial(original, engine)
        return handler(engine, bound, *args, **kwargs) if handler else bound(*args, **kwargs)

    return wrapper


def _call_elsewhere(_: Any, call: Call, method: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(method, str) and method.startswith("shardwire_"):
        raise ArgumentError(
            "the engine does not use Shardwire's weight transfer back end; start it with "
            """--weight-transfer-config '{"backend": "shardwire"}'"""
        )
    return call(method, *args, **kwargs)


def _call_offline(engine: Any, call: Call, *args: Any, **kwargs: Any) -> Any:
    engine._shardwire_must_check = True
    return call(*args, **kwargs)


def _add_offline(engine: Any, add: Call, *args: Any, **kwargs: Any) -> Any:
    """`generate` would turn a refusal by the core into an empty output, and raise nothing."""
    if engine._shardwire_must_check:
        if reason := engine.collective_rpc("shardwire_refusal")[0]:
            raise Error(reason)
        engine._shardwire_must_check = False
    return add(*args, **kwargs)


def _add_in_core(core: Any, add: Call, request: Any, *args: Any, **kwargs: Any) -> None:
    if not (reason := _refusal(core)):
        add(request, *args, **kwargs)
        return
    with vllm_interface():
        from vllm.exceptions import VLLMValidationError

        core._handle_request_validation_error(request, VLLMValidationError(reason))


def _resume_core(core: Any, resume: Call) -> None:
    """A sleep may have discarded the weights."""
    resume()
    _follow_workers(core)


def _call_in_core(core: Any, call: Call, method: Any, *args: Any, **kwargs: Any) -> Any:
    if method == "shardwire_refusal":
        return [_refusal(core)]
    if method == "shardwire_status":
        return [{**one, "needs_pause": _needs_pause(core)} for one in call(_worker_calls.status)]
    work = _worker_calls.BY_NAME.get(method, method) if isinstance(method, str) else method
    if method not in _CHANGING_CALLS:
        return call(work, *args, **kwargs)
    if _needs_pause(core):
        raise ArgumentError(
            "data-parallel engines share their experts, and would update at different steps; "
            "pause them first, with POST /pause?mode=keep or LLM.sleep(0, 'keep')"
        )
    try:
        if method in ("reload_weights", "reset_weights"):
            call(_worker_calls.begin_reload, args=(method == "reset_weights",))
        results = call(work, *args, **kwargs)
        if method == "reload_weights":
            call(_worker_calls.note_reload)
        return results
    finally:
        _follow_workers(core)


def _needs_pause(core: Any) -> bool:
    is_shared = core.vllm_config.parallel_config.data_parallel_size > 1
    return bool(is_shared and not core.is_scheduler_paused())


def _refusal(core: Any) -> str | None:
    return _follow_workers(core) if core._shardwire_must_check else None


def _follow_workers(core: Any) -> str | None:
    """Makes the scheduler agree with the weights. Gives the reason if it may not serve."""
    core._shardwire_must_check = True  # It stays so if the workers do not answer.
    statuses = core.collective_rpc(_worker_calls.status)
    has_changed = statuses[0]["changes"] != core._shardwire_changes
    if not all(one["is_whole"] for one in statuses):
        if core.is_scheduler_paused() and not has_changed:
            return None  # Requests may wait through a sleep for the update that follows it.
        _abort_requests(core)
        return _INCOMPLETE
    if has_changed and not _empty_caches(core):
        _abort_requests(core)  # They would go on from the old keys and values.
        if not _empty_caches(core):
            return _STALE_CACHE
    core._shardwire_must_check, core._shardwire_changes = False, statuses[0]["changes"]
    return None


def _empty_caches(core: Any) -> bool:
    """Running requests are computed again, since vLLM empties the cache only when none uses it."""
    core.reset_encoder_cache()
    with contextlib.suppress(RuntimeError):
        return bool(core.reset_prefix_cache(reset_running_requests=True, reset_connector=True))
    return False


def _abort_requests(core: Any) -> None:
    with vllm_interface():
        from vllm.v1.request import RequestStatus

    aborted = core.scheduler.finish_requests(None, RequestStatus.FINISHED_ABORTED)
    if hasattr(core, "_send_abort_outputs"):  # A core in the caller's process has no client.
        core._send_abort_outputs(aborted)
