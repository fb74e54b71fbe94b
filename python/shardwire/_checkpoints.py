"""Checkpoints on disk as sources of weights."""

import os
from typing import Any, Self

from . import _core, _runtime
from ._errors import ArgumentError
from ._futures import Future
from ._sync import PublisherHandle


class CheckpointSource:
    """Offers a checkpoint on disk as version 0. `open_checkpoint` returns one.

    It serves until `close`, the end of a `with` block, or garbage collection. Its handle does not
    keep it open. It cannot be pickled.

    Threads:
        Any thread may use it. `close` blocks.
    """

    def __init__(self, native: _core.CheckpointSource) -> None:
        self._native = native

    @property
    def handle(self) -> PublisherHandle:
        """The handle to pass to `Subscriber`, `stream` or `list_offered`, in any process."""
        return PublisherHandle(self._native.handle)

    def close(self) -> None:
        """Releases the files. Reads that are under way fail, and the handle goes stale."""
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
    """Offers a model on disk as version 0, as if a trainer had published it.

    A generator can thus load its first weights with the same code that takes live ones. Each
    subscriber reads only its own shards from the files. The page "Rules of weight sync" covers tied
    embeddings, and files that change while they are open.

    ```python
    import tempfile
    import torch
    import shardwire as sw
    from safetensors.torch import save_file

    with tempfile.TemporaryDirectory() as folder:
        save_file({"w": torch.arange(8.0).view(2, 4)}, f"{folder}/model.safetensors")
        columns = torch.empty(2, 2, dtype=torch.bfloat16)
        with sw.open_checkpoint(folder) as source:
            live = {"w": sw.LocalShard(columns, (2, 4), (0, 2))}
            assert sw.Subscriber([source.handle], live).pull().get() == 0
    assert columns.tolist() == [[2, 3], [6, 7]]
    ```

    Args:
        path: A safetensors file, a Hugging Face folder, or a folder of rank files that
            `shardwire reshard` wrote.
        name: A name by which `PublisherHandle.named` finds this source.
        run: The name of its run. The default comes from the files' names, sizes and modification
            times. So copies of one checkpoint need the same `run` to serve as replicas of each
            other.

    Returns:
        The source. Keep it for as long as its handle is in use.

    Raises:
        ArgumentError: The path holds no valid checkpoint, or replicas in rank files differ.

    Threads:
        Any thread may call it. It blocks while it reads the files' headers.
    """
    if b"\0" in (encoded := os.fsencode(path)):
        raise ArgumentError(f"the path {path!r} has a null character; name a file or a folder")
    runtime = _runtime.current().native
    return CheckpointSource(
        _core.CheckpointSource.open(runtime, encoded, name, "" if run is None else str(run))
    )
