import copy
import gc
import pickle

import numpy as np
import pytest
import torch
from scripts import run_script
from torch import nn

import shardwire as sw


def model(seed):
    torch.manual_seed(seed)
    made = nn.Sequential(nn.Embedding(7, 4), nn.BatchNorm1d(4), nn.Linear(4, 7))
    made[2].weight = made[0].weight
    made[1].num_batches_tracked.fill_(2**40 + seed)
    made.register_buffer("scratch", torch.full([2], seed), persistent=False)
    return made


def assert_equal(target, source):
    for name, tensor in target.state_dict().items():
        assert torch.equal(tensor, source.state_dict()[name].to(tensor.dtype)), name


@pytest.mark.parametrize("snapshot", [False, True])
def test_modules_sync_version_by_version(snapshot):
    trainer, generator = model(1), model(2).bfloat16()
    publisher = sw.Publisher(trainer, snapshot=snapshot)
    subscriber = sw.Subscriber([pickle.loads(pickle.dumps(publisher.handle))], generator)
    assert subscriber.version is None
    for version in [3, 4]:
        publisher.retract()
        trainer[2].bias.data = torch.randn(7)
        publisher.publish(version)
        assert subscriber.pull().get() == subscriber.version == version
        assert_equal(generator, trainer)
    assert generator.scratch.tolist() == [2, 2]
    assert subscriber.pull(4).get() == 4 and subscriber.last_pull["wire_bytes"] == 0
    with pytest.raises(sw.VersionGoneError):
        subscriber.pull(1).get()
    with pytest.raises(sw.DeadlineError):
        subscriber.available(newer_than=4, timeout=0.05).get()
    with pytest.raises(ValueError, match="count upwards"):
        publisher.publish(4)


def test_a_subscriber_writes_live_parameters_though_state_dict_gives_copies():
    class Copying(nn.Linear):
        def state_dict(self, *args, **kwargs):
            return copy.deepcopy(super().state_dict(*args, **kwargs))

    trainer, generator = Copying(3, 3), Copying(3, 3)
    publisher = sw.Publisher(trainer, snapshot=False)
    publisher.publish(1)
    sw.Subscriber([publisher.handle], generator).pull().get()
    assert torch.equal(generator(torch.ones(3)), trainer(torch.ones(3)))


def test_a_placeholder_with_no_elements_is_no_destination():
    publisher = sw.Publisher({"w": torch.ones(3), "b": torch.ones(3)}, snapshot=False)
    publisher.publish(1)
    with pytest.raises(sw.PlanError, match="'w'.*no elements"):
        sw.Subscriber([publisher.handle], {"w": torch.empty(0), "b": torch.zeros(3)}).pull().get()


def test_wrappers_do_not_change_names():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    trainer, generator = model(1), model(2)
    plain = copy.deepcopy(trainer)
    generator[1] = checkpoint_wrapper(generator[1])
    publisher = sw.Publisher(torch.compile(trainer, backend="eager"), snapshot=True)
    publisher.publish(1)
    sw.Subscriber([publisher.handle], generator).pull().get()
    assert_equal(generator, plain)


@pytest.mark.parametrize(
    "replace",
    [
        lambda one: setattr(one[2].bias, "data", torch.zeros(7)),
        lambda one: setattr(one[2], "bias", nn.Parameter(torch.zeros(7))),
        lambda one: one[2].bias.untyped_storage().resize_(0),
        lambda one: one[2].bias.share_memory_(),
        lambda one: setattr(one[2], "bias", None),
    ],
)
def test_storage_that_was_replaced_is_refused(replace):
    publisher, generator = sw.Publisher(model(1), snapshot=True), model(2)
    subscriber = sw.Subscriber([publisher.handle], generator)
    publisher.publish(1)
    subscriber.pull().get()
    replace(generator)
    with pytest.raises(sw.PlanError, match="'2.bias'.*replaced"):
        subscriber.pull().get()
    assert subscriber.version is None


def test_storage_that_is_replaced_during_a_pull_is_noticed():
    publisher, generator = sw.Publisher(model(1), snapshot=True), model(2)
    subscriber = sw.Subscriber([publisher.handle], generator)
    pending = subscriber.pull(1)
    generator[2].bias.data = torch.zeros(7)
    publisher.publish(1)
    with pytest.raises(sw.PlanError, match="replaced"):
        pending.get()
    assert subscriber.version is None


def test_syncing_many_tensors_sets_off_no_garbage_collection():
    source, target = ({f"w{i}": torch.full([2], fill) for i in range(5000)} for fill in (1, 0))
    publisher = sw.Publisher(source, snapshot=False)
    subscriber = sw.Subscriber([publisher.handle], target)
    gc.collect()
    before = gc.get_stats()
    publisher.publish(1)
    subscriber.pull().get()
    assert gc.get_stats() == before
    assert target["w4999"].tolist() == [1, 1]


def test_hooks_that_would_not_run_or_would_hang():
    async def later(_):
        pass

    publisher, live = sw.Publisher({"w": np.ones(1)}, snapshot=True), {"w": np.zeros(1)}
    publisher.publish(1)
    with pytest.raises(TypeError, match="async"):
        sw.Subscriber([publisher.handle], live, hook=later)
    subscriber = sw.Subscriber([publisher.handle], live, hook=lambda _: subscriber.close())
    with pytest.raises(sw.ActorError, match="wait for the hook"):
        subscriber.pull().get()


def test_a_dict_whose_tensors_have_moved_is_not_published():
    trainer = model(1)
    publisher = sw.Publisher(dict(trainer.named_parameters()), snapshot=True)
    trainer.half()
    with pytest.raises(sw.PlanError, match="replaced"):
        publisher.publish(1)


