"""Values of several writers: how they end, which run they are of, and what they must agree on."""

import multiprocessing
import os
import subprocess
import sys

import numpy as np
import pytest
import test_store
import torch
import torch.distributed as dist
from harness import wait_until
from test_store import Client

import shardwire as sw

name, store = test_store.name, test_store.store


def put_half(store, rank, value, version=1, **options):
    half = sw.LocalShard(np.full(2, value), [4], [2 * rank])
    store.put("halves", half, writers=2, version=version, **options).get()


def script(store, rank, value, version=1, ending=""):
    return f"""
import os, sys, numpy as np, shardwire as sw
rank = {rank}
half = sw.LocalShard(np.full(2, {value}), [4], [2 * rank])
sw.Store.from_bytes({store.to_bytes()!r}).put("halves", half, writers=2, version={version}).get()
print("put", flush=True)
{ending}"""


def run_writer(*arguments, env=None, **options):
    command = [sys.executable, "-c", script(*arguments, **options)]
    done = subprocess.run(command, capture_output=True, env=os.environ | (env or {}))
    assert done.stdout == b"put\n", done.stderr


def used_bytes(store):
    return sum(one["used_bytes"] for one in store.usage().get())


@pytest.mark.parametrize("ending", ["1 / 0", "sys.exit(3)", "os.kill(os.getpid(), 15)"])
def test_the_half_of_a_writer_that_fails_is_dropped(store, ending):
    run_writer(store, 0, -1, ending=ending)
    put_half(store, 1, 2)
    assert store.keys().get() == []
    put_half(store, 0, 1)
    assert store.get("halves").get().tolist() == [1, 1, 2, 2]


def test_the_half_of_a_writer_that_ends_well_waits(store):
    run_writer(store, 0, 1, ending="sys.exit(0)")
    put_half(store, 1, 2)
    assert store.get("halves").get().tolist() == [1, 1, 2, 2]


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("fails", [True, False])
def test_a_forked_writer_counts_as_it_exits(store, fails):
    def work():
        put_half(store, 0, 1)
        sys.exit(int(fails))

    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join()
    assert child.exitcode == fails
    put_half(store, 1, 2)
    assert store.exists("halves").get() != fails


def test_halves_of_two_jobs_never_meet_and_the_later_job_may_go_back(store):
    first, second = ({"SLURM_JOB_ID": job} for job in "12")
    store.put("halves", np.zeros(4, int), version=5, run="slurm 1").get()
    run_writer(store, 0, -1, 6, env=first)
    run_writer(store, 1, 2, 3, env=second)
    wait_until(lambda: used_bytes(store) == 32 + 16)
    assert store.get("halves").get().tolist() == [0] * 4
    run_writer(store, 0, 1, 3, env=second)
    assert store.get("halves").get().tolist() == [1, 1, 2, 2]


def test_a_half_from_before_another_ranks_restart_is_dropped(procs, store, spawn):
    clients = spawn(Client)
    old, young = clients.slice(dp=1, tp=0), clients.slice(dp=1, tp=1)
    old.run.call(lambda: put_half(store, 0, -1)).get()
    procs.slice(dp=1, tp=1).respawn()
    young.run.call(lambda: put_half(store, 1, 2)).get()
    assert store.keys().get() == []
    old.run.call(lambda: put_half(store, 0, 1)).get()
    assert store.get("halves").get().tolist() == [1, 1, 2, 2]


def test_the_ranks_of_a_torchrun_job_are_one_run(store, tmp_path):
    """The first job's rank 1 never puts. In the second, rank 1 has to wait for its own rank 0."""
    for rank, value in [(0, -1), (1, 2)]:
        code = script(store, rank, value) if value < 0 else script(store, "RANK", "1 + RANK")
        start = "import os, time\nRANK = int(os.environ['RANK'])\n"
        start += "RANK and exit()" if value < 0 else "time.sleep(1 - RANK)"
        (tmp_path / "job.py").write_text(start + code)
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        subprocess.run([*torchrun, "--nproc-per-node=2", tmp_path / "job.py"], check=True)
    assert store.get("halves").get().tolist() == [1, 1, 2, 2]


def test_the_halves_of_a_run_that_has_ended_expire():
    with sw.spawn_procs({"hosts": 1}, env={"SHARDWIRE_TIMEOUT": "2"}) as procs:
        own = sw.Store.create(procs, "1 MiB")
        put_half(own, 0, 1, version=9, timeout=2)
        run_writer(own, 0, 1, env={"SHARDWIRE_TIMEOUT": "2"})
        wait_until(lambda: used_bytes(own) == 16)
        put_half(own, 1, 2, version=9)
        assert own.get("halves").get().tolist() == [1, 1, 2, 2]


def put_all(store, *states, **options):
    version = int(store.exists("state").get()) + 1
    for state in states:
        store.put_state_dict("state", state, writers=len(states), version=version, **options).get()


