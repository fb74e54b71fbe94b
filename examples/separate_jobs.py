"""Syncs weights from a trainer to generators that run as separate torchrun jobs.

    torchrun --nnodes=2 --nproc-per-node=2 ... separate_jobs.py trainer
    torchrun --standalone --nproc-per-node=2 separate_jobs.py generator HOST:PORT

HOST:PORT is the trainer's MASTER_ADDR and MASTER_PORT. The trainer shards a matrix by rows, and
each generator by columns. A generator may start, die and restart at any time.
config/jobs/kubernetes-weight-sync.yaml runs both.
"""

import argparse
import itertools
import os
import time

import torch
import torch.distributed as dist

import shardwire as sw

ROWS, COLUMNS = 1024, 512


def own_device() -> torch.device:
    has_gpu = torch.cuda.is_available()
    return torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_gpu else "cpu")


def own_range(size: int) -> range:
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return range(size * rank // ranks, size * (rank + 1) // ranks)


def train(arguments: argparse.Namespace) -> None:
    dist.init_process_group("gloo")
    rows = own_range(ROWS)
    shard = torch.arange(rows.start * COLUMNS, rows.stop * COLUMNS, device=own_device())
    shard = shard.reshape(len(rows), COLUMNS).float()
    weights = {"w": sw.LocalShard(shard, (ROWS, COLUMNS), (rows.start, 0))}
    with sw.Publisher(weights, snapshot=True) as publisher:
        # Generators need every rank's handle. They can find torchrun's TCPStore, so put it there.
        store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        store.set("publishers", str(dist.get_world_size()))
        store.set(f"publisher-{dist.get_rank()}", publisher.handle.to_bytes().hex())
        for step in itertools.islice(itertools.count(1), arguments.steps):
            shard += 1  # Stands for an optimizer's step.
            publisher.publish(step)
            time.sleep(1)
            dist.barrier()
    dist.destroy_process_group()


def generate(arguments: argparse.Namespace) -> None:
    host, _, port = arguments.trainer.rpartition(":")
    store = dist.TCPStore(host, int(port))
    texts = [store.get(f"publisher-{rank}") for rank in range(int(store.get("publishers")))]
    handles = [sw.PublisherHandle.from_bytes(bytes.fromhex(text.decode())) for text in texts]
    columns = own_range(COLUMNS)
    shard = torch.zeros(ROWS, len(columns), device=own_device())
    weights = {"w": sw.LocalShard(shard, (ROWS, COLUMNS), (0, columns.start))}
    with sw.Subscriber(handles, weights) as subscriber:
        for _ in itertools.islice(itertools.count(), arguments.steps):
            try:
                subscriber.available(newer_than=subscriber.version).get()
                version = subscriber.pull().get()
            except sw.PeerLostError as failure:
                print(f"the trainer has gone: {failure}", flush=True)
                return
            paths = "+".join(sorted(subscriber.last_pull["bytes_by_transport"]))
            line = f"version {version} by {paths}: columns {columns.start}:{columns.stop}"
            print(f"{line} sum to {shard.double().sum():.0f}\n", end="", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, help="how many versions; by default without end")
    roles = parser.add_subparsers(required=True)
    roles.add_parser("trainer").set_defaults(run=train)
    generator = roles.add_parser("generator")
    generator.add_argument("trainer", metavar="HOST:PORT")
    generator.set_defaults(run=generate)
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
