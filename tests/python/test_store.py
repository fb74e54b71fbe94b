"""The store, with its volumes, writers and readers in processes of their own."""

import os
import pickle
import signal
import uuid

import numpy as np
import pytest
import torch
import torch.distributed as dist
from harness import wait_until
from processes import state_of
from test_dtensors import model, sharded

import shardwire as sw


class Client(sw.Actor):
    @sw.endpoint
    def run(self, work):
        return work()


@pytest.fixture
def name():
    return f"store-{uuid.uuid4().hex[:8]}"


@pytest.fixture
def store(procs, name):
    yield sw.Store.create(procs.slice(dp=0), 1 << 20, name)
    procs.slice(dp=0).actors(name).stop()


def key_on(store, volume):
    return next(key for key in map(str, range(99)) if store._home_of(key) == volume)


def test_tensors_come_back_whole_in_part_or_into_others(store):
    tensor = torch.randn(6, 5).bfloat16().T
    store.put_batch({"torch": tensor, "numpy": np.arange(4), "scalar": torch.tensor(3)}).get()
    other = pickle.loads(pickle.dumps(store))
    got = other.get_batch(["torch", "numpy", "scalar"]).get()
    assert torch.equal(got["torch"], tensor) and got["scalar"].shape == ()
    assert isinstance(got["numpy"], np.ndarray) and got["numpy"].tolist() == [0, 1, 2, 3]
    assert torch.equal(other.get("torch", part=np.s_[1:, :-2]).get(), tensor[1:, :-2])
    into = torch.zeros(2, 6)
    assert other.get("torch", sw.LocalShard(into, (5, 6), (3, 0))).get().tensor is into
    assert torch.equal(into, tensor[3:].float())
    assert other.keys().get() == ["numpy", "scalar", "torch"]
    assert other.delete(["torch", "absent"]).get() == 1 and not store.exists("torch").get()
    with pytest.raises(sw.NotFoundError, match="torch"):
        store.get("torch").get()


def test_objects_and_nested_state_dicts_keep_their_form(store):
    store.put("rollout", {"text": "é", "tokens": [torch.arange(50_000)], "done": None}).get()
    got = store.get("rollout").get()
    assert torch.equal(got.pop("tokens")[0], torch.arange(50_000))
    assert got == {"text": "é", "done": None}
    module = model(1, 4)
    optimizer = torch.optim.Adam(module.parameters())
    module(torch.ones(6)).backward()
    optimizer.step()
    store.put_state_dict("optimizer", optimizer.state_dict()).get()
    got = store.get_state_dict("optimizer").get()
    assert got["param_groups"] == optimizer.state_dict()["param_groups"]
    torch.testing.assert_close(got["state"], optimizer.state_dict()["state"], rtol=0, atol=0)


def test_a_state_dict_is_put_in_one_sharding_and_got_in_another(store, spawn):
    def put():
        torch.set_num_threads(1)
        dist.init_process_group("gloo")
        store.put_state_dict("model", sharded(model(1, 10), "hsdp"), version=1).get()

    def get():
        module = sharded(model(2, 10), "tp")
        store.get_state_dict("model", module).get()
        return module(torch.ones(6)).detach()

    clients = spawn(Client)
    clients.run.call(put).get()
    for output in clients.run.call(get).get():
        torch.testing.assert_close(output, model(1, 10)(torch.ones(6)))
    whole = store.get_state_dict("model").get()
    torch.testing.assert_close(whole, dict(model(1, 10).state_dict()), rtol=0, atol=0)
    clients.run.call(dist.destroy_process_group).get()


def test_a_full_volume_says_so(store):
    with pytest.raises(sw.LimitError, match=rf"volume {store._home_of('large')}.*it is full"):
        store.put("large", np.zeros(1 << 20)).get()
    assert store.usage().get() == [{"capacity": 1 << 20, "used_bytes": 0, "keys": 0}] * 2


