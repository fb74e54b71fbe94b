"""Slips on either side end in the trainer's values or in an error, through the Python package."""

import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwire as sw

LARGE = 1 << 22


def published(weights, version=1, snapshot=False, **options):
    publisher = sw.Publisher(weights, snapshot=snapshot, **options)
    publisher.publish(version)
    return publisher


def test_verify_names_what_differs_after_a_cast_and_a_pull_repairs_it():
    trainer = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    generator = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)).bfloat16()
    publisher = published(trainer, 7)
    subscriber = sw.Subscriber([publisher.handle], generator)
    assert subscriber.pull().get() == subscriber.verify().get() == 7
    generator[0].bias.data[3] += 1
    generator[1].weight.data[5, 9] += 1
    with pytest.raises(sw.MismatchError) as raised:
        subscriber.verify().get()
    assert raised.value.tensors == ["0.bias", "1.weight"]
    assert subscriber.version is None
    subscriber.pull().get()
    assert torch.equal(generator[1].weight, trainer[1].weight.bfloat16())


def test_verify_sees_through_a_traced_loader():
    source, engine = (
        {"q": torch.randn(4), "k": torch.randn(4)},
        nn.ParameterDict({"qk": torch.zeros(8)}),
    )

    def load(pairs):
        for name, one in pairs:
            engine["qk"].data.chunk(2)["qk".index(name)].copy_(one)

    publisher = published(source)
    subscriber = sw.Subscriber([publisher.handle], engine, loader=load)
    assert subscriber.pull().get() == subscriber.verify().get() == 1
    with torch.no_grad():
        engine["qk"][5] += 1
    with pytest.raises(sw.MismatchError) as raised:
        subscriber.verify().get()
    assert raised.value.tensors == ["k"]
    subscriber.pull().get()
    assert torch.equal(engine["qk"], torch.cat([source["q"], source["k"]]))


def test_the_error_of_a_pull_that_nobody_reads_is_logged(caplog):
    publisher = published({"w": torch.ones(4)}, 2)
    subscriber = sw.Subscriber([publisher.handle], {"w": torch.zeros(4)})
    with pytest.raises(sw.VersionGoneError):
        subscriber.pull(0).get()
    subscriber.pull(1)
    deadline = time.monotonic() + 20
    while not caplog.messages and time.monotonic() < deadline:
        time.sleep(0.01)
    (message,) = caplog.messages
    assert "nobody read" in message and "version 1 has passed" in message


class Doubled(nn.Linear):
    """It keeps twice what it saves, so that its weights pass through `load_state_dict`."""

    def __init__(self):
        super().__init__(4, 4, bias=False)
        self.register_state_dict_post_hook(lambda _, state, *__: Doubled.scale(state, 0.5))
        self.register_load_state_dict_pre_hook(lambda _, state, *__: Doubled.scale(state, 2))

    @staticmethod
    def scale(state, factor):
        state["weight"] = state["weight"] * factor


@pytest.mark.parametrize("group", [None, sw.Group("alone", 0, 1)])
def test_weights_that_a_load_hook_filled_are_verified_and_repaired_too(group):
    trainer, generator = Doubled(), Doubled()
    publisher = published(trainer, snapshot=True)
    subscriber = sw.Subscriber([publisher.handle], generator, group=group)
    assert subscriber.pull().get() == subscriber.verify().get() == 1
    generator.weight.data[1, 2] += 1
    subscriber.pull().get()
    assert torch.equal(generator.weight, trainer.weight)
    generator.weight.data[1, 2] += 1
    with pytest.raises(sw.MismatchError) as raised:
        subscriber.verify().get()
    assert raised.value.tensors == ["weight"] and subscriber.version is None


