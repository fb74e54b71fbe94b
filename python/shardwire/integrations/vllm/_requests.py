"""What callers send to the back end."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ... import ArgumentError, Error, PublisherHandle
from ._release import vllm_interface

with vllm_interface():
    from vllm.distributed.weight_transfer.base import (
        WeightTransferInitInfo,
        WeightTransferUpdateInfo,
    )


@dataclass
class InitInfo(WeightTransferInitInfo):  # type: ignore[misc]
    sources: Sequence[str]
    """Each publisher's `handle.to_bytes().hex()`."""
    ignore: Sequence[str] = ()
    """Globs of offered tensors that are no part of the engine's model."""
    keep: Sequence[str] = ()
    """Globs of vLLM's parameters that no source fills."""


@dataclass
class UpdateInfo(WeightTransferUpdateInfo):  # type: ignore[misc]
    version: int | None = None
    """By default the newest."""
    stage: bool = False
    """Only begins to fetch it. The next update of that version applies it."""
    timeout: float | None = None

    def __post_init__(self) -> None:
        if self.version is not None and (type(self.version) is not int or self.version < 0):
            raise ArgumentError(f"version is {self.version!r}; give the number that was published")
        if self.stage and self.version is None:
            raise ArgumentError(
                'update_info has "stage" but no "version"; give the number that was published'
            )


def handles_from_hex(sources: Any) -> list[PublisherHandle]:
    try:
        if not isinstance(sources, list | tuple) or not sources:
            raise ValueError("it is empty, or not a list")
        return [PublisherHandle.from_bytes(bytes.fromhex(one)) for one in sources]
    except (Error, TypeError, ValueError) as failure:
        raise ArgumentError(
            f"sources does not hold publishers' handles ({failure}); give a list with "
            "handle.to_bytes().hex() of each trainer rank"
        ) from None
