"""A checkpoint engine for verl jobs in which the trainer and the rollout have separate GPUs.

Install Shardwire on every node, and set
`actor_rollout_ref.rollout.checkpoint_engine.backend=shardwire`. verl imports this module through
the entry point `verl.plugins`, and the import registers the engine. If `VERL_USE_EXTERNAL_PLUGINS`
turns plug-ins off, also set `checkpoint_engine.custom_backend_module=shardwire.integrations.verl`.
The module is written for verl 0.9.1.

### Settings

- On a Ray cluster with several nodes, each process listens on every address, unless the `listen`
  or `advertise` setting is given, or Shardwire has already started in that process.
- Nodes that do not share a home folder need the same `SHARDWIRE_TOKEN`.
- The `timeout` setting, by default 300 seconds, limits the reading and loading of each bucket.
  Shards that are offered in place make a single bucket, so raise it if a whole update takes longer.

### How the weights travel

verl puts a receiver beside each worker of the rollout. Each receiver streams whole tensors from all
the trainer's ranks, and verl passes them to the inference server. The tensors have the names,
dtypes and values that verl's own engines send. Within a bucket they come in the order of their
names, and tensors with no elements are left out.

A trainer rank offers its weights in one of two ways:

- **In place.** With FSDP2, no LoRA or QAT, and exactly verl 0.9.1, a rank offers its own shards.
  Nothing is gathered, and the rank needs no extra memory. verl's interface passes only gathered
  tensors, so the engine takes the model from the worker that calls it. If a subclass of the worker
  or of the training engine overrides that export, the other way is used.
- **Gathered.** In every other case verl gathers each tensor, and each rank offers a share of its
  rows, one bucket at a time. A bucket holds `update_weights_bucket_megabytes`, or one larger
  tensor. A rank needs extra memory for its share of two buckets, and for the tensor that is being
  gathered.

### Failures

The trainer waits until every receiver has everything. If one worker fails, the update fails in all
of them. A server may then hold a part of the new weights until the next update, as it may with
verl's own engines. No process group is made, so replicas may join and leave between updates.
"""

import contextlib
import inspect
import json
import sys
import uuid
from collections.abc import AsyncIterator, Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple, cast

import torch

from .. import Publisher, PublisherHandle, Subscriber, _runtime, stream
from .._errors import PlanError
from .._weights import is_dtensor
from ._gathered import free, shares_of
from ._interfaces import interface_of

__all__ = ["ShardwireCheckpointEngine"]

# An update is a series of buckets, each of which is one version of the trainer ranks' publishers.
# Small notes go with them: each rank tells the receivers that it has published a bucket, and each
# receiver tells the ranks that it has read it.

_TESTED = "0.9.1"
_RUN = "verl"
"""Every update has new publishers, so the name need not tell one job from another."""
_NOTE_BYTES = 256

with interface_of("verl", _TESTED):
    import ray
    import verl
    from verl.checkpoint_engine import CheckpointEngine, CheckpointEngineRegistry
    from verl.plugin.platform import get_platform

Tensors = Iterable[tuple[str, torch.Tensor]]


class _Handles(NamedTuple):
    name: str
    """That of the one tensor that `notes` offers."""
    notes: PublisherHandle
    buckets: list[PublisherHandle]


class _Bucket(NamedTuple):
    """`shards` are this rank's own. The rest is the same on all ranks."""

    shards: dict[str, Any]
    tensor_count: int
    is_last: bool
    packed_model_type: str | None = None
    """Set if experts are packed as in the trainer's memory, and the receiver is to split them."""


def _fsdp2_engine_of(caller: FrameType) -> Any:
    """The training engine, if the tensors that `caller` passes are just its state, gathered.

    verl hands over the engine only under the name "delta_sharded", which also changes its servers.
    So it is taken from the calling worker, in the release whose export is known to do no more.
    """
    workers = sys.modules.get("verl.workers.engine_workers")
    if workers is None or verl.__version__ != _TESTED:
        return None
    from verl.utils.fsdp_utils import fsdp_version
    from verl.workers.engine import FSDPEngine

    if caller.f_code is not inspect.unwrap(workers.ActorRolloutRefWorker.update_weights).__code__:
        return None
    engine = caller.f_locals["self"].actor.engine
    is_plain = (
        getattr(engine.get_per_tensor_param, "__func__", None) is FSDPEngine.get_per_tensor_param
        and fsdp_version(engine.module) == 2
        and not hasattr(engine.module, "peft_config")
        and not engine._qat_enabled
    )
    return engine if is_plain else None


