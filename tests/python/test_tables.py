"""Embedding tables, with each rank in a process of its own."""

import asyncio
import os
import signal

import pytest
import torch
from harness import wait_until

import shardwire as sw
from shardwire import Sharding

TABLES = {
    "a": sw.Table(40, 12, states=["m"]),
    "b": sw.Table(30, 8, torch.float64, row_states=["sum"]),
}
FIRST = {"a": Sharding.row_wise([0, 1], [15, 25]), "b": Sharding.table_wise(1)}
SECOND = {"a": Sharding.column_wise([1, 0]), "b": Sharding.grid([[0, 1], [1, 0]])}


def contents(shard, table):
    """Each tensor of a shard, with what it should hold."""
    (row, column), (rows, columns) = shard.offset, shard.weights.shape
    whole = torch.arange(table.rows * table.columns).view(table.rows, -1)
    own = whole[row : row + rows, column : column + columns]
    yield shard.weights, own
    for state in shard.states.values():
        yield state, -own if state.dim() == 2 else torch.arange(row, row + rows)


class Rank(sw.Actor):
    def __init__(self, tables, plan, **options):
        self.described, self.on_drain = tables, lambda: None
        self.tables = sw.Tables(
            tables, plan, rank=sw.current_rank(), drain=lambda _: self.on_drain(), **options
        )
        for tensor, wanted in self.tensors():
            assert not tensor.any()
            tensor.copy_(wanted)

    def tensors(self):
        shards = self.tables.shards()
        return [pair for one in shards for pair in contents(one, self.described[one.table])]

    @sw.endpoint
    def run(self, work):
        return work(self)

    @sw.endpoint
    def reshard(self, plan, timeout=None):
        try:
            return self.tables.reshard(plan, timeout)
        except (sw.Error, TypeError) as failure:
            return type(failure), str(failure), repr(failure.__cause__)

    @sw.endpoint
    def held(self):
        assert all((tensor == wanted).all() for tensor, wanted in self.tensors())
        return [(one.table, *one.offset, *one.weights.shape) for one in self.tables.shards()]


@pytest.fixture
def start(procs, spawn):
    def make(tables=TABLES, plan=FIRST, on=procs, **options):
        ranks = spawn(Rank, tables, plan, on=on, **options)
        handles = ranks.run.call(lambda self: self.tables.handle).get()
        ranks.run.call(lambda self: self.tables.connect(handles)).get()
        return ranks

    return make


def set_drain(ranks, hook):
    ranks.run.call(lambda self: setattr(self, "on_drain", hook)).get()


def test_weights_and_state_follow_the_plan(start):
    ranks = start(budget=4440)
    reports = ranks.reshard.call(SECOND).get()
    assert ranks.held.call().get() == [
        [("a", 0, 6, 40, 6), ("b", 0, 0, 15, 4), ("b", 15, 4, 15, 4)],
        [("a", 0, 0, 40, 6), ("b", 0, 4, 15, 4), ("b", 15, 0, 15, 4)],
        [],
        [],
    ]
    assert reports[1]["moved_bytes"] == 15 * 6 * 8 and reports[1]["offloaded_bytes"] > 0
    assert max(one["peak_device_bytes"] for one in reports) <= 4440
    ranks.reshard.call({"b": Sharding.replicated([2, 3])}).get()
    assert ranks.held.call().get()[2:] == [[("b", 0, 0, 30, 8)]] * 2


def test_ranks_of_different_runs_may_share_tables(start):
    ranks = start()
    ranks.run.call(lambda _: os.environ.update(SHARDWIRE_RUN=str(sw.current_rank()))).get()
    try:
        ranks.reshard.call({"a": Sharding.table_wise(2)}).get()
    finally:
        ranks.run.call(lambda _: os.environ.pop("SHARDWIRE_RUN")).get()
    assert ranks.held.call().get()[2] == [("a", 0, 0, 40, 12)]


