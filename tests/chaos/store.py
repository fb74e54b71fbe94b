"""A launcher that keeps a mesh of volumes running, and clients that each write their own keys."""

import itertools
import subprocess
import sys
import zlib

import numpy as np

import shardwire as sw

from .stamps import Quarantine, places, stamp, stamps_in

WHERE = places((100, 512))
ROW = places((64,))
FAILING_WRITER = """
import sys, numpy as np, shardwire as sw
handle, key, mark = sys.argv[1:]
half = sw.LocalShard((np.arange(64) + int(mark))[None], (2, 64), (0, 0))
sw.Store(bytes.fromhex(handle)).put(key, half, writers=2, version=1).get()
sys.exit(1)
"""


def store_launcher(line, _):
    procs = sw.spawn_procs({"volumes": 2}, torch_env=False)
    store = sw.Store.create(procs, capacity=16 << 20)
    while True:
        with line.operation("supervise", [], 4 * line.patience):
            for one in procs.states():
                if one["state"] == "failed":
                    store = None
                    procs.slice(volumes=one["rank"]).respawn(timeout=4 * line.patience)
            store = store or sw.Store.open(procs)
            pids = [one["pid"] for one in procs.states()]
            line.post("store", handle=store.to_bytes().hex(), pids=pids)
        for _ in range(4):
            line.rest()


def put(line, quarantine, store, peers, key, mark, **facts):
    timeout, halves = line.timeout(), np.stack([WHERE + mark] * 2)
    with line.operation("put", peers, timeout, key=key, stamp=mark, **facts):
        if key.endswith("spread"):
            store.put_state_dict(key, {"a": halves[0], "b": halves[1]}, timeout=timeout).get()
        else:
            store.put(key, halves, timeout=timeout).get()
    quarantine.add(halves, "put")


def get(line, quarantine, store, peers, key, **facts):
    timeout, halves = line.timeout(), np.empty((2, *WHERE.shape), np.int64)
    with line.operation("get", peers, timeout, key=key, **facts) as findings:
        if key.endswith("spread"):
            store.get_state_dict(key, {"a": halves[0], "b": halves[1]}, timeout=timeout).get()
        else:
            store.get(key, halves, timeout=timeout).get()
        findings["seen"] = stamps_in(halves, WHERE)
    quarantine.add(halves, "get")


def put_after_a_slip(line, store, peers, key, mark, **facts):
    """An earlier job has left one half of a version. This one puts both, the other half first."""
    timeout, earlier = line.patience, mark + (1 << 23)

    def put_half(row, own_mark, run=None):
        half = sw.LocalShard((ROW + own_mark)[None], (2, *ROW.shape), (row, 0))
        store.put(key, half, writers=2, version=1, run=run, timeout=timeout).get()

    # Starting an interpreter is slow, so this slip is the rarer one.
    has_failed_writer = line.random.random() < 0.2
    if has_failed_writer:
        arguments = [store.to_bytes().hex(), key, str(earlier)]
        subprocess.run([sys.executable, "-c", FAILING_WRITER, *arguments], capture_output=True)
    with line.operation("put", peers, 4 * timeout, key=key, stamp=mark, **facts) as findings:
        if not has_failed_writer:
            put_half(0, earlier, run=f"before {mark}")
        put_half(1, mark)
        put_half(0, mark)
        if not store.exists(key, timeout).get():  # A cut drops the halves that wait.
            raise sw.NotFoundError("both halves were put, and no value has appeared")
    # During a cut, a home hears late that a writer of a run with no name has failed.
    if findings["outcome"] == "ok" or not has_failed_writer:
        with line.operation("get", peers, timeout, key=key, **facts) as findings:
            findings["seen"] = stamps_in(store.get(key, timeout=timeout).get(), ROW)
    with line.operation("delete", peers, timeout):
        store.delete(key, timeout).get()


def store_client(line, rank):
    quarantine, kinds = Quarantine(line), ["whole", "spread"]
    for number in itertools.count():
        line.rest()
        if posted := line.look("store").get("store"):
            store = sw.Store(bytes.fromhex(posted["handle"]))
            edition, peers = zlib.crc32(store.to_bytes()), [posted["life"]]
            key, mark = f"{rank}/{kinds[number % 2]}", stamp(line.life, number)
            put(line, quarantine, store, peers, key, mark, edition=edition)
            line.rest()
            # After a volume is replaced, a key is whole again only once its writer has put it.
            writer, life = line.random.choice(
                list(enumerate(line.ask("lives", role="store_client")))
            )
            key = f"{writer}/{line.random.choice(kinds)}"
            get(line, quarantine, store, [*peers, life], key, edition=edition)
            if number % 8 == 7:
                mark = stamp(line.life, number | 1 << 19)
                put_after_a_slip(line, store, peers, f"{rank}/{mark}", mark, edition=edition)
