"""The trainer's side of weight sync."""

import operator
from collections.abc import Iterable
from typing import Any, Self

from . import _core, _runtime
from ._futures import Future
from ._globs import as_globs
from ._offering import ALWAYS_REPLICATED, WeightSource
from ._sync import PublisherHandle
from ._tensors import dtype_name
from ._weights import Weights


class Publisher:
    """Offers one trainer rank's weights to subscribers, as numbered versions.

    Each trainer rank makes one, sends its `handle` to the generators, and calls `publish` after
    each step, with the same number as the other ranks. It serves until `close`, the end of a `with`
    block, or garbage collection. It cannot be pickled. The page "Rules of weight sync" explains
    leases, dtypes, deltas and restarts.

    Args:
        weights: A module, a dict from names to tensors, or a function that returns such a dict or
            yields its items. See "Forms of weights" below.
        snapshot: If true, `publish` copies the weights, and the trainer never waits for a reader.
            If false, the publisher is zero-copy: readers read the tensors themselves, so you must
            call `retract` before you change them.
        dtype: A narrower floating-point dtype for the snapshots, such as `torch.bfloat16`, which
            saves memory and time. It needs `snapshot=True`. Integer and fp8 tensors are left as
            they are.
        replicated: Globs of the plain tensors that other publishers offer too, with the same
            values, such as a module's buffers. A pull refuses any other whole tensor that several
            publishers offer, since it may be a shard that lacks its offset.
        slots: How many snapshots can exist at once, from 1 to 64. Each takes one copy of the
            weights.
        name: A name by which `PublisherHandle.named` finds this publisher.
        max_hold: The most seconds for which readers can keep `retract` waiting. The default is the
            `max_hold` setting.
        wide: Globs of the tensors that keep their own dtype in a snapshot, despite `dtype`.
        rounded: Globs of the narrowed tensors that may fill a destination of another dtype, or be
            quantised. For any other narrowed tensor the pull refuses that, since its values have
            already been rounded.
        run: The name of the training run. Subscribers never combine shards of two runs. The default
            is the launcher's name for this job.
        deltas: If true, a subscriber is sent only the elements that differ from those it has. This
            costs one more copy of the shard, on its device, for each dtype or format that is read.
            It pays where the network is much slower than memory.

    Raises:
        TypeError: `weights` has none of these forms, or a value is not a tensor.
        ArgumentError: A tensor cannot be read, as on the meta device, or an option is invalid.
        PlanError: A DTensor is `Partial`, or has a placement that Shardwire does not know.

    Threads:
        Any thread may use it, but call `publish`, `retract` and `close` from one thread at a time.
        All three block. The constructor and `publish` call your function or `state_dict()` on the
        calling thread. Readers are served by Shardwire's own threads, which do not need the GIL.

    ### Forms of weights

    - For a module, each `publish` offers its current `state_dict()`.
    - For a dict, each `publish` offers the same tensors. If one has been added, removed or given
      other storage, as by `.to()` or `.data =`, then `publish` raises `PlanError`.
    - A function that returns a dict is called at each `publish`.
    - A generator function is called at each `publish` too. Each tensor is copied as it is yielded,
      so the function may then change or free it.

    A value is a tensor, a DTensor, a `ShardedTensor`, a `LocalShard`, or a list of those. So the
    model may be sharded by FSDP1, FSDP2, tensor parallelism or TorchRec. A plain tensor counts as
    the whole tensor.

    ### Modules

    Names leave out the parts that wrappers add, at any depth: those of DDP, FSDP, TorchRec,
    `torch.compile` and activation checkpointing, and PEFT's `base_model.model` and `base_layer`.
    The trained copy in PEFT's `modules_to_save` has the plain name. Adapters that are merged are
    not offered. So to fill a generator that has no adapters, call `merge_adapter()` before
    `publish`.

    State that is not a dense tensor, such as extra state or a sparse tensor, travels as a pickle.
    All ranks that offer some extra state must agree on its value.

    A tensor of a wrapper subclass is published as the values that a plain parameter would load from
    it. That takes no copy if it only wraps such a tensor, as in FP8 training. Otherwise it is also
    pickled, so that a generator with the same class gets the same codes and scales.

    ### Writes without `retract`

    A zero-copy publisher watches each PyTorch tensor's `_version`. If you write to a published
    tensor without calling `retract`, the pulls that could have seen the write fail with
    `MismatchError`. The publisher also counts the steps of `torch.optim` optimizers, because fused
    optimizers do not increment `_version`.

    Some writes show in neither count: those through `.data` or a DTensor's local tensor, those to
    DDP's buffers, and those to a tensor of which only a view is published. For them the publisher
    relies on a digest of sampled elements, which notices an optimizer step but can miss a change to
    a few elements.
    """

    def __init__(
        self,
        weights: Weights,
        *,
        snapshot: bool,
        dtype: Any = None,
        replicated: Iterable[str] = (),
        slots: int = 2,
        name: str = "",
        max_hold: float | None = None,
        wide: Iterable[str] = (),
        rounded: Iterable[str] = (),
        run: str | None = None,
        deltas: bool = False,
    ) -> None:
        self._weights = WeightSource(weights)
        first, _storages = self._weights.first()
        self._native = _core.Publisher.make(
            _runtime.current().native,
            first.listing.native,
            self._weights.is_read_again,
            bool(snapshot),
            None if dtype is None else dtype_name(dtype),
            [*as_globs(replicated), *ALWAYS_REPLICATED],
            slots,
            name,
            max_hold,
            as_globs(wide),
            as_globs(rounded),
            "" if run is None else str(run),
            bool(deltas),
        )
        self._step_watch: object = None
        self._is_zero_copy = not snapshot
        self._refusals: list[object] = []

    @property
    def handle(self) -> PublisherHandle:
        """The handle to pass to `Subscriber`, `stream` or `list_offered`, in any process."""
        return PublisherHandle(self._native.handle)

    def publish(self, version: int, unchanged: Iterable[str] = ()) -> None:
        """Offers the weights as they are now, as a new version.

        It first waits for the work that is queued on the weights' CUDA stream. With snapshots, you
        may change the weights as soon as it returns. If Ctrl-C interrupts it, the version may have
        been published all the same.

        Args:
            version: A number from 0 up, above every one that this publisher has published.
            unchanged: Globs of the tensors that are probably the same as in the previous version,
                such as frozen layers. A subscriber compares their digests and fetches those that
                differ, so a wrong hint does no harm.

        Raises:
            ArgumentError: The version is not above the last one, a zero-copy version was not
                retracted, or a finite value would become infinite in `dtype`.
            PlanError: A tensor of the dict has been added, removed or given other storage.
            LimitError: There is not enough memory for a snapshot.
        """
        version = operator.index(version)
        if complaint := self._weights.complaint():
            self.retract()
            raise complaint
        offer, storages = self._weights.read()
        if self._weights.is_read_again and not offer.checked:
            offer.checked = self._native.check(offer.listing.native)
        self._refusals.append(storages.fix())
        try:
            pending = self._native.publish(
                version,
                offer.checked,
                as_globs(unchanged),
                offer.listing.stream(),
                (storages, storages.keep(), offer.listing.tensors),
            )
            Future[None](pending, cancels=True).get()
        except Exception:  # After Ctrl-C the version may be published all the same.
            self._refusals.pop()
            raise
        del self._refusals[: -1 if self._is_zero_copy else None]
        if self._is_zero_copy and offer.counters:
            self._step_watch = offer.counters.watch_optimizers()

    def retract(self) -> None:
        """Withdraws a zero-copy version, so that you can change or free the weights.

        It blocks until the current readers have finished, for at most `max_hold`. With snapshots it
        does nothing.
        """
        Future[None](self._native.retract()).get()
        self._refusals.clear()
        self._step_watch = None

    def close(self) -> None:
        """Stops offering the weights. Reads that are under way fail, and the handle goes stale."""
        Future[None](self._native.close()).get()
        self._refusals.clear()
        self._step_watch = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a Publisher stays in its process; keep it there, and send its .handle")