def _bucket_of_shards(engine: Any, rank: int) -> _Bucket:
    from verl.utils.model import convert_weight_keys

    # With `param_offload`, the copy to the host may still be under way.
    get_platform().synchronize()
    state = convert_weight_keys(engine.module.state_dict(), engine.module)
    own = {name: one for name, one in state.items() if rank == 0 or is_dtensor(one)}
    return _Bucket(own, len(state), True, engine.model_config.hf_config.model_type)


def _buckets_of_gathered(tensors: Tensors, limit: int, rank: int, size: int) -> Iterator[_Bucket]:
    shards: dict[str, Any] = {}
    names: set[str] = set()
    filled = 0
    for share in shares_of(tensors, rank, size):
        if names and (filled + share.whole_bytes > limit or share.name in names):
            yield _Bucket(shards, len(names), False)
            shards, names, filled = {}, set(), 0
        if share.shard:
            shards[share.name] = share.shard
        names.add(share.name)
        filled += share.whole_bytes
    yield _Bucket(shards, len(names), True)


def _with_experts_split(tensors: Tensors, model_type: str | None) -> Tensors:
    if model_type is None:
        return tensors
    with interface_of("verl", _TESTED):
        from verl.workers.engine.fsdp.utils import unfuse_moe_params
    return cast(Tensors, unfuse_moe_params(tensors, model_type))