def test_one_ranks_mistake_fails_all_and_loses_nothing(start):
    ranks = start(budget=4440)
    before = ranks.held.call().get()
    plans = [SECOND, SECOND, SECOND, {"a": "row_wise"}]
    pending = [
        ranks.flatten("ranks").slice(ranks=rank).reshard.call_one(plan)
        for rank, plan in enumerate(plans)
    ]
    assert [one.get()[0] for one in pending] == [sw.ArgumentError] * 3 + [TypeError]
    huge = ranks.slice(dp=1).reshard.call({"b": Sharding.table_wise(2**64)})
    assert sw.DeadlineError not in [
        one[0] for one in ranks.slice(dp=0).reshard.call(SECOND, 20).get()
    ]
    huge.get()
    set_drain(ranks.slice(dp=1, tp=1), lambda: 1 / 0)
    outcomes = ranks.reshard.call(SECOND).get()
    assert all("rank 3: the drain hook failed" in text for _, text, _ in outcomes)
    assert "ZeroDivisionError" in outcomes[3][2]
    assert ranks.held.call().get() == before


def test_a_frozen_rank_leaves_the_others_in_doubt_until_it_votes(procs, start, tmp_path):
    ranks, pid = start(), procs.states()[3]["pid"]
    others, frozen = ranks.flatten("ranks").slice(ranks=slice(0, 3)), ranks.slice(dp=1, tp=1)
    go = tmp_path / "go"
    set_drain(frozen, lambda: wait_until(go.exists))  # So that it cannot vote before it freezes.

    def freeze_once_all_agree():
        if sw.current_rank() == 0:
            wait_until(lambda: len(list(tmp_path.iterdir())) == 2)
            os.kill(pid, signal.SIGSTOP)
        else:
            (tmp_path / str(sw.current_rank())).touch()

    set_drain(others, freeze_once_all_agree)
    late = frozen.reshard.call_one(SECOND)
    try:
        assert {one[0] for one in others.reshard.call(SECOND, 3).get()} == {sw.InDoubtError}
    finally:
        os.kill(pid, signal.SIGCONT)
        go.touch()
    assert late.get()["changed_tables"] == ["a", "b"]
    assert others.run.call(lambda self: self.tables.settle()).get() == [True] * 3
    assert ranks.held.call().get()[0][0] == ("a", 0, 6, 40, 6)


def test_a_rank_that_dies_in_a_reshard_loses_only_its_own_shards(procs, start):
    ranks = start(budget=4440)
    before = ranks.held.call().get()
    set_drain(ranks.slice(dp=0, tp=1), lambda: os.kill(os.getpid(), signal.SIGKILL))
    try:
        with pytest.raises(sw.PeerLostError) as caught:
            ranks.reshard.call(SECOND).get()
        kind, text, _ = caught.value.results[0]
        assert kind is sw.PeerLostError and "lost with rank 1" in text
        first = ranks.slice(dp=0, tp=0)
        assert first.held.call_one().get() == before[0]
        assert first.run.call_one(lambda self: self.tables.status()["lost_shards"]).get() == {
            "a": [(1, (15, 0), (25, 12))],
            "b": [(1, (0, 0), (30, 8))],
        }
    finally:
        procs.slice(dp=0, tp=1).respawn()


