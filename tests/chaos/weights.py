"""Two trainer ranks with row shards, and generators that each want half of the columns."""

import time

import numpy as np

import shardwire as sw

from .buffers import allocate
from .stamps import places, stamp, stamps_in

TRAINERS = 2
SHAPES = {"wide": (64, 4096), "narrow": (2048, 16), "tiny": (2, 2)}


def trainer(line, rank):
    """Versions count ticks from the job's start, so a restarted job publishes them again."""
    job = line.look("job")["job"]
    own = {name: np.split(places(shape), TRAINERS)[rank] for name, shape in SHAPES.items()}
    tensors = {name: allocate(line.random, part.shape) for name, part in own.items()}
    shards = {
        name: sw.LocalShard(tensor, SHAPES[name], (rank * len(tensor), 0))
        for name, tensor in tensors.items()
    }
    snapshot = line.random.random() < 0.5
    publisher = sw.Publisher(shards, snapshot=snapshot)
    line.post(f"publisher/{rank}", handle=publisher.handle.to_bytes().hex())
    tick, version = line.patience / 16, 0
    while True:
        version = max(version + 1, int((line.ask("time") - job["began"]) / tick))
        facts = {"version": version, "stamp": stamp(line.life, version), "job": job["began"]}
        with line.operation("publish", [], line.patience, rank=rank, **facts):
            if not snapshot:
                publisher.retract()
            for name, tensor in tensors.items():
                np.add(own[name], facts["stamp"], out=tensor)
            publisher.publish(version)
        line.rest()
        time.sleep(max(job["began"] + (version + 1) * tick - line.ask("time"), 0))


def stamps_by_trainer(tensors, wanted):
    seen = [set() for _ in range(TRAINERS)]
    for name, tensor in tensors.items():
        parts = zip(np.split(tensor, TRAINERS), np.split(wanted[name], TRAINERS), strict=True)
        for found, (words, where) in zip(seen, parts, strict=True):
            found.update(stamps_in(words, where))
    return [sorted(found) for found in seen]


def generator(line, _):
    """All want the same half, so that they relay."""
    wanted = {name: np.hsplit(places(shape), 2)[1] for name, shape in SHAPES.items()}
    tensors = {name: allocate(line.random, part.shape) for name, part in wanted.items()}
    shards = {
        name: sw.LocalShard(tensor, SHAPES[name], (0, tensor.shape[1]))
        for name, tensor in tensors.items()
    }
    subscriber, sources = None, []
    while True:
        posted = list(line.look("publisher/").values())
        if len(posted) < TRAINERS:
            line.rest()
            continue
        if posted != sources:
            sources = posted
            handles = [sw.PublisherHandle.from_bytes(bytes.fromhex(s["handle"])) for s in sources]
            subscriber = subscriber or sw.Subscriber(handles, shards)
            subscriber.set_sources(handles)
        timeout = line.timeout()
        with line.operation("pull", [one["life"] for one in sources], timeout) as findings:
            if line.random.random() < 0.3:
                subscriber.stage(timeout=timeout).get()
                findings["version"] = subscriber.commit()
            else:
                findings["version"] = subscriber.pull(timeout=timeout).get()
            findings["seen"] = stamps_by_trainer(tensors, wanted)
        at_result = {name: tensor.copy() for name, tensor in tensors.items()}
        if findings["outcome"] != "ok" and (held := subscriber.version) is not None:
            line.tell("held", version=held, seen=stamps_by_trainer(tensors, wanted))
        line.rest()
        line.rest()
        if any((tensors[name] != before).any() for name, before in at_result.items()):
            line.tell("late_bytes", after="pull")
