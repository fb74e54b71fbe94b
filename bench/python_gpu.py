"""PyTorch's CUDA tensors from another process on one GPU, in turns with PyTorch's own copies.

Each case prints one line of JSON. Name cases as arguments to run only those.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
import torch.multiprocessing  # Teaches that pickler to share CUDA tensors.
from comparison.jobs import EMBEDDING, LAYER, Job, reshard

import shardwire as sw

ROUNDS = 9
Figures = dict[str, float]
Work = Callable[[], object]


class Peer(sw.Actor):
    @sw.endpoint
    def run(self, work: Callable[..., Any], *arguments: Any) -> Any:
        return work(self, *arguments)

    @sw.endpoint
    def count(self, tensor: torch.Tensor) -> int:
        return int(tensor.numel())


@contextmanager
def peers(count: int = 1, allocator: str = "backend:native") -> Iterator[Any]:
    with sw.spawn_procs({"n": count}, env={"PYTORCH_CUDA_ALLOC_CONF": allocator}) as procs:
        yield procs.spawn("peer", Peer)


def random(shape: tuple[int, ...], seed: int, dtype: torch.dtype) -> torch.Tensor:
    generator = torch.Generator("cuda").manual_seed(seed)
    return torch.randn(shape, dtype=dtype, device="cuda", generator=generator)


def milliseconds(work: Work) -> float:
    torch.cuda.synchronize()
    started = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - started)


def require(holds: bool) -> None:
    if not holds:
        raise SystemExit("wrong bytes arrived")


def in_turns(
    ours: Work,
    theirs: Work,
    targets: list[torch.Tensor],
    before: Work = lambda: None,
    rounds: int = ROUNDS,
) -> Figures:
    """Both fill `targets`, which are cleared before each and compared after both."""
    times = []
    for _ in range(rounds + 1):
        torch._foreach_zero_(targets)
        peer = milliseconds(theirs)
        wanted = [one.clone() for one in targets]
        torch._foreach_zero_(targets)
        before()
        times.append((milliseconds(ours), peer))
        require(all(map(torch.equal, targets, wanted)))
    own, peer = map(statistics.median, zip(*times[1:], strict=True))
    return {"first_ms": times[0][0], "ms": own, "pytorch_ms": peer, "speed": peer / own}


def expose(peer: Any, shape: tuple[int, ...]) -> sw.Handle:
    peer.buffer = sw.Buffer(random(shape, 0, torch.bfloat16))
    handle: sw.Handle = peer.buffer.handle
    return handle


def read(shape: tuple[int, ...], index: Any, allocator: str = "backend:native") -> Figures:
    source = random(shape, 0, torch.bfloat16)[index]
    target = torch.empty(source.shape, dtype=source.dtype, device="cuda")
    with peers(allocator=allocator) as mesh:
        handle = mesh.run.call_one(expose, shape).get()[index]
        return in_turns(
            lambda: handle.read_into(target).get(), lambda: target.copy_(source), [target]
        )


def shards_of(job: Job, rank: int, dtype: torch.dtype) -> dict[str, sw.LocalShard]:
    return {
        str(index): sw.LocalShard(
            random(one.shape, job.ranks * index + rank, dtype), one.whole, one.offset
        )
        for index, one in enumerate(job.shards[rank])
    }


def offer(peer: Any, job: Job, snapshot: bool) -> tuple[sw.PublisherHandle, bytes]:
    """The shards for both systems. The bytes hold PyTorch's CUDA IPC handles."""
    dtype = torch.float32 if job.is_narrowed else torch.bfloat16
    peer.shards = shards_of(job, sw.current_rank(), dtype)
    peer.publisher = sw.Publisher(peer.shards, snapshot=snapshot)
    torch.cuda.synchronize()
    tensors = [one.tensor for one in peer.shards.values()]
    return peer.publisher.handle, bytes(ForkingPickler.dumps(tensors))


def publish(peer: Any, version: int) -> None:
    peer.publisher.retract()
    peer.publisher.publish(version)


def pull(job: Job, snapshot: bool = False) -> Figures:
    """The first reader's part of a job, beside `_foreach_copy_` from PyTorch's own IPC tensors."""
    shards = shards_of(job, 2, torch.bfloat16)
    targets = [one.tensor for one in shards.values()]
    with peers(2) as mesh:
        handles, shared = zip(*mesh.run.call(offer, job, snapshot).get(), strict=True)
        mapped = [ForkingPickler.loads(one) for one in shared]
        pieces = [one for one in job.pieces if one.reader == 2]
        here = [targets[one.tensor][one.here] for one in pieces]
        there = [mapped[one.source][one.tensor][one.there] for one in pieces]
        versions = iter(range(1, ROUNDS + 2))
        with sw.Subscriber(handles, shards) as subscriber:
            return in_turns(
                lambda: subscriber.pull().get(),
                lambda: torch._foreach_copy_(here, there),
                targets,
                lambda: mesh.run.call(publish, next(versions)).get(),
            )


def messages() -> Figures:
    """1,000 calls with a tensor of 4 KiB, on the GPU and on the host in turns."""
    with peers() as mesh:

        def send(tensor: torch.Tensor) -> float:
            calls = (mesh.count.call_one(tensor).get() for _ in range(100))
            return milliseconds(lambda: require(set(calls) == {1024})) / 100

        both = [torch.ones(1024, device="cuda"), torch.ones(1024)]
        times = [[send(one) for one in both] for _ in range(11)]
    on_gpu, on_host = map(statistics.median, zip(*times[1:], strict=True))
    return {"ms": on_gpu, "host_tensor_ms": on_host}


MODEL = EMBEDDING + 28 * LAYER
CASES: dict[str, Callable[[], Figures]] = {
    "dense": lambda: read((1 << 30,), ...),
    "columns": lambda: read((1 << 19, 2048), (slice(None), slice(1024))),
    "expandable": lambda: read((8 << 30,), ..., "expandable_segments:True"),
    "reference": lambda: pull(reshard("reference", MODEL)),
    "snapshot": lambda: pull(reshard("reference", MODEL), snapshot=True),
    "narrowed": lambda: pull(reshard("narrowed", MODEL, is_narrowed=True)),
    "large": lambda: pull(reshard("large", [((1 << 14, 1 << 14), 0)] * 32)),
    "large_narrowed": lambda: pull(reshard("large", [((1 << 14, 1 << 14), 0)] * 16, True)),
    "small": lambda: pull(reshard("small", [((4, 1024), 0)] * 10_000)),
    "messages": messages,
}

if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU; install its build for CUDA, and check `nvidia-smi`")
    for name in sys.argv[1:] or CASES:
        figures = {key: round(value, 3) for key, value in CASES[name]().items()}
        print(json.dumps({"case": name, **figures}), flush=True)
        torch.cuda.empty_cache()
