"""Ranks that reshard tables by random plans, and make new tables when one of them is replaced."""

import itertools
import random

import numpy as np

import shardwire as sw

from .stamps import places

SHAPES = {"users": (3000, 64), "items": (500, 16)}
TABLES = {name: sw.Table(rows, columns, states=["m"]) for name, (rows, columns) in SHAPES.items()}
ALL_BYTES = sum(2 * 4 * rows * columns for rows, columns in SHAPES.values())


def random_plan(dice, ranks, step):
    """Nearby steps never have the same plan, which would count as a retry."""
    cuts = [sw.Sharding.row_wise, sw.Sharding.column_wise, sw.Sharding.replicated]
    rows = SHAPES["items"][0]
    top = 1 + step % (rows - 1)
    return {
        "users": dice.choice(cuts)(dice.sample(range(ranks), dice.randint(1, ranks))),
        "items": sw.Sharding.row_wise(dice.sample(range(ranks), 2), [top, rows - top]),
    }


def values_at(shard, step):
    (row, column), (rows, columns) = shard.offset, shard.weights.shape
    return places(SHAPES[shard.table])[row : row + rows, column : column + columns] + step


def train(tables, step):
    for shard in tables.shards():
        shard.weights[:] = values_at(shard, step)
        shard.states["m"][:] = -shard.weights


def report(line, tables, rank, step, **facts):
    plan, shards = tables.status()["plan"], tables.shards()
    held = sorted((one.table, one.offset, one.weights.shape) for one in shards)
    planned = [(name, *one[1:]) for name in plan for one in plan[name] if one[0] == rank]
    is_exact = held == sorted(planned) and all(
        np.array_equal(one.weights, values_at(one, step))
        and np.array_equal(one.states["m"], -one.weights)
        for one in shards
    )
    line.tell("settled", step=step, plan=repr(sorted(plan.items())), is_exact=is_exact, **facts)


def work_with(line, rank, group, is_current):
    dice = random.Random(str(group))
    first = random_plan(dice, len(group), -1)
    with sw.Tables(TABLES, first, rank=rank, budget=ALL_BYTES) as tables:
        line.post(f"tables/{rank}", group=group, handle=tables.handle.hex())
        while [one["group"] for one in line.look("tables/").values()] != [group] * len(group):
            line.rest()
            if not is_current():
                return
        posted = list(line.look("tables/").values())
        if any(one["group"] != group for one in posted):
            return
        tables.connect([bytes.fromhex(one["handle"]) for one in posted])
        for step in itertools.count():
            train(tables, step)
            timeout = line.timeout(dice)
            with line.operation("reshard", group, timeout) as findings:
                tables.reshard(random_plan(dice, len(group), step), timeout)
            is_in_doubt = findings["outcome"] == "InDoubtError"
            while is_in_doubt and is_current():
                with line.operation("settle", group, line.patience):
                    tables.settle(timeout=line.patience)
                    is_in_doubt = False
                line.rest()
            if not is_in_doubt:
                report(line, tables, rank, step, group=group)
            line.rest()
            line.rest()
            if not is_current():
                return


def table_rank(line, rank):
    def lives():
        return line.ask("lives", role="table_rank")

    while True:
        group = lives()
        work_with(line, rank, group, lambda group=group: lives() == group)
