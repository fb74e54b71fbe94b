"""The workers of one engine, which all take an update or all refuse it."""

from collections.abc import Callable
from typing import TypeVar

from .._ranks import on_every_rank
from ._release import vllm_interface

with vllm_interface():
    from vllm.distributed.parallel_state import get_world_group

T = TypeVar("T")


def together(work: Callable[[], T]) -> list[T]:
    """Every worker calls this. It gives all their results, or raises on all if one has failed."""
    return on_every_rank(get_world_group().cpu_group, "vLLM worker", work)
