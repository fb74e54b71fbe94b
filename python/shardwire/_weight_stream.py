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
    """What `stream` gives: an iterator of `(name, tensor)`, and a context manager that closes it.

    Once it has failed, or was closed before its end, every `next` raises. So a loop over it ends
    normally only after the last tensor.
    """

    def __init__(self, native: _core.WeightStream, unpickles: bool) -> None:
        self._native = native
        self._has_torch = "torch" in sys.modules
        self._unpickles = unpickles
        self._has_lost_one = False

    @property
    def version(self) -> int:
        return self._native.version

    @property
    def report(self) -> dict[str, Any]:
        """What has been fetched so far, with the keys of `Subscriber.last_pull`."""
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
            raise plan_error(name, "it is an object of PyTorch's; import torch first, or ignore it")
        from ._state_values import decode

        value = decode(tensor)
        return value.to(tensor.device) if is_torch(value) else value

    def close(self) -> None:
        """Ends the leases, and frees what was fetched ahead. Dropping the stream does so too."""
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
    """Yields `(name, whole tensor)` of one version; by default the newest that all sources offer.

    It returns once that version is leased, and then fetches ahead within `staging_budget`. The
    tensors are the caller's to keep or change. They are PyTorch's if that is imported, and are on
    `device`, by default the CPU. They come in the order of their names, with numbers as numbers.

    `rename(name)` gives a source's tensor another name, or None to drop it. Tensors whose new names
    fit a glob of `ignore` are left out. With `parts`, which are `(name, offset, shape)`, exactly
    those boxes come, in that order. `timeout` is for this call, and then for each batch of bytes.

    Every matrix that fits a glob of `quantize` comes as its codes and its scales, as for a
    `Subscriber`.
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
