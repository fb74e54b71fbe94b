"""Trains EmbeddingBag tables on three ranks, and reshards them and Adam's state every few steps.

Each loss is printed beside that of a run that never reshards, to show that training is unaffected.

    python examples/embedding_tables.py [--steps N] [--every N]
"""

import argparse
import random
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

import torch
import torch.distributed as dist
from torch import nn

import shardwire as sw

RANKS, BATCH, BAG, PREFETCH = 3, 64, 4, 2
STATES = ["exp_avg", "exp_avg_sq"]
TABLES = {
    "users": sw.Table(rows=90, columns=16, states=STATES),
    "items": sw.Table(rows=60, columns=24, states=STATES),
    "places": sw.Table(rows=20, columns=8, states=STATES),
}
# A rank's memory budget in bytes: one F32 copy of every table and its two states. It is tight on
# purpose, so that a reshard has to move some old shards to host memory to make room.
BUDGET = sum(3 * 4 * table.rows * table.columns for table in TABLES.values())

# For each local shard: the rows to look up, and a mask that is 0 for those that it does not hold.
Routed = list[tuple[torch.Tensor, torch.Tensor]]


def draw_plan(step: int) -> dict[str, sw.Sharding]:
    """Draws a random sharding. The step is the seed, so all ranks agree without communicating."""
    dice, plan = random.Random(step), {}
    for name, table in TABLES.items():
        a, b, c = dice.sample(range(RANKS), RANKS)
        rows, columns = dice.randrange(1, table.rows), dice.randrange(1, table.columns)
        kinds = [
            sw.Sharding.table_wise(a),
            sw.Sharding.row_wise([a, b], [rows, table.rows - rows]),
            sw.Sharding.column_wise([a, b], [columns, table.columns - columns]),
            sw.Sharding.grid([[a, b], [c, a]]),
            sw.Sharding.replicated([a, b, c]),
        ]
        plan[name] = dice.choice(kinds)
    return plan


def draw_batch(step: int) -> dict[str, torch.Tensor]:
    dice = torch.Generator().manual_seed(step)
    return {
        name: torch.randint(table.rows, (BATCH, BAG), generator=dice)
        for name, table in TABLES.items()
    }


class Trainer(sw.Actor):
    def __init__(self) -> None:
        torch.set_num_threads(1)
        if not dist.is_initialized():
            dist.init_process_group("gloo")
        torch.manual_seed(0)
        self.head = nn.Linear(sum(table.columns for table in TABLES.values()), 1)
        self.head_optimizer = torch.optim.Adam(self.head.parameters(), lr=0.03)
        self.steps = 0
        self.loader = ThreadPoolExecutor(1)
        self.prefetched: deque[Future[Routed]] = deque()
        self.tables = sw.Tables(
            TABLES,
            draw_plan(0),
            rank=sw.current_rank(),
            budget=BUDGET,
            drain=self.drain,
            rebuild=self.rebuild,
        )
        for name, table in TABLES.items():
            whole = torch.randn(table.rows, table.columns) / 10
            for shard in self.tables.shards(name):
                (row, column), (rows, columns) = shard.offset, shard.weights.shape
                shard.weights.copy_(whole[row : row + rows, column : column + columns])
        self.rebuild([])

    def drain(self, _changing: list[str]) -> None:
        """Runs before a reshard, and drops the batches and modules that use the old shards."""
        while self.prefetched:
            self.prefetched.pop().result()
        del self.shards, self.bags, self.optimizers

    def rebuild(self, _changing: list[str]) -> None:
        """Runs after a reshard, and builds modules and optimizers on the new shards."""
        self.shards = self.tables.shards()
        self.bags, self.optimizers = [], []
        for shard in self.shards:
            bag = nn.EmbeddingBag.from_pretrained(shard.weights, freeze=False, mode="sum")
            optimizer = torch.optim.Adam(bag.parameters(), lr=0.03)
            optimizer.state[bag.weight] = {"step": torch.tensor(float(self.steps)), **shard.states}
            self.bags.append(bag)
            self.optimizers.append(optimizer)
        self.replicas = {
            name: sum(tuple(one.offset) == (0, 0) for one in placed)
            for name, placed in self.tables.status()["plan"].items()
        }

    def route(self, step: int) -> Routed:
        batch, routed = draw_batch(step), []
        for shard in self.shards:
            rows = batch[shard.table] - shard.offset[0]
            is_here = (rows >= 0) & (rows < len(shard.weights))
            routed.append((rows * is_here, is_here.float()))
        return routed

    @sw.endpoint
    def handle(self) -> bytes:
        return self.tables.handle

    @sw.endpoint
    def connect(self, handles: list[bytes]) -> None:
        self.tables.connect(handles)

    @sw.endpoint
    def reshard(self) -> int:
        return int(self.tables.reshard(draw_plan(self.steps))["moved_bytes"])

    @sw.endpoint
    def step(self) -> float:
        while len(self.prefetched) <= PREFETCH:
            ahead = self.steps + len(self.prefetched)
            self.prefetched.append(self.loader.submit(self.route, ahead))
        lookups = [
            bag(rows, per_sample_weights=weights)
            for bag, (rows, weights) in zip(
                self.bags, self.prefetched.popleft().result(), strict=True
            )
        ]
        pooled = {name: torch.zeros(BATCH, table.columns) for name, table in TABLES.items()}
        columns = [
            slice(one.offset[1], one.offset[1] + one.weights.shape[1]) for one in self.shards
        ]
        for shard, own, lookup in zip(self.shards, columns, lookups, strict=True):
            pooled[shard.table][:, own] += lookup.detach() / self.replicas[shard.table]
        for one in pooled.values():
            dist.all_reduce(one)
            one.requires_grad_()
        target = sum((rows % 3 - 1).sum(1) for rows in draw_batch(self.steps).values()) / BAG
        loss = nn.functional.mse_loss(self.head(torch.cat([*pooled.values()], 1))[:, 0], target)
        loss.backward()
        for shard, own, lookup in zip(self.shards, columns, lookups, strict=True):
            lookup.backward(pooled[shard.table].grad[:, own])
        for optimizer in [self.head_optimizer, *self.optimizers]:
            optimizer.step()
            optimizer.zero_grad()
        self.steps += 1
        return float(loss.detach())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--every", type=int, default=3)
    options = parser.parse_args()
    if options.steps < 1 or options.every < 1:
        parser.error("--steps and --every must be at least 1")
    with sw.spawn_procs({"ranks": RANKS}) as procs:
        runs = []
        for name in ["resharded", "fixed"]:
            runs.append(procs.spawn(name, Trainer))
            runs[-1].connect.call(runs[-1].handle.call().get()).get()
        for step in range(1, options.steps + 1):
            resharded, fixed = (run.step.call().get()[0] for run in runs)
            print(f"step {step}: loss {resharded:.6f}, and {fixed:.6f} with no resharding")
            if step % options.every == 0:
                print(f"resharded: {sum(runs[0].reshard.call().get())} bytes moved")


if __name__ == "__main__":
    main()
