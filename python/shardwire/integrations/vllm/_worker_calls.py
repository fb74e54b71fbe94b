"""Functions that the engine core has each worker run. They import the back end only when called."""

import contextlib
from collections.abc import Callable
from typing import Any


def status(worker: Any) -> Any:
    return worker.weight_transfer_engine.status()


def begin_reload(worker: Any, discards: bool) -> None:
    worker.weight_transfer_engine.begin_reload(discards)


def note_reload(worker: Any) -> None:
    worker.weight_transfer_engine.note_reload()


def _start_update(worker: Any) -> None:
    """vLLM would refuse for ever after a trainer that has ended between its start and finish."""
    with contextlib.suppress(RuntimeError):
        worker.finish_weight_update()
    worker.start_weight_update()


def _is_incomplete(worker: Any) -> bool:
    """vLLM would say so of any update with no finish, even one that has written nothing."""
    return not status(worker)["is_whole"]


def _wait_for_stage(worker: Any) -> None:
    worker.weight_transfer_engine.wait_for_stage()


def _offer(worker: Any) -> str:
    from ._replica import offer

    return offer(worker.weight_transfer_engine)


def _check_adapters(worker: Any) -> None:
    from ._adapters import adapters_of

    adapters_of(worker)


def _load_adapter(worker: Any, request: str) -> None:
    from ._adapters import load_adapter

    load_adapter(worker, request)


BY_NAME: dict[str, Callable[..., Any]] = {
    "start_weight_update": _start_update,
    "has_incomplete_weight_update": _is_incomplete,
    "shardwire_wait_for_stage": _wait_for_stage,
    "shardwire_offer": _offer,
    "shardwire_check_adapters": _check_adapters,
    "shardwire_load_adapter": _load_adapter,
}
"""What `collective_rpc` runs under these names, also over HTTP."""
