"""The checkpoint engine "shardwire" of verl. Importing this module imports verl, and registers it.

An update is a series of buckets, each of which is one version of the trainer ranks' publishers.
Notes go with them: from each rank that it has published a bucket, and from each receiver that it
has read it.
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
    """verl makes one in each trainer rank, and one beside each worker of the rollout."""

    def __init__(self, bucket_size: int, is_master: bool = False) -> None:
        self._bucket_size = bucket_size
        self._open = contextlib.ExitStack()
        self._offered: dict[str, Any] = {}

    def prepare(self) -> _Handles:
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
        def arguments(size: int, peers: list[_Handles]) -> dict[str, list[Any]]:
            return {"rank": list(range(size)), "size": [size] * size, "peers": [peers] * size}

        return (
            arguments(actor_wg_world_size, metadata[actor_wg_world_size:]),
            arguments(rollout_world_size, metadata[:actor_wg_world_size]),
        )

    def init_process_group(self, rank: int, size: int, peers: list[_Handles]) -> None:
        self._rank, self._size, self._peers = rank, size, peers
        self._heard = {one.name: bytearray(_NOTE_BYTES) for one in peers}
        if peers:
            reader = Subscriber([one.notes for one in peers], self._heard, relay=False)
            self._reader = self._open.enter_context(reader)

    def finalize(self) -> None:
        self._open.close()

    async def send_weights(self, weights: Tensors, global_steps: int | None = None) -> None:
        """Returns once every receiver has everything, so the optimizer may then write."""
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
        platform = get_platform()
        device = platform.current_device() if platform.is_available() else "cpu"
        number, is_last = 0, False
        with self._ending_on_failure():
            while not is_last:
                note, *others = self._hear(number)
                if any(one != note for one in others):
                    raise PlanError(
                        "the trainer's ranks were given different tensors; "
                        "give each rank every tensor, in the same order"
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