def test_shards_fused_views_and_narrowed_snapshots():
    whole = np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32)
    rows = [
        [sw.LocalShard(whole[i : i + 1], (6, 4), (i, 0)) for i in range(r, 6, 2)] for r in (0, 1)
    ]
    publishers = [
        sw.Publisher(
            {"w": one, "step": np.arange(2), "unused": np.zeros(1), "none": np.zeros((0, 2))},
            snapshot=True,
            dtype=torch.float16,
            replicated=["step", "unused"],
        )
        for one in rows
    ]
    for one in publishers:
        one.publish(0)
    handles = [one.handle for one in publishers]
    fused, step = torch.zeros(3, 10, dtype=torch.float16), np.zeros(2, int)
    live = {"w": sw.LocalShard(fused[:2, 2:8].t(), (6, 4), (0, 1)), "step": step}
    with pytest.raises(sw.PlanError, match="unused") as caught:
        sw.Subscriber(handles, live, ignore=["none"]).pull().get()
    assert caught.value.tensor == "unused"
    sw.Subscriber(handles, live, ignore=["unused", "none"]).pull().get()
    assert np.array_equal(fused[:2, 2:8].t(), whole[:, 1:3].astype(np.float16))
    assert step.tolist() == [0, 1] and fused[2].abs().sum() == 0


def test_plain_tensors_from_two_publishers_are_refused():
    publishers = [sw.Publisher({"w": np.ones(2)}, snapshot=True) for _ in range(2)]
    with pytest.raises(sw.PlanError, match="replicated"):
        sw.Subscriber([one.handle for one in publishers], {"w": np.ones(2)}).pull().get()


def test_staging_and_hooks():
    source, live, seen = np.zeros(3), np.full(3, -1.0), []

    def hook(version):
        seen.append((version, live[0], subscriber.version))
        if version == 3:
            raise KeyError("no scale")

    publisher = sw.Publisher(lambda: {"w": source + 0}, snapshot=True)
    subscriber = sw.Subscriber([publisher.handle], {"w": live}, hook=hook)
    publisher.publish(1)
    subscriber.pull().get()
    source += 5
    publisher.publish(2)
    assert subscriber.stage(2).get() == 2 and (live[0], subscriber.version) == (0, 1)
    assert subscriber.commit() == 2 and seen == [(1, 0, None), (2, 5, None)]
    publisher.publish(3)
    with pytest.raises(sw.ActorError, match="KeyError"):
        subscriber.pull().get()
    assert subscriber.version is None


def test_a_restarted_publisher():
    live = np.zeros(2)
    with sw.Publisher({"w": np.ones(2)}, snapshot=False) as first:
        subscriber = sw.Subscriber([first.handle], {"w": live})
        first.publish(1)
        subscriber.pull().get()
        with pytest.raises(ValueError, match="retract"):
            first.publish(2)
    with pytest.raises(sw.StaleHandleError):
        subscriber.pull().get()
    with sw.Publisher({"w": np.full(2, 8.0)}, snapshot=False) as second:
        second.publish(1)
        subscriber.set_sources([second.handle])
        assert subscriber.pull(1).get() == 1 and live.tolist() == [8, 8]


@pytest.mark.parametrize(
    "make, words",
    [
        (lambda: sw.Publisher({"w": np.ones(1)}), "snapshot"),
        (lambda: sw.Publisher([np.ones(1)], snapshot=True), "pass a dict"),
        (lambda: sw.Publisher({"w": 1.0}, snapshot=True), "tensor 'w'"),
        (lambda: sw.Publisher({}, snapshot=True, dtype="fp17"), "fp17"),
        (lambda: sw.Subscriber([sw.Publisher({}, snapshot=True)], {}), r"\.handle"),
        (lambda: sw.Publisher({}, snapshot=True).publish(2.0), "integer"),
        (lambda: sw.Subscriber([], {}), "no source"),
    ],
)
def test_bad_arguments(make, words):
    with pytest.raises((TypeError, ValueError), match=words):
        make()


def test_a_name_that_is_listed_twice_is_refused():
    def halves():
        return (("w", sw.LocalShard(np.zeros(2), [4], [start])) for start in (0, 2))

    with sw.Publisher({"w": np.ones(4)}, snapshot=True) as publisher:
        for make in [
            lambda: sw.Subscriber([publisher.handle], halves),
            lambda: sw.Publisher(halves, snapshot=True),
        ]:
            with pytest.raises(ValueError, match="'w'.*twice; .*list"):
                make()


def test_a_publisher_whose_thread_starts_late_is_not_taken_for_a_restarted_one():
    run_script("""
        from concurrent.futures import ThreadPoolExecutor
        def publisher(start):
            return sw.Publisher({"w": sw.LocalShard(np.ones(1), [2], [start])}, snapshot=False)
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        # Threads inherit their maker's priority.
        with ThreadPoolExecutor(1, initializer=os.nice, initargs=[19]) as slowly:
            for _ in range(500):
                older = publisher(0)
                older.publish(1)
                older.retract()
                younger, _ = slowly.submit(lambda: (publisher(1), older.publish(2))).result()
                younger.publish(2)
                sw.Subscriber([older.handle, younger.handle], {"w": np.zeros(2)}).pull(2).get()
    """)


def test_one_tensor_may_be_listed_twice():
    live = np.zeros(2)
    with sw.Publisher({"w": np.ones(2)}, snapshot=True) as publisher:
        publisher.publish(1)
        sw.Subscriber([publisher.handle], lambda: iter([("w", live)] * 2)).pull().get()
    assert live.tolist() == [1, 1]
