"""The tensors of one version, one after another, for an engine's own `load_weights`."""

import contextlib
import operator
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from . import _core, _runtime
from ._errors import ActorError, ArgumentError, CancelledError, Error, plan_error
from ._futures import Future
from ._globs import GlobSet, as_globs
from ._gpus import current_gpu
from ._lora_notes import MARK, Note
from ._offered import NOT_WEIGHTS, is_weight
from ._quantising import Fused, Quantising
from ._renaming import Rename, Renaming
from ._sync import PublisherHandle, as_sources
from ._tensors import is_torch, to_array, to_torch
from ._weights import PICKLE_MAGIC

Part = tuple[str, Sequence[int], Sequence[int]]

_HOST = -1


def _gpu_of(device: Any) -> int:
    if device is None:
        return _HOST
    text = f"cuda:{device}" if type(device) is int else str(device)
    if not (found := re.fullmatch(r"(cpu|cuda)(?::(\d{1,6}))?", text)):
        raise ArgumentError(f"the device is {device!r}; name 'cpu', 'cuda' or 'cuda:N'")
    if found[1] == "cpu":
        return _HOST
    return int(found[2]) if found[2] else current_gpu()


def _as_part(given: Any) -> Part:
    try:
        name, offset, shape = given
        if isinstance(name, str):
            return name, list(map(operator.index, offset)), list(map(operator.index, shape))
    except (TypeError, ValueError):
        pass
    raise TypeError(
        f"a part is {given!r:.100}; give (name, offset, shape), with a whole number for each "
        "dimension"
    )


def _is_pickle(memory: _core.Tensor, tensor: Any) -> bool:
    """A module's sparse or quantized tensor travels as one, as does a value that is no tensor."""
    if memory.dtype != "uint8" or len(memory.shape) != 1:
        return False
    values = tensor if hasattr(tensor, "tolist") else memoryview(memory.lend_bytes())
    return bytes(values[: len(PICKLE_MAGIC)].tolist()) == PICKLE_MAGIC


class WeightStream:
    """An iterator of `(name, tensor)` over one version of the weights. `stream` returns one.

    It is also a context manager, which closes it. Once it has failed, or has been closed before its
    end, every `next` raises. So a loop over it ends normally only after the last tensor. Ctrl-C
    during a wait closes it. It cannot be pickled.

    Raises:
        VersionGoneError: From `next`, if the trainer took the version back, because the stream
            outlasted `max_hold` or its snapshot's slot was needed.
        MismatchError: From `next`, if the trainer wrote without `retract`.
        PeerLostError: From `next`, if a source has died or cannot be reached.
        DeadlineError: From `next`, if a batch took longer than the stream's `timeout`.
        CancelledError: From `next`, if the stream was closed or interrupted.

    Threads:
        Iterate from one thread at a time. `next` blocks until the tensor has arrived. Any thread
        may read `version` and `report`, or call `close`.
    """

    def __init__(self, native: _core.WeightStream, unpickles: bool) -> None:
        self._native = native
        self._has_torch = "torch" in sys.modules
        self._unpickles = unpickles
        self._has_lost_one = False

    @property
    def version(self) -> int:
        """The version that every tensor of this stream belongs to."""
        return self._native.version

    @property
    def report(self) -> dict[str, Any]:
        """What has been fetched so far, as a dict with the keys of `Subscriber.last_pull`."""
        return self._native.report()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[str, Any]:
        if self._has_lost_one:
            raise CancelledError("the stream was interrupted, and has lost a tensor; open another")
        found = None
        try:
            if (found := Future[Any](self._native.next(), cancels=True).get()) is not None:
                return found[0], self._value_of(*found)
        except BaseException as failure:
            # The core repeats its own errors. It cannot see Ctrl-C or a failed conversion.
            self._has_lost_one = found is not None or not isinstance(failure, Error)
            self.close()
            raise
        self.close()
        raise StopIteration

    def _value_of(self, name: str, memory: _core.Tensor) -> Any:
        tensor = to_torch(memory) if self._has_torch else to_array(memory)
        if not (self._unpickles and _is_pickle(memory, tensor)):
            return tensor
        if not self._has_torch:
            raise plan_error(
                name,
                "it is a pickled PyTorch object; import torch before opening the stream, or list "
                "it in ignore",
            )
        from ._state_values import decode

        value = decode(tensor)
        return value.to(tensor.device) if is_torch(value) else value

    def close(self) -> None:
        """Releases the version at the sources, and frees the tensors that were fetched ahead.

        Reaching the end does this too, as does garbage collection.
        """
        Future[None](self._native.close()).get()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a stream stays in its process; open one there from the handles")