def test_a_value_outlives_its_writer_and_half_a_value_does_not(procs, store, spawn):
    def put_half(row, value):
        shard = sw.LocalShard(np.full((1, 2), value), (2, 2), (row, 0))
        store.put("halves", shard, writers=2, version=1).get()

    writer = spawn(Client).slice(dp=1, tp=1)
    writer.run.call(lambda: (store.put("whole", np.ones(2)).get(), put_half(0, -1))).get()
    os.kill(procs.states()[3]["pid"], signal.SIGKILL)
    wait_until(lambda: sum(one["used_bytes"] for one in store.usage().get()) == 16)
    procs.slice(dp=1, tp=1).respawn()
    put_half(1, 2)
    assert store.keys().get() == ["whole"]
    put_half(0, 1)
    assert store.get("halves").get().tolist() == [[1, 1], [2, 2]]


def test_nothing_is_dropped_or_left_unfilled_in_silence(store):
    class Counting(torch.nn.Linear):
        steps = 0

        def get_extra_state(self):
            return {"steps": self.steps}

        def set_extra_state(self, state):
            self.steps = state["steps"]

    source, target = (torch.nn.Sequential(Counting(2, 2)) for _ in range(2))
    source[0].steps = 7
    store.put_state_dict("module", source).get()
    store.get_state_dict("module", target).get()
    assert target[0].steps == 7 and torch.equal(target[0].bias, source[0].bias)
    store.put("masked", np.ma.array([1, 2], mask=[0, 1])).get()
    assert store.get("masked").get().tolist() == [1, None]


def test_a_frozen_or_dead_volume_is_named_for_its_keys_alone(procs, store, name):
    safe, lost, pid = key_on(store, 0), key_on(store, 1), procs.states()[1]["pid"]
    store.put_batch({safe: 1, lost: 2}).get()
    os.kill(pid, signal.SIGSTOP)
    wait_until(lambda: state_of(pid) == "T")
    try:
        with pytest.raises(sw.DeadlineError, match="volume 1"):
            store.get(lost, timeout=0.3).get()
        assert store.get(safe).get() == 1
    finally:
        os.kill(pid, signal.SIGKILL)
    with pytest.raises(sw.PeerLostError, match="volume 1"):
        store.get(lost).get()
    assert store.keys(skip_lost=True).get() == [safe] and store.usage().get()[1] is None
    newcomer = sw.Store.open(procs, name)
    newcomer.put_state_dict(safe, {"a": np.ones(2), "b": np.ones(2)}).get()
    with pytest.raises(sw.PeerLostError, match="volume 1"):
        newcomer.get(lost).get()
    newcomer.put(safe, 1).get()
    procs.slice(dp=0, tp=1).respawn()
    mended = sw.Store.open(procs.slice(dp=0), name)
    assert mended.keys().get() == [safe]
    mended.put(lost, 3).get()
    assert mended.get_batch([safe, lost]).get() == {safe: 1, lost: 3}


def test_bad_arguments_name_their_mend(store):
    store.put("object", object).get()
    with pytest.raises(TypeError, match="use a str"):
        store.put(1, 2)
    with pytest.raises(sw.ArgumentError, match="no step"):
        store.get("object", part=np.s_[::2])
    with pytest.raises(sw.ArgumentError, match="read it with get"):
        store.get_state_dict("object").get()
    with pytest.raises(sw.ArgumentError, match="handle"):
        sw.Store.from_bytes(b"nonsense")


def test_a_reserved_name_is_refused(store):
    with pytest.raises(ValueError, match="reserved; "):
        store.put_state_dict("reserved", {"$rest/x": np.ones(2)})


def test_a_capacity_may_have_a_unit(procs, name):
    with pytest.raises(ValueError, match="'1 GiBB' is not a capacity; "):
        sw.Store.create(procs, "1 GiBB", name)
    usage = sw.Store.create(procs, "1 MiB", name).usage().get()
    procs.actors(name).stop()
    assert [one["capacity"] for one in usage] == [1 << 20] * 4
