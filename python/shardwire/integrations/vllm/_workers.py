"""The workers of one engine, which all take an update or all refuse it."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

import torch

from .._ranks import on_every_rank
from ._release import vllm_interface

with vllm_interface():
    from vllm.distributed.parallel_state import get_world_group

T = TypeVar("T")


def together(work: Callable[[], T]) -> list[T]:
    """Every worker calls this. It gives all their results, or raises on all if one has failed."""
    group, outcome = get_world_group().cpu_group, Future[T]()
    try:
        outcome.set_result(work())
    except Exception as failure:
        outcome.set_exception(failure)
    # Most steps have nothing to tell, and gathering objects would lengthen the engine's pause.
    has_news = torch.tensor(bool(outcome.exception() or outcome.result() is not None), device="cpu")
    torch.distributed.all_reduce(has_news, torch.distributed.ReduceOp.MAX, group)
    if has_news:
        return on_every_rank(group, "vLLM worker", outcome.result)
    return [outcome.result()] * int(group.size())