@CheckpointEngineRegistry.register("shardwire")
class ShardwireCheckpointEngine(CheckpointEngine):  # type: ignore[misc]
    """The checkpoint engine that verl knows as `shardwire`.

    You do not call it yourself. verl makes one in each trainer rank, and one beside each worker of
    the rollout. For each update it calls `prepare`, `build_topology` and `init_process_group`, then
    `send_weights` or `receive_weights`, and then `finalize`.

    Args:
        bucket_size: The most bytes of gathered tensors in one bucket, unless one tensor is larger.
        is_master: Part of verl's interface, and not used.

    Threads:
        Use it from one thread at a time. `send_weights` and `receive_weights` are asynchronous
        because verl's interface is, but they block their event loop while they wait for other
        workers.
    """

    def __init__(self, bucket_size: int, is_master: bool = False) -> None:
        self._bucket_size = bucket_size
        self._open = contextlib.ExitStack()
        self._offered: dict[str, Any] = {}

    def prepare(self) -> _Handles:
        """Makes this worker's publishers for one update, and closes any left by a failed one.

        Returns:
            Their handles, which verl collects for `build_topology`.
        """
        self.finalize()  # verl does not after an update that has failed.
        nodes = ray.nodes() if ray.is_initialized() else []
        _runtime.current(is_for_other_hosts=sum(node["Alive"] for node in nodes) > 1)

        def publisher(weights: Any, **options: Any) -> Publisher:
            return self._open.enter_context(Publisher(weights, run=_RUN, **options))

        name, self._note = f"note {uuid.uuid4()}", bytearray(_NOTE_BYTES)
        # A peer is at most two notes behind.
        self._notes = publisher({name: self._note}, snapshot=True, slots=4)
        # One bucket is filled while the other is read.
        self._buckets = [publisher(lambda: self._offered, snapshot=False) for _ in range(2)]
        return _Handles(name, self._notes.handle, [one.handle for one in self._buckets])

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: list[_Handles]
    ) -> tuple[dict[str, list[Any]], dict[str, list[Any]]]:
        """Tells each worker the handles of all the workers on the other side.

        Args:
            actor_wg_world_size: The number of trainer ranks.
            rollout_world_size: The number of receivers.
            metadata: What `prepare` returned in each worker, the trainer's ranks first.

        Returns:
            The keywords of `init_process_group` for the trainer's ranks, and those for the
            receivers. Each keyword maps to a list with one value for each worker.
        """

        def arguments(size: int, peers: list[_Handles]) -> dict[str, list[Any]]:
            return {"rank": list(range(size)), "size": [size] * size, "peers": [peers] * size}

        return (
            arguments(actor_wg_world_size, metadata[actor_wg_world_size:]),
            arguments(rollout_world_size, metadata[:actor_wg_world_size]),
        )

    def init_process_group(self, rank: int, size: int, peers: list[_Handles]) -> None:
        """Subscribes to the workers of the other side. Despite its name, it makes no process group.

        Args:
            rank: This worker's rank among the trainer's ranks, or among the receivers.
            size: The number of workers on this side.
            peers: What `prepare` returned in each worker of the other side.
        """
        self._rank, self._size, self._peers = rank, size, peers
        self._heard = {one.name: bytearray(_NOTE_BYTES) for one in peers}
        if peers:
            reader = Subscriber([one.notes for one in peers], self._heard, relay=False)
            self._reader = self._open.enter_context(reader)

    def finalize(self) -> None:
        """Closes this update's publishers and subscriber. It may be called more than once."""
        self._open.close()

    async def send_weights(self, weights: Tensors, global_steps: int | None = None) -> None:
        """Offers this trainer rank's weights, and returns once every receiver has everything.

        The optimizer may then write to the weights again.

        Args:
            weights: Pairs of a name and a whole tensor. Every rank must be given the same tensors
                in the same order. They are not read if the rank offers its shards in place.
            global_steps: Part of verl's interface, and not used.

        Raises:
            DeadlineError: A receiver did not read a bucket within the `timeout` setting.
            Error: A receiver has failed or died. The class of the error says how.
        """
        with self._ending_on_failure():
            if engine := _fsdp2_engine_of(sys._getframe(1)):
                buckets: Iterable[_Bucket] = [_bucket_of_shards(engine, self._rank)]
            else:
                buckets = _buckets_of_gathered(weights, self._bucket_size, self._rank, self._size)
            copies: list[Any] = []
            for number, (shards, *note) in enumerate(buckets):
                self._publish(number, shards)
                self._tell(number, note)
                if number > 0:
                    self._retract_when_read(number - 1, copies)
                copies = [] if engine else list(shards.values())
            self._retract_when_read(number, copies)

    async def receive_weights(
        self, global_steps: int | None = None
    ) -> AsyncIterator[tuple[str, torch.Tensor]]:
        """Streams the weights from all the trainer's ranks.

        Args:
            global_steps: Part of verl's interface, and not used.

        Yields:
            Each tensor's name and its whole value, on this worker's current accelerator, or on the
            CPU if it has none.

        Raises:
            PlanError: The trainer's ranks were given different tensors.
            DeadlineError: A bucket did not arrive within the `timeout` setting.
            Error: A trainer rank has failed or died. The class of the error says how.
        """
        platform = get_platform()
        device = platform.current_device() if platform.is_available() else "cpu"
        number, is_last = 0, False
        with self._ending_on_failure():
            while not is_last:
                note, *others = self._hear(number)
                if any(one != note for one in others):
                    raise PlanError(
                        "the trainer's ranks were given different tensors; "
                        "pass the same tensors, in the same order, to send_weights on every rank"
                    )
                _, is_last, model_type = note
                sources = [one.buckets[number % 2] for one in self._peers]
                with stream(sources, number, device=device) as tensors:
                    for one in _with_experts_split(tensors, model_type):
                        yield one
                self._tell(number, None)
                number += 1

    @contextlib.contextmanager
    def _ending_on_failure(self) -> Iterator[None]:
        """So that the peers fail at once, and do not wait for their timeout."""
        try:
            yield
        except BaseException:
            self.finalize()
            raise

    def _publish(self, number: int, shards: dict[str, Any]) -> None:
        self._offered = shards
        try:
            self._buckets[number % 2].publish(number)
        finally:
            self._offered = {}

    def _tell(self, number: int, note: Any) -> None:
        memoryview(self._note)[:] = json.dumps(note).encode().ljust(_NOTE_BYTES)
        self._notes.publish(number)

    def _hear(self, number: int) -> list[Any]:
        """Waits until every peer has told of that bucket."""
        if self._peers:
            self._reader.pull(number).get()
        return [json.loads(one) for one in self._heard.values()]

    def _retract_when_read(self, number: int, copies: list[Any]) -> None:
        self._hear(number)
        self._buckets[number % 2].retract()
        free(copies)