@pytest.mark.old_torch
def test_torchrecs_own_plans_are_followed(start):
    from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
    from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology
    from torchrec.distributed.planner.types import ParameterConstraints

    kinds = ["table_wise", "row_wise", "column_wise", "table_row_wise", "grid_shard"]
    kinds += ["table_column_wise", "data_parallel"]
    rows = {f"t{i}": 3 if i == 0 else 101 + i for i in range(len(kinds))}
    configs = [
        EmbeddingBagConfig(name=name, num_embeddings=n, embedding_dim=256, feature_names=[name])
        for name, n in rows.items()
    ]
    module = torch.nn.Sequential(EmbeddingBagCollection(configs, device=torch.device("meta")))

    def plan(turn):
        constraints = {
            name: ParameterConstraints(sharding_types=[kinds[(i + turn) % len(kinds)]])
            for i, name in enumerate(rows)
        }
        # It needs no GPU to plan for one, and plans rows for nothing else.
        topology = Topology(world_size=4, local_world_size=2, compute_device="cuda")
        planner = EmbeddingShardingPlanner(topology, constraints=constraints)
        return planner.plan(module, [EmbeddingBagCollectionSharder()])

    tables = {name: sw.Table(n, 256, row_states=["sum"]) for name, n in rows.items()}
    ranks = start(tables, sw.plan_from_torchrec(plan(0)))
    for turn in [1, 2, 5]:
        theirs, wanted = plan(turn), [[], [], [], []]
        ranks.reshard.call(sw.plan_from_torchrec(theirs)).get()
        for name, how in theirs.get_plan_for_module("0").items():
            for rank in range(4) if how.sharding_spec is None else []:
                wanted[rank].append((name, 0, 0, rows[name], 256))
            for one in how.sharding_spec.shards if how.sharding_spec else []:
                if 0 not in one.shard_sizes:
                    wanted[one.placement.rank()].append(
                        (name, *one.shard_offsets, *one.shard_sizes)
                    )
        assert ranks.held.call().get() == [sorted(one) for one in wanted]


@pytest.mark.parametrize(
    "arguments, error, words",
    [
        ({"budget": 0}, sw.ArgumentError, "None for no limit"),
        ({"budget": 100}, sw.PlanError, "its budget is 100"),
        ({"drain": asyncio.sleep}, TypeError, "plain function"),
        ({"device": "tpu"}, sw.ArgumentError, "'cuda:1'"),
        ({"plan": {"a": FIRST["a"]}}, sw.PlanError, "leaves it out"),
        ({"tables": [TABLES["a"]]}, TypeError, "pass a dict"),
    ],
)
def test_bad_arguments_name_their_mend(arguments, error, words):
    with pytest.raises(error, match=words):
        sw.Tables(**{"tables": TABLES, "plan": FIRST, "rank": 0, **arguments})


@pytest.fixture
def alone():
    """One rank can reshard too: it cuts its table in another way."""
    tables = sw.Tables({"a": sw.Table(8, 4)}, {"a": Sharding.table_wise(0)}, rank=0)
    tables.connect([tables.handle])
    return tables


def test_an_optimizer_stops_before_it_updates_an_old_shard(alone):
    bag = torch.nn.EmbeddingBag.from_pretrained(alone.shards()[0].weights, freeze=False)
    optimizer = torch.optim.SGD(bag.parameters(), lr=1)
    bag(torch.tensor([[1]])).sum().backward()
    alone.reshard({"a": Sharding.table_wise(0)}, step=1)
    optimizer.step()
    alone.reshard({"a": Sharding.row_wise([0, 0])}, step=2)
    with pytest.raises(sw.MismatchError, match="'a'.*rebuild hook"):
        optimizer.step()
    assert alone.shards()[0].weights[1].tolist() == [-1] * 4
    with pytest.raises(sw.ArgumentError, match="from 2 up"):
        alone.reshard({}, step=1)


@pytest.mark.old_torch
def test_a_fused_update_of_an_old_shard_is_reported(alone):
    """TorchRec's kernel updates in the backward pass, with no optimizer step."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

    spec = 8, 4, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU
    fused = ops.SplitTableBatchedEmbeddingBagsCodegen([spec], learning_rate=1)
    fused.weights_host.data = alone.shards()[0].weights.view(-1)
    alone.reshard({"a": Sharding.row_wise([0, 0])})
    alone.shards()
    fused(torch.tensor([1]), torch.tensor([0, 1])).sum().backward()
    with pytest.raises(sw.MismatchError, match="update is lost") as caught:
        alone.reshard({"a": Sharding.table_wise(0)})
    assert caught.value.tensors == ["a"]
