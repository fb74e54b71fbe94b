"""Checkpoints on disk as sources of weights."""

import os
from typing import Any, Self

from . import _core, _runtime
from ._errors import ArgumentError
from ._futures import Future
from ._sync import PublisherHandle


class CheckpointSource:
    """Offers a checkpoint as version 0, until `close` or collection. See `open_checkpoint`."""

    def __init__(self, native: _core.CheckpointSource) -> None:
        self._native = native

    @property
    def handle(self) -> PublisherHandle:
        return PublisherHandle(self._native.handle)

    def close(self) -> None:
        """Fails every reader, makes the handle stale, and lets go of the files."""
        Future[None](self._native.close()).get()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError(
            "a CheckpointSource stays in its process; keep it there, and send its .handle"
        )


def open_checkpoint(
    path: str | os.PathLike[str], *, name: str = "", run: str | None = None
) -> CheckpointSource:
    """Offers a safetensors file, a Hugging Face folder or a folder of rank files as version 0.

    Subscribers take its `handle` as they take a publisher's, and read only their own shards from
    the files. `name` is for `PublisherHandle.named`. Copies of one checkpoint serve as replicas of
    each other if they are given the same `run`.
    """
    if b"\0" in (encoded := os.fsencode(path)):
        raise ArgumentError(f"the path {path!r} has a null character; name a file or a folder")
    runtime = _runtime.current().native
    return CheckpointSource(
        _core.CheckpointSource.open(runtime, encoded, name, "" if run is None else str(run))
    )