def _check_adapters_are_merged(renaming: Renaming, ignore: GlobSet) -> None:
    """A loader that skips the names that it does not know would load the frozen base model."""

    def comes(name: str) -> bool:
        return (new := renaming.new_name(name)) is not None and new not in ignore

    for note in (Note.named(name) for name in renaming.offered if MARK in name):
        if note.changes_weight and comes(note.tensor):
            raise plan_error(
                note.tensor,
                "the trainer has an adapter for it, which a stream does not merge; call "
                "merge_adapter() before publish, or publish state_dict to stream both as they are",
            )


def stream(
    sources: Iterable[PublisherHandle],
    version: int | None = None,
    *,
    ignore: Iterable[str] = (),
    rename: Rename | None = None,
    parts: Iterable[Part] | None = None,
    device: Any = None,
    timeout: float | None = None,
    quantize: Mapping[str, str] | None = None,
    fused: Fused | None = None,
) -> WeightStream:
    """Opens a stream of one version's whole tensors, for an engine's own `load_weights`.

    The tensors come in the order of their names, with numbers compared as numbers. Each is in new
    memory, which you may keep or change. They are PyTorch tensors if `torch` has been imported, and
    otherwise what `empty` would return. The stream fetches ahead within the `staging_budget`
    setting. The page "Rules of weight sync" has the details.

    From a published module, extra state is left out, as is the original beside a trained copy in
    PEFT's `modules_to_save`. A tensor of a wrapper subclass comes as its plain values.

    Args:
        sources: The handles of the trainer's publishers, one for each rank.
        version: The version to read, which it waits for if necessary. The default is the newest
            that every needed source offers.
        ignore: Globs of the names to leave out. They do not apply to `parts`.
        rename: A function that takes the name of a source's tensor, and returns its new name, or
            `None` to leave it out. It is called once for each name. `ignore` and `parts` use the
            new names. If it raises an exception, this call raises that exception.
        parts: A list of `(name, offset, shape)`. Exactly these parts of tensors come, in this
            order, in place of the whole tensors.
        device: Where the tensors are made: `"cpu"`, which is the default, `"cuda"`, `"cuda:N"` or
            such a `torch.device`. GPU memory comes from the driver, and not from PyTorch's caching
            allocator.
        timeout: Seconds to allow for this call, and then for each batch of tensors. Your own time
            between tensors does not count. The default is the `timeout` setting.
        quantize: A dict from globs to formats, as for a `Subscriber`. Every matrix that matches
            comes as its codes and its scales, whose names `parts` then uses.
        fused: Groups of layers that share a scale, as for a `Subscriber`.

    Returns:
        An iterator of `(name, tensor)`.

    Raises:
        PlanError: The sources do not cover a tensor or a part, or belong to different runs. Or a
            weight has a PEFT adapter that is not merged, so that a loader could mistake it for the
            trained weight.
        VersionGoneError: The sources no longer offer `version`.
        MismatchError: The trainer's replicas differ.
        ArgumentError: There is no source, or the device or a format is unknown.
        DeadlineError: The timeout has expired.

    Threads:
        Any thread may call it. It blocks until the sources have reserved the version for this
        stream. `rename` runs on another thread.
    """
    arguments: dict[str, Any] = {
        "runtime": _runtime.current().native,
        "sources": as_sources(sources),
        "version": None if version is None else operator.index(version),
        "ignore": [*as_globs(ignore), *NOT_WEIGHTS],
        "parts": None if parts is None else [_as_part(one) for one in parts],
        "gpu": _gpu_of(device),
        "timeout": timeout,
        "quantize": Quantising(quantize, fused).native,
    }
    # A table of the names from `list_offered` must be enough for `rename`.
    if parts is None:
        renaming: Renaming | None = Renaming(str if rename is None else rename, is_weight)
    else:
        renaming = None if rename is None else Renaming(rename)
    box = renaming.serve() if renaming else None
    try:
        pending = _core.WeightStream.open(rename=box, **arguments)
        opened = WeightStream(Future[Any](pending, cancels=True).get(), unpickles=parts is None)
    except ActorError:
        if renaming and renaming.failure:
            raise renaming.failure from None
        raise
    finally:
        if box:
            box.close()
    if renaming and parts is None:
        with contextlib.ExitStack() as on_failure:
            on_failure.enter_context(opened)
            _check_adapters_are_merged(renaming, GlobSet(arguments["ignore"]))
            on_failure.pop_all()
    return opened
