"""A state dict put by one process and got by another, in turns with TorchStore and Ray's store."""

import argparse
import asyncio
import json
import logging
import os
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib.metadata import distribution, version
from typing import Any

import torch
from comparison.contestants import THREADS
from comparison.exiting import end_process
from comparison.jobs import EMBEDDING, LAYER

import shardwire as sw

KEY = "model"
WARM_UPS = 3

Shapes = list[tuple[int, int]]
Round = Callable[[int], tuple[float, float]]  # Gives the seconds of a round's put and get.


def bytes_of(shapes: Shapes) -> int:
    return sum(2 * rows * columns for rows, columns in shapes)


class Model:
    """Ordinary tensors, whose words count up from a start that differs by matrix and round."""

    def __init__(self, shapes: Shapes) -> None:
        torch.set_num_threads(THREADS)
        self.tensors = {
            f"matrix{index}": torch.empty(shape, dtype=torch.bfloat16)
            for index, shape in enumerate(shapes)
        }

    def pieces(self, number: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Gives each piece of the tensors with what it holds in round `number`."""
        for index, tensor in enumerate(self.tensors.values()):
            start = (number * len(self.tensors) + index) * 2654435761 % 2**30
            for words in tensor.view(torch.int32).view(-1).split(2**18):
                yield words, torch.arange(start, start + len(words), dtype=torch.int32)
                start += len(words)

    @contextmanager
    def putting(self, number: int) -> Iterator[dict[str, torch.Tensor]]:
        for words, wanted in self.pieces(number):
            words.copy_(wanted)
        started = time.perf_counter()
        yield self.tensors
        self.seconds = time.perf_counter() - started

    @contextmanager
    def getting(self, number: int) -> Iterator[dict[str, torch.Tensor]]:
        for tensor in self.tensors.values():
            tensor.view(torch.int32).fill_(-1)
        started = time.perf_counter()
        yield self.tensors
        self.seconds = time.perf_counter() - started
        if not all(torch.equal(words, wanted) for words, wanted in self.pieces(number)):
            raise ValueError(f"wrong bytes arrived in round {number}")


class ShardwireClient(sw.Actor):
    def __init__(self, shapes: Shapes, store: Any) -> None:
        self.model, self.store = Model(shapes), store

    @sw.endpoint
    def put(self, number: int) -> float:
        with self.model.putting(number) as tensors:
            self.store.put_state_dict(KEY, tensors).get()
        return self.model.seconds

    @sw.endpoint
    def get(self, number: int) -> float:
        with self.model.getting(number) as tensors:
            self.store.get_state_dict(KEY, into=tensors).get()
        return self.model.seconds


class RayClient:
    """One object of numpy views: put copies it once, and get maps it and copies it once."""

    def __init__(self, shapes: Shapes) -> None:
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        self.model = Model(shapes)
        self.held: list[Any] = []  # Ray passes a ref in a list on without fetching it.

    def put(self, number: int) -> tuple[float, list[Any]]:
        import ray

        self.held = []  # Released ahead of the clock, so that the put finds its pages free.
        with self.model.putting(number) as tensors:
            views = {name: one.view(torch.int16).numpy() for name, one in tensors.items()}
            self.held = [ray.put(views)]
        return self.model.seconds, self.held

    def get(self, number: int, held: list[Any]) -> float:
        import ray

        with self.model.getting(number) as tensors:
            for name, view in ray.get(held[0]).items():
                tensors[name].copy_(torch.from_numpy(view).view(torch.bfloat16))
        return self.model.seconds


def round_of(clients: Any) -> Round:
    put, get = clients.slice(ranks=0).put, clients.slice(ranks=1).get
    return lambda number: (put.call_one(number).get(), get.call_one(number).get())


@contextmanager
def with_shardwire(shapes: Shapes, about: dict[str, object]) -> Iterator[Round]:
    about["version"] = sw.__version__
    with sw.spawn_procs({"ranks": 3}, env={"SHARDWIRE_COPY_THREADS": str(THREADS)}) as procs:
        # An overwrite needs room for two copies.
        store = sw.Store.create(procs.slice(ranks=0), capacity=2 * bytes_of(shapes) + 2**26)
        clients = procs.slice(ranks=slice(1, 3)).spawn("client", ShardwireClient, shapes, store)
        yield round_of(clients)


@contextmanager
def with_ray(shapes: Shapes, about: dict[str, object]) -> Iterator[Round]:
    about["version"] = version("ray")
    import ray

    def run(number: int) -> tuple[float, float]:
        seconds, held = ray.get(producer.put.remote(number))
        return seconds, ray.get(consumer.get.remote(number, held))

    # Room for two copies in /dev/shm, whose pages are made at the start and never spilled.
    os.environ["RAY_preallocate_plasma_memory"] = "1"  # noqa: SIM112
    ray.init(
        address="local",
        include_dashboard=False,
        object_store_memory=2 * bytes_of(shapes) + 2**26,
        _node_ip_address="127.0.0.1",
        _system_config={"automatic_object_spilling_enabled": False},
    )
    try:
        producer, consumer = (ray.remote(RayClient).remote(shapes) for _ in range(2))
        yield run
    finally:
        ray.shutdown()


@contextmanager
def with_torchstore(shapes: Shapes, about: dict[str, object]) -> Iterator[Round]:
    about.update(version=version("torchstore"), torchmonarch=version("torchmonarch"))
    origin = json.loads(distribution("torchstore").read_text("direct_url.json") or "{}")
    about["commit"] = origin.get("vcs_info", {}).get("commit_id")
    import monarch.actor
    import torchstore
    from torchstore.transport import TransportType

    def start(self: Model) -> None:
        Model.__init__(self, shapes)
        os.environ["RANK"] = "0"  # Picks the volume.
        logging.disable(logging.INFO)  # It would log each step inside the timed calls.

    async def put(self: Model, number: int) -> float:
        with self.putting(number) as tensors:
            await torchstore.put_state_dict(tensors, KEY)
        return self.seconds

    async def get(self: Model, number: int) -> float:
        with self.getting(number) as tensors:
            await torchstore.get_state_dict(KEY, tensors)
        return self.seconds

    endpoints = {one.__name__: monarch.actor.endpoint(one) for one in (put, get)}
    client = type(
        "TorchStoreClient", (Model, monarch.actor.Actor), {"__init__": start, **endpoints}
    )
    # By default a failed process ends this one too, and the report with it.
    monarch.actor.unhandled_fault_hook = lambda fault: print(fault, file=sys.stderr)
    procs = monarch.actor.this_host().spawn_procs(per_host={"ranks": 3})
    try:
        # Its best on one host: the state dict calls batch all tensors, a put overwrites the key's
        # shared memory in place, a get copies from there, and both keep their mappings.
        strategy = torchstore.LocalRankStrategy(default_transport_type=TransportType.SharedMemory)
        asyncio.run(torchstore.initialize(1, strategy, mesh=procs.slice(ranks=slice(0, 1))))
        yield round_of(procs.slice(ranks=slice(1, 3)).spawn("client", client))
    finally:
        procs.stop().get()


SYSTEMS: dict[str, Callable[[Shapes, dict[str, object]], AbstractContextManager[Round]]] = {
    "shardwire": with_shardwire,
    "torchstore": with_torchstore,
    "ray": with_ray,
}


def measure(
    shapes: Shapes, repeat: int, systems: dict[str, dict[str, object]]
) -> dict[str, tuple[float, float]]:
    """Gives the median seconds of put and get. A peer that fails gets an `error` instead."""
    runs: dict[str, Round] = {}
    seconds: dict[str, list[tuple[float, float]]] = {name: [] for name in systems}
    with ExitStack() as stack:
        for number in range(WARM_UPS + repeat):
            for name in list(seconds):
                try:
                    if name not in runs:
                        runs[name] = stack.enter_context(SYSTEMS[name](shapes, systems[name]))
                    seconds[name].append(runs[name](number))
                except Exception as error:
                    if name == "shardwire":
                        raise
                    systems[name]["error"] = f"{type(error).__name__}: {error}"
                    del seconds[name]
    return {
        name: (
            statistics.median(put for put, _ in rounds[WARM_UPS:]),
            statistics.median(get for _, get in rounds[WARM_UPS:]),
        )
        for name, rounds in seconds.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--layers", type=int, default=28)
    parser.add_argument("--repeat", type=int, default=7)
    parser.add_argument("--systems", nargs="+", choices=list(SYSTEMS), default=list(SYSTEMS))
    options = parser.parse_args()
    if options.repeat < 1 or options.layers < 0:
        parser.error("--repeat must be at least 1, and --layers at least 0")
    shapes = [shape for shape, _ in EMBEDDING + LAYER * options.layers]
    gigabytes = bytes_of(shapes) / 1e9
    os.environ["OMP_NUM_THREADS"] = str(THREADS)
    systems: dict[str, dict[str, object]] = {name: {} for name in options.systems}
    with open(os.dup(1), "w") as output:
        os.dup2(2, 1)  # The peers log to standard output, also as they exit.
        medians = measure(shapes, options.repeat, systems)
        for name, (put, get) in medians.items():
            systems[name].update(put_gb_s=gigabytes / put, get_gb_s=gigabytes / get)
        report = {"torch": torch.__version__, "gigabytes": gigabytes, "threads": THREADS, **systems}
        own = medians.pop("shardwire", None)
        if own and medians:
            report["speedup"] = min(map(sum, medians.values())) / sum(own)
            report["put_speedup"] = min(put for put, _ in medians.values()) / own[0]
            report["get_speedup"] = min(get for _, get in medians.values()) / own[1]
        print(json.dumps(report), file=output)


if __name__ == "__main__":
    main()
    end_process()