def test_one_element_that_pytorch_writes_with_no_retract_fails_the_pull():
    source, live = torch.ones(LARGE), torch.zeros(LARGE)
    publisher = published({"w": source})
    source[LARGE // 3] = 2
    subscriber = sw.Subscriber([publisher.handle], {"w": live})
    with pytest.raises(sw.MismatchError, match="call retract") as raised:
        subscriber.pull().get()
    assert raised.value.tensors == ["w"] and subscriber.version is None
    publisher.retract()
    publisher.publish(2)
    assert subscriber.pull().get() == 2 and torch.equal(live, source)


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_an_optimizer_step_with_no_retract_fails_the_pull(options):
    trainer = nn.Embedding(4096, 256)
    optimizer = torch.optim.SGD(trainer.parameters(), lr=1, **options)
    publisher = published(trainer)
    trainer(torch.tensor([1234])).sum().backward()
    subscriber = sw.Subscriber([publisher.handle], nn.Embedding(4096, 256))
    assert subscriber.pull().get() == 1
    subscriber.invalidate()
    optimizer.step()
    with pytest.raises(sw.MismatchError, match="call retract"):
        subscriber.pull().get()


@pytest.mark.parametrize("snapshot", [False, True])
def test_one_element_that_a_replica_alone_writes_fails_the_pull(snapshot):
    copies = [torch.ones(LARGE), torch.ones(LARGE)]
    copies[1][LARGE // 3] = 2
    publishers = [published({"w": one}, snapshot=snapshot, replicated=["w"]) for one in copies]
    subscriber = sw.Subscriber([one.handle for one in publishers], {"w": torch.zeros(LARGE)})
    with pytest.raises(sw.MismatchError, match="replica differs"):
        subscriber.pull().get()


def test_dtype_rounds_a_wide_destination_only_where_it_is_named():
    source = {"body": torch.randn(8, 8), "head": torch.randn(8, 8)}

    def head_after(**options):
        live = {"body": torch.zeros(8, 8, dtype=torch.bfloat16), "head": torch.zeros(8, 8)}
        publisher = published(source, snapshot=True, dtype=torch.bfloat16, **options)
        sw.Subscriber([publisher.handle], live).pull().get()
        return live["head"]

    with pytest.raises(sw.PlanError, match="'head'.*`wide`"):
        head_after()
    assert torch.equal(head_after(wide="head"), source["head"])
    assert torch.equal(head_after(rounded=["h*"]), source["head"].bfloat16().float())


class Trainer(sw.Actor):
    @sw.endpoint
    def publish(self, version, run=None):
        values = np.full(4, 100 * sw.context().generation + version, np.float32)
        shard = sw.LocalShard(values, (8,), (4 * sw.current_rank(),))
        self.publisher = published({"w": shard}, version, run=run)
        return self.publisher.handle


def test_runs_come_from_the_launcher_or_from_a_name():
    live = np.zeros(8, np.float32)
    with sw.spawn_procs({"r": 2}) as procs, sw.spawn_procs({"r": 2}) as other_procs:
        trainers = procs.spawn("t", Trainer)
        first, second = trainers.slice(r=0), trainers.slice(r=1)
        stranger = other_procs.spawn("t", Trainer).slice(r=1)

        kept = first.publish.call_one(5).get()
        subscriber = sw.Subscriber([kept, stranger.publish.call_one(5).get()], {"w": live})
        with pytest.raises(sw.PlanError, match="one run"):
            subscriber.pull().get()

        procs.slice(r=1).respawn()
        subscriber.set_sources([kept, second.publish.call_one(5).get()])
        with pytest.raises(sw.VersionGoneError, match="restarted"):
            subscriber.pull(5).get()

        for version, run in (9, "shared"), (7, "resumed earlier"):
            handles = [one.publish.call_one(version, run).get() for one in (first, stranger)]
            subscriber.set_sources(handles)
            subscriber.pull(subscriber.available(newer_than=subscriber.version).get()).get()
            assert set(live) == {version}


class Noted(nn.Linear):
    note = ""

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


def test_a_group_waits_for_the_one_rank_whose_extra_state_changes_size():
    trainer = nn.ModuleDict({"first": Noted(2, 2), "last": nn.Linear(2, 2)})
    stages = [nn.ModuleDict({"first": Noted(2, 2)}), nn.ModuleDict({"last": nn.Linear(2, 2)})]
    publisher = sw.Publisher(trainer, snapshot=True)
    subscribers = [
        sw.Subscriber([publisher.handle], stage, ignore=[other], group=sw.Group("stages", rank, 2))
        for rank, (stage, other) in enumerate(zip(stages, ["last.*", "first.*"], strict=True))
    ]
    for version in 1, 2, 3:
        trainer["first"].note = "x" * 100**version
        publisher.publish(version)
        pulls = [one.pull(timeout=60) for one in subscribers]
        assert [one.get() for one in pulls] == [version, version]
        assert stages[0]["first"].note == trainer["first"].note


class Generator(sw.Actor):
    def __init__(self, handle):
        dist.init_process_group("gloo")
        self.live = torch.zeros(4)
        shard = sw.LocalShard(self.live, (8,), (4 * sw.current_rank(),))
        self.subscriber = sw.Subscriber([handle], {"w": shard}, group=dist.group.WORLD)

    @sw.endpoint
    def start(self):
        self.pending = self.subscriber.pull()

    @sw.endpoint
    def finish(self):
        return self.pending.get(), self.live.tolist()


def test_the_ranks_of_a_process_group_pull_one_version():
    source = torch.ones(8)
    publisher = published({"w": source}, snapshot=True)
    with sw.spawn_procs({"tp": 2}) as procs:
        ranks = procs.spawn("generator", Generator, publisher.handle)
        ranks.slice(tp=0).start.call_one().get()
        source.fill_(2)
        publisher.publish(2)
        ranks.slice(tp=1).start.call_one().get()
        assert ranks.finish.call().get() == [(2, [2] * 4)] * 2
    with pytest.raises(TypeError, match="sw.Group"):
        sw.Subscriber([publisher.handle], {"w": torch.zeros(8)}, group="tp")
