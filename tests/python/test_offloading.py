"""Weights whose storage is freed in place, as offloading and sleep modes do."""

import pytest
import torch
from test_storage_holds import SIZE, each_free, holds

import shardwire as sw


def free_storage(tensor):
    """Gives whether its memory really went."""
    address, value = tensor.data_ptr(), float(tensor[0])
    assert holds(address, value)
    tensor.untyped_storage().resize_(0)
    return not holds(address, value)


@each_free
def test_a_published_version_outlives_its_storage_until_the_retract(free):
    trained, live = torch.ones(SIZE), torch.zeros(SIZE)
    address = trained.data_ptr()
    with sw.Publisher(lambda: {"w": trained}, snapshot=False) as publisher:
        publisher.publish(1)
        free(trained)
        with sw.Subscriber([publisher.handle], {"w": live}) as subscriber:
            if trained._version > 0:  # It counts as a write.
                with pytest.raises(sw.Error, match="retract"):
                    subscriber.pull(timeout=30).get()
            else:
                assert subscriber.pull(timeout=30).get() == 1 and live.min() == 1
        assert holds(address, 1)
        publisher.retract()
        assert not holds(address, 1)


@pytest.mark.parametrize("snapshot", [False, True])
def test_a_trainer_offloads_between_versions(snapshot):
    trained, live = torch.ones(SIZE), torch.zeros(SIZE)
    with (
        sw.Publisher(lambda: {"w": trained}, snapshot=snapshot) as publisher,
        sw.Subscriber([publisher.handle], {"w": live}) as subscriber,
    ):
        for version in (1, 2, 3):
            assert free_storage(trained)
            trained.untyped_storage().resize_(4 * SIZE)
            trained.fill_(version)
            publisher.publish(version)
            assert subscriber.pull().get() == version and live.min() == live.max() == version
            if not snapshot:
                publisher.retract()


@pytest.mark.parametrize("invalidates", [False, True])
def test_a_generator_frees_its_weights_and_so_gives_up_its_version(invalidates):
    live = torch.zeros(SIZE)
    with (
        sw.Publisher({"w": torch.ones(SIZE)}, snapshot=True) as publisher,
        sw.Subscriber([publisher.handle], {"w": live}) as subscriber,
    ):
        publisher.publish(1)
        subscriber.pull().get()
        if invalidates:
            subscriber.invalidate()
        assert free_storage(live) and subscriber.version is None
        with pytest.raises(sw.PlanError, match="storage"):
            subscriber.pull()


@each_free
def test_a_pull_keeps_its_destination_and_fails(free):
    live = torch.ones(SIZE)  # What it holds whether or not the pull writes to it.
    with (
        sw.Publisher({"w": torch.ones(SIZE)}, snapshot=True) as publisher,
        sw.Subscriber([publisher.handle], {"w": live}) as subscriber,
    ):
        address = live.data_ptr()
        pending = subscriber.pull(1)
        free(live)
        bystander = torch.zeros(SIZE)
        publisher.publish(1)
        with pytest.raises(sw.PlanError, match="storage"):
            pending.get()
        assert bystander.max() == 0 and not holds(address, 1)


def test_a_put_and_a_get_of_the_store_keep_their_tensors():
    with sw.spawn_procs({"r": 1}) as procs:
        store = sw.Store.create(procs, capacity=8 * SIZE)
        sent, filled = torch.ones(SIZE), torch.zeros(SIZE)
        pending = store.put("w", sent)
        sent.untyped_storage().resize_(0)
        pending.get()
        pending = store.get("w", filled)
        filled.untyped_storage().resize_(0)
        bystander = torch.zeros(SIZE)
        pending.get()
        assert bystander.max() == 0 and store.get("w").get().min() == 1


def test_compiled_code_still_resizes_storage():
    def offload(tensor):
        tensor.untyped_storage().resize_(0)

    with sw.Publisher({"w": torch.ones(4)}, snapshot=True) as publisher:
        publisher.publish(1)
        sw.Subscriber([publisher.handle], {"w": torch.zeros(4)}).pull().get()
    other = torch.ones(4)
    torch.compile(offload, backend="eager", fullgraph=True)(other)
    assert other.untyped_storage().nbytes() == 0
