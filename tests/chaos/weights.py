"""Two trainer ranks with row shards, and generators that each want half of the columns.

Both sides also make the slips that real programs make. None may end in a pull that succeeds with
wrong weights.
"""

import mmap
import time

import numpy as np

import shardwire as sw

from . import transformed
from .buffers import allocate
from .stamps import POISON, places, stamp, stamps_in

TRAINERS = 2
SHAPES = {"wide": (64, 4096), "narrow": (2048, 16), "tiny": (2, 2)}
REPLICA_SIZE = 64
WAYS = ["patched", "relayed"]


class Weights(dict):
    """Tensors by name, in memory of every kind."""

    def __init__(self, dice, parts):
        self.mappings = []
        for name, part in parts.items():
            if dice.random() < 0.5:
                self[name] = allocate(dice, part.shape)
            else:
                self.mappings.append(mmap.mmap(-1, part.nbytes, mmap.MAP_PRIVATE))
                self[name] = np.frombuffer(self.mappings[-1], np.int64).reshape(part.shape)

    def offload(self):
        """Frees the pages where it can, so that the same addresses get new ones."""
        for mapping in self.mappings:
            mapping.madvise(mmap.MADV_DONTNEED)


def trainer(line, rank):
    """Versions count ticks from the job's start, so a restarted job publishes them again."""
    job, dice = line.look("job")["job"], line.random
    own = {name: np.split(places(shape), TRAINERS)[rank] for name, shape in SHAPES.items()}
    tensors, replica = Weights(dice, own), np.zeros(REPLICA_SIZE, np.int64)
    shards = {
        name: sw.LocalShard(tensor, SHAPES[name], (rank * len(tensor), 0))
        for name, tensor in tensors.items()
    }
    others = {name: one.copy() for name, one in transformed.shards_of(rank, 0).items()}
    for name, tensor in others.items():
        shards[name] = sw.LocalShard(tensor, transformed.SHAPES[name], (0, rank * transformed.CUT))
    snapshot, deltas = dice.random() < 0.5, rank == 0 or dice.random() < 0.7
    options = {"snapshot": snapshot, "deltas": deltas, "replicated": ["replica"], "run": job["run"]}
    publisher = sw.Publisher(shards | {"replica": replica}, **options)
    line.post(f"publisher/{rank}", handle=publisher.handle.to_bytes().hex())
    tick, version = line.patience / 16, 0
    while True:
        version = max(version + 1, int((line.ask("time") - job["began"]) / tick))
        slip = dice.choices([None, "unchanged", "offload", "replica", "write"], [12, 3, 3, 1, 1])[0]
        facts = {"version": version, "stamp": stamp(line.life, version), "job": job["run"]}
        with line.operation("publish", [], line.patience, rank=rank, slip=slip, **facts):
            if not snapshot:
                publisher.retract()
            if slip == "offload":
                tensors.offload()
            for name, tensor in tensors.items():
                np.add(own[name], facts["stamp"], out=tensor)
            for name, values in transformed.shards_of(rank, facts["stamp"]).items():
                others[name][:] = values
            replica[:] = version
            if slip == "replica":
                replica[dice.randrange(REPLICA_SIZE)] = -1 - rank
            publisher.publish(version, ["*"] if slip == "unchanged" else [])
        line.rest()
        if slip == "write":
            for tensor in tensors.values():
                tensor[:] = POISON
            for tensor in others.values():
                tensor += 1
        time.sleep(max(job["began"] + (version + 1) * tick - line.ask("time"), 0))


def stamps_by_trainer(tensors, wanted):
    seen = [set() for _ in range(TRAINERS)]
    for name, tensor in tensors.items():
        parts = zip(np.split(tensor, TRAINERS), np.split(wanted[name], TRAINERS), strict=True)
        for found, (words, where) in zip(seen, parts, strict=True):
            found.update(stamps_in(words, where))
    return [sorted(found) for found in seen]


def spoil(dice, tensors, others, subscriber):
    """Changes weights that the subscriber holds and relays, and mostly does not tell it."""
    if dice.random() < 0.2:
        subscriber.invalidate()
    if dice.random() < 0.3:
        tensors.offload()
    else:
        tensor = dice.choice([*tensors.values(), *others.values()])
        tensor.flat[dice.randrange(tensor.size)] ^= 1


def generator(line, _):
    """All want the same half, so that they relay."""
    wanted = {name: np.hsplit(places(shape), 2)[1] for name, shape in SHAPES.items()}
    tensors, replica = Weights(line.random, wanted), np.zeros(REPLICA_SIZE, np.int64)
    shards = {
        name: sw.LocalShard(tensor, SHAPES[name], (0, tensor.shape[1]))
        for name, tensor in tensors.items()
    }
    received = transformed.Received(line.random)
    shards |= received.shards | {"replica": replica}
    subscriber, sources, is_spoiled = None, [], False

    def look():
        seen = stamps_by_trainer(tensors, wanted)
        return {"seen": seen, "wrong": received.wrong_names(seen)}

    while True:
        posted = list(line.look("publisher/").values())
        if len(posted) < TRAINERS:
            line.rest()
            continue
        if posted != sources:
            sources = posted
            handles = [sw.PublisherHandle.from_bytes(bytes.fromhex(s["handle"])) for s in sources]
            subscriber = subscriber or sw.Subscriber(handles, shards, quantize=transformed.QUANTIZE)
            subscriber.set_sources(handles)
        timeout = line.timeout()
        with line.operation("pull", [one["life"] for one in sources], timeout) as findings:
            if line.random.random() < 0.3:
                subscriber.stage(timeout=timeout).get()
                findings["version"] = subscriber.commit()
            else:
                findings["version"] = subscriber.pull(timeout=timeout).get()
            findings |= look()
            findings["ways"] = [way for way in WAYS if subscriber.last_pull[f"{way}_bytes"]]
            findings["replica"] = np.unique(replica).tolist()
            is_spoiled = False
        at_result = [(one, one.copy()) for one in (tensors | received.tensors).values()]
        if findings["outcome"] != "ok" and not is_spoiled and (held := subscriber.version):
            line.tell("held", version=held, **look())
        line.rest()
        line.rest()
        if any((now != before).any() for now, before in at_result):
            line.tell("late_bytes", after="pull")
        if line.random.random() < 0.2:
            spoil(line.random, tensors, received.tensors, subscriber)
            is_spoiled = True
