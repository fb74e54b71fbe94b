"""Members that expose memory, drop and reuse it, and read and write each other's."""

import itertools
import mmap

import numpy as np

import shardwire as sw

from .stamps import POISON, Quarantine, places, stamp, stamps_in

LANES = 8
SLOTS = 4


def allocate(dice, shape):
    kind = dice.choice(["shareable", "heap", "mapping"])
    if kind == "mapping":
        return np.frombuffer(mmap.mmap(-1, 8 * shape[0] * shape[1]), np.int64).reshape(shape)
    return sw.empty(shape, "int64") if kind == "shareable" else np.empty(shape, np.int64)


class Owner:
    """Dropped buffers stay on the board for as long again as they lived."""

    def __init__(self, line, rank):
        self.line = line
        self.rank = rank
        self.live = []
        self.numbers = itertools.count()

    def churn(self):
        dice, number = self.line.random, next(self.numbers)
        mark, writable = stamp(self.line.life, number), dice.random() < 0.3
        memory = allocate(dice, (LANES, dice.choice([1, 512, 4096, 40_000])))
        memory[:] = places(memory.shape) + mark
        buffer = sw.Buffer(memory, writable, name=f"buffer {number}")
        self.live.append((buffer, memory, mark))
        key, handle = f"buffer/{self.rank}/{number % (2 * SLOTS)}", buffer.handle.to_bytes().hex()
        self.line.post(key, handle=handle, stamp=mark, writable=writable)
        if len(self.live) > SLOTS:
            self.drop(*self.live.pop(0))

    def drop(self, buffer, memory, mark):
        with self.line.operation("drop", [], self.line.patience, stamp=mark):
            buffer.drop()
        if (memory == POISON).any():
            self.line.tell("late_bytes", after="write")
        memory[:] = 0


def read(line, quarantine, posted, handle, index, expected):
    where, timeout = places(handle.shape)[index], line.timeout()
    out = allocate(line.random, where.shape)
    facts = {"stamp": posted["stamp"], "expected": expected}
    with line.operation("read", [posted["life"]], timeout, **facts) as findings:
        handle[index].read_into(out, timeout=timeout).get()
        findings["seen"] = stamps_in(out, where)
    quarantine.add(out, "read")


def write(line, quarantine, posted, handle):
    """A lane is written once, since a failed write may land at any later time."""
    lane = line.ask("count", key=str(posted["stamp"]))
    if lane >= LANES:
        return
    index, timeout, mark = np.s_[lane : lane + 1], line.timeout(), stamp(line.life, 1 << 19)
    source = places(handle.shape)[index] + mark
    with line.operation("write", [posted["life"]], timeout, stamp=posted["stamp"]) as findings:
        handle[index].write_from(source, timeout=timeout).get()
    quarantine.add(source, "write")
    if findings["outcome"] == "ok":
        read(line, quarantine, posted, handle, index, mark)


def use_some_buffer(line, quarantine):
    if offers := list(line.look("buffer/").values()):
        posted = line.random.choice(offers)
        handle = sw.Handle.from_bytes(bytes.fromhex(posted["handle"]))
        if posted["writable"]:
            write(line, quarantine, posted, handle)
        else:
            index = line.random.choice(
                [np.s_[:], np.s_[1::3], np.s_[:, : handle.shape[1] // 2 + 1]]
            )
            read(line, quarantine, posted, handle, index, posted["stamp"])


def churner(line, rank):
    owner, quarantine = Owner(line, rank), Quarantine(line)
    while True:
        owner.churn()
        for _ in range(5):
            use_some_buffer(line, quarantine)
            line.rest()


def stranger(line, _):
    """It has the handles, and another token."""
    sw.init(token="not the token of the others")
    quarantine = Quarantine(line)
    while True:
        use_some_buffer(line, quarantine)
        for _ in range(10):
            line.rest()
