"""Work that the ranks of a process group succeed or fail in together."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from .._errors import Error

T = TypeVar("T")


def on_every_rank(group: Any, kind: str, work: Callable[[], T]) -> list[T]:
    """Every rank calls this. It gives all their results, or raises on all if one has failed.

    `group` is a process group of `torch.distributed`, or None for the default one if there is any.
    `kind` is what errors call a rank.
    """
    dist = sys.modules.get("torch.distributed")
    if dist is None or not dist.is_initialized() or dist.get_world_size(group) == 1:
        return [work()]
    outcomes: list[Any] = [None] * dist.get_world_size(group)
    try:
        result = work()
    except Exception as failure:
        error = type(failure) if isinstance(failure, Error) else Error
        dist.all_gather_object(outcomes, (error, str(failure)), group)
        raise
    dist.all_gather_object(outcomes, (None, result), group)
    for rank, (error, value) in enumerate(outcomes):
        if error is not None:
            raise error(f"{kind} {rank}: {value}")
    return [value for _, value in outcomes]