def test_the_optimizers_of_pipeline_stages_load_into_the_whole_model(store):
    # Here, since ranks import this module too, and this import is slow.
    from torch.distributed.checkpoint.state_dict import (
        get_optimizer_state_dict,
        set_optimizer_state_dict,
    )

    def optimized(rates):
        model = torch.nn.ModuleDict({name: torch.nn.Linear(2, 2, bias=False) for name in rates})
        groups = [{"params": model[name].parameters(), "lr": rate} for name, rate in rates.items()]
        return model, torch.optim.Adam(groups)

    stages = [{"c": 0.5}, {"a": 0.1}, {"b": 0.1}]
    put_all(store, *(get_optimizer_state_dict(*optimized(one)) for one in stages))
    got = store.get_state_dict("state").get()
    groups = [(one["params"], one["lr"]) for one in got["param_groups"]]
    assert groups == [(["a.weight", "b.weight"], 0.1), (["c.weight"], 0.5)]
    model, optimizer = optimized(dict.fromkeys("abc", 9.0))
    set_optimizer_state_dict(model, optimizer, got)
    assert optimizer.param_groups[2]["lr"] == 0.5


def test_rates_that_are_tensors_stay_with_their_groups(store):
    def state(name, rate):
        return {"param_groups": [{"params": [name], "lr": torch.tensor(rate)}]}

    put_all(store, state("b", 2), state("a", 1))
    into = state("b", 0)
    got = store.get_state_dict("state", into).get()
    assert got["param_groups"] == [{"params": ["a"], "lr": 1}, {"params": ["b"], "lr": 2}]
    assert into == state("b", 0)


@pytest.mark.parametrize(
    "first, second, where",
    [
        ({"step": 1}, {"step": 2}, "step"),
        ({"log": {"seen": [1] * 99}}, {"log": {"seen": [1] * 98 + [2]}}, "log.seen"),
        ({"param_groups": [{"params": [0]}]}, {"param_groups": [{"params": [1]}]}, "param_groups"),
        (
            {"param_groups": [{"params": ["w"], "lr": 1}]},
            {"param_groups": [{"params": ["w", "v"], "lr": 2}]},
            "param_groups.w",
        ),
        ({"r": np.zeros(9999)}, {"r": np.eye(1, 9999, 5000)[0]}, "r"),
    ],
)
def test_a_put_that_contradicts_another_is_refused(store, first, second, where):
    put_all(store, {"old": True})
    with pytest.raises(sw.MismatchError) as caught:
        put_all(store, first | {"a": np.ones(1)}, second | {"b": np.ones(1)}, replicated=["r"])
    assert caught.value.tensors == [where]
    assert store.get_state_dict("state").get() == {"old": True}


class Schedule:
    def __init__(self, rate):
        self.rate, self.names = torch.tensor(rate), {"x", "y"}


@pytest.mark.parametrize(
    "first, second",
    [(Schedule(1), Schedule(2)), ({1}, {2}), (np.ones(2), 1), ({"inner": 1}, 1)],
)
def test_a_reader_is_refused_other_values_that_differ(store, first, second):
    put_all(store, {"x": first, "a": np.ones(1)}, {"x": second, "b": np.ones(1)})
    with pytest.raises(sw.MismatchError, match="'x'"):
        store.get_state_dict("state").get()
    assert {"a", "b"} <= store.get_state_dict("state", ignore=["x"]).get().keys()


def test_equal_values_and_different_keys_are_merged(store):
    def state(own):
        shared = {"schedule": Schedule(1), "nan": float("nan"), "listed": [torch.ones(2)]}
        return shared | {"by_rank": own}

    put_all(store, state({0: "a", "w": torch.ones(1)}), state({1: "b"}), state({}))
    got = store.get_state_dict("state").get()
    assert got["by_rank"] == {0: "a", 1: "b", "w": torch.ones(1)}
    assert got["schedule"].rate == 1 and torch.equal(got["listed"][0], torch.ones(2))


def test_replicas_of_a_dtensor_are_compared_and_stored_once(store, spawn):
    def put(version, slip):
        from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh

        if not dist.is_initialized():
            dist.init_process_group("gloo")
        local = torch.zeros(500, 10)
        local[321, 5] = slip * (dist.get_rank() == 3)
        tensor = DTensor.from_local(local, init_device_mesh("cpu", (2, 2)), [Replicate(), Shard(0)])
        try:
            store.put_state_dict("model", {"w": tensor}, version=version).get()
        except sw.MismatchError as refusal:
            return list(refusal.tensors)

    clients = spawn(Client)
    assert not any(clients.run.call(lambda: put(1, 0)).get())
    assert used_bytes(store) == 1000 * 10 * 4
    assert [one for one in clients.run.call(lambda: put(2, 1)).get() if one] == [["w"]]
    clients.run.call(dist.destroy_process_group).get()
