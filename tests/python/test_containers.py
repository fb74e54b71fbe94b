"""Processes that are each pid 1 of a namespace, as in containers on one host.

CAF 0.17 gives all of them the same node id. Run as a program, this file drives such a job.
"""

import os
import subprocess
import sys

import numpy as np

import shardwire as sw

CONTAINER = ["unshare", "--map-root-user", "--pid", "--fork", "--kill-child"]
RANKS = 3


class Rank(sw.Actor):
    def __init__(self):
        self.value = 10.0 + sw.current_rank()
        weights = {"w": np.full(100, self.value, np.float32)}
        self.publisher = sw.Publisher(weights, snapshot=True, name="weights")
        self.publisher.publish(1)
        plan = {"t": sw.Sharding.row_wise(list(range(RANKS)))}
        self.tables = sw.Tables({"t": sw.Table(RANKS, RANKS)}, plan, rank=sw.current_rank())
        self.tables.shards()[0].weights[:] = self.value

    @sw.endpoint
    def introduce(self):
        return os.getpid(), self.publisher.handle, self.tables.handle

    @sw.endpoint
    def pull_each(self, handles):
        found = []
        for handle in handles:
            live = np.zeros(100, np.float32)
            sw.Subscriber([handle], {"w": live}).pull(timeout=30).get()
            found.append(set(live.tolist()))
        return found

    @sw.endpoint
    def reshard(self, handles):
        self.tables.connect(handles)
        self.tables.reshard({"t": sw.Sharding.column_wise(list(range(RANKS)))})
        return self.tables.shards()[0].weights.flatten().tolist()

    @sw.endpoint
    def put(self, store):
        store.put_batch({f"{self.value}/{i}": np.full(4, self.value) for i in range(8)}).get()

    @sw.endpoint
    def get_all(self, store):
        return {key: store.get(key).get()[0].item() for key in store.keys().get()}


def drive():
    values = [10.0 + rank for rank in range(RANKS)]
    program = [*CONTAINER, sys.executable, "-m", "shardwire.rank"]
    with sw.spawn_procs({"ranks": RANKS}, program=program) as procs:
        ranks = procs.spawn("ranks", Rank)
        pids, publishers, tables = zip(*ranks.introduce.call().get(), strict=True)
        assert {os.getpid(), *pids} == {1}

        wanted = [{value} for value in values]
        assert Rank.pull_each(None, publishers) == wanted
        assert ranks.pull_each.call(publishers).get() == [wanted] * RANKS
        assert ranks.reshard.call(list(tables)).get() == [values] * RANKS

        store = sw.Store.create(procs, capacity="16 MiB")
        ranks.put.call(store).get()
        stored = {f"{value}/{i}": value for value in values for i in range(8)}
        assert Rank.get_all(None, store) == stored
        assert ranks.get_all.call(store).get() == [stored] * RANKS
        assert sum(volume["keys"] for volume in store.usage().get()) == len(stored)


def test_pulls_tables_and_the_store_reach_the_right_peer():
    subprocess.run([*CONTAINER, sys.executable, __file__], check=True, timeout=120)


def test_a_keeper_ends_orphans_though_proc_is_of_another_namespace(tmp_path):
    rank = 'setsid sh -c "echo \\$\\$ > orphan; exec sleep 600" & until [ -s orphan ]; do :; done'
    script = '"$0" -m shardwire launch --mesh n=1 -- sh -c "$1" && ! kill -0 "$(cat orphan)"'
    command = [*CONTAINER, "sh", "-c", script, sys.executable, rank]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=60)


if __name__ == "__main__":
    drive()
