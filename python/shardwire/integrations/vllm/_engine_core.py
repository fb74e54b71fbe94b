"""What an update needs of vLLM's engine core, which has the scheduler and the prefix cache.

vLLM tells a back end only about the workers. By itself it would keep the keys and values of the
old weights, and would answer from a mixture after a failed update. So `collective_rpc` and
`add_request` are wrapped. The wrappers do nothing in an engine that has another back end.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from ..._errors import ArgumentError, Error
from ._release import vllm_interface

INCOMPLETE = "an update has failed and left the weights incomplete; update them again"


def _status(worker: Any) -> Any:
    return worker.weight_transfer_engine.status()


def _wait_for_stage(worker: Any) -> None:
    worker.weight_transfer_engine.wait_for_stage()


def _start_update(worker: Any) -> None:
    """vLLM would refuse for ever after a trainer that has ended between its start and finish."""
    with contextlib.suppress(Error, RuntimeError):
        worker.finish_weight_update()
    worker.start_weight_update()


def _begin_reload(worker: Any) -> None:
    worker.weight_transfer_engine.begin_reload()


def _note_reload(worker: Any) -> None:
    worker.weight_transfer_engine.note_reload()


def _offer(worker: Any) -> str:
    from ._replica import offer

    return offer(worker.weight_transfer_engine)


def _check_adapters(worker: Any) -> None:
    from ._adapters import adapters_of

    adapters_of(worker)


def _load_adapter(worker: Any, request: str) -> None:
    from ._adapters import load_adapter

    load_adapter(worker, request)


WORKER_CALLS: dict[str, Callable[..., Any]] = {
    "shardwire_status": _status,
    "shardwire_wait_for_stage": _wait_for_stage,
    "shardwire_offer": _offer,
    "shardwire_check_adapters": _check_adapters,
    "shardwire_load_adapter": _load_adapter,
}
"""What `collective_rpc` runs on each worker under these names, also over HTTP."""


def is_installed() -> bool:
    with vllm_interface():
        from vllm.v1.engine.core import EngineCore
    return hasattr(EngineCore, "_shardwire_refuses")


def install() -> None:
    if is_installed():
        return
    with vllm_interface():
        from vllm.v1.engine.core import EngineCore
        from vllm.v1.engine.llm_engine import LLMEngine

        _wrap(LLMEngine, _call_offline, _refuse_offline)
        _wrap(EngineCore, _call_in_core, _refuse_in_core)


def _wrap(
    engine_class: Any,
    on_call: Callable[[Any, str, Callable[[Any], Any]], Any],
    refuse: Callable[..., None],
) -> None:
    call, add = engine_class.collective_rpc, engine_class.add_request

    @functools.wraps(call)
    def collective_rpc(engine: Any, method: Any, *args: Any, **kwargs: Any) -> Any:
        def run(what: Any) -> Any:
            return call(engine, what, *args, **kwargs)

        config = getattr(engine.vllm_config, "weight_transfer_config", None)
        is_ours = getattr(config, "backend", None) == "shardwire" and isinstance(method, str)
        if not is_ours and isinstance(method, str) and method in WORKER_CALLS:
            raise ArgumentError(
                "the engine lacks the back end; start it with "
                """--weight-transfer-config '{"backend": "shardwire"}'"""
            )
        return on_call(engine, method, run) if is_ours else run(method)

    @functools.wraps(add)
    def add_request(engine: Any, *args: Any, **kwargs: Any) -> Any:
        return (refuse if engine._shardwire_refuses else add)(engine, *args, **kwargs)

    engine_class.collective_rpc, engine_class.add_request = collective_rpc, add_request
    engine_class._shardwire_refuses = False


def _call_offline(engine: Any, method: str, run: Callable[[Any], Any]) -> Any:
    try:
        return run(method)
    finally:
        if method in ("update_weights", "reload_weights"):
            statuses = engine.collective_rpc("shardwire_status")
            engine._shardwire_refuses = not all(one["is_whole"] for one in statuses)


def _refuse_offline(*_: Any, **__: Any) -> None:
    """`generate` would turn a refusal by the core into an empty output, and raise nothing."""
    raise Error(INCOMPLETE)


def _call_in_core(core: Any, method: str, run: Callable[[Any], Any]) -> Any:
    if method == "start_weight_update":
        return run(_start_update)
    if method == "shardwire_status":
        return [{**one, "needs_pause": _needs_pause(core)} for one in run(_status)]
    if method == "update_weights":
        return _update(core, lambda: run(method))
    if method == "reload_weights":
        return _reload(core, lambda: run(method))
    results = run(WORKER_CALLS.get(method, method))
    if method == "shardwire_load_adapter":
        _follow_workers(core)
    return results


def _needs_pause(core: Any) -> bool:
    is_shared = core.vllm_config.parallel_config.data_parallel_size > 1
    return bool(is_shared and not core.is_scheduler_paused())


def _update(core: Any, run: Callable[[], Any]) -> Any:
    if _needs_pause(core):
        raise ArgumentError(
            "data-parallel engines share their experts, and would update at different steps; "
            "pause them first"
        )
    try:
        result = run()
    except Exception:
        _follow_workers(core)
        if not core._shardwire_refuses:
            # vLLM reports an engine as not ready from a start until a finish.
            core.collective_rpc("start_weight_update")
            core.collective_rpc("finish_weight_update")
        raise
    _follow_workers(core)
    return result


def _reload(core: Any, run: Callable[[], Any]) -> Any:
    core.collective_rpc(_begin_reload)
    try:
        result = run()
        core.collective_rpc(_note_reload)
    finally:
        _follow_workers(core)
    return result


def _follow_workers(core: Any) -> None:
    with vllm_interface():
        from vllm.v1.request import RequestStatus

    core._shardwire_refuses = True  # It stays so if the workers do not answer.
    statuses = core.collective_rpc(_status)
    if not all(one["is_whole"] for one in statuses):
        aborted = core.scheduler.finish_requests(None, RequestStatus.FINISHED_ABORTED)
        if hasattr(core, "_send_abort_outputs"):  # A core in the caller's process has no client.
            core._send_abort_outputs(aborted)
        return
    if (changes := statuses[0]["changes"]) != getattr(core, "_shardwire_changes", 0):
        # Running requests are computed again, unless a pause has kept their keys and values.
        if core.reset_prefix_cache(not core.is_scheduler_paused(), reset_connector=True):
            core.reset_encoder_cache()
        core._shardwire_changes = changes
    core._shardwire_refuses = False


def _refuse_in_core(core: Any, request: Any, *_: Any) -> None:
    with vllm_interface():
        from vllm.exceptions import VLLMValidationError

        core._handle_request_validation_error(request, VLLMValidationError(INCOMPLETE))
