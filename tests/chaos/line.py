"""A member's line to the driver, which no fault cuts.

The driver stamps the start of an operation before it answers, and the end after it has heard of it.
So recorded intervals contain the real ones, and hosts need no common clock.
"""

import contextlib
import json
import os
import random
import time
from pathlib import Path

import shardwire as sw


class Line:
    def __init__(self, connection, life, seed, patience):
        self.stream = connection.makefile("rw")
        self.life = life
        self.random = random.Random(f"{seed} {life}")
        self.patience = patience
        self.next_census = 0

    def tell(self, kind, **facts):
        print(json.dumps({"kind": kind, **facts}), file=self.stream, flush=True)

    def ask(self, kind, **facts):
        self.tell(kind, **facts, wants_answer=True)
        return json.loads(self.stream.readline())

    def post(self, key, **value):
        self.tell("post", key=key, value=value | {"life": self.life})

    def look(self, prefix):
        """The latest post under each key that starts so, by key."""
        return self.ask("look", prefix=prefix)

    def timeout(self, dice=None):
        """Mostly long enough for anything, and else short enough to cut an operation off."""
        dice = dice or self.random
        return self.patience * (1 if dice.random() < 0.6 else 10 ** dice.uniform(-4.5, -1.5))

    @contextlib.contextmanager
    def operation(self, name, peers, timeout, **facts):
        """Gives a dict for what was seen. `peers` are the lives that it depends on."""
        self.ask("begin", name=name, peers=peers, timeout=timeout, **facts)
        findings = {"outcome": "ok"}
        try:
            yield findings
        except sw.Error as failure:
            findings |= {"outcome": type(failure).__name__, "message": str(failure)}
        self.tell("end", **findings)

    def rest(self):
        time.sleep(self.patience * self.random.uniform(0, 0.03))
        if time.monotonic() > self.next_census:
            self.next_census = time.monotonic() + self.patience / 4
            self.tell("census", **census())


def census():
    transfers = sw.metrics()["transfers"]
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
    return {
        "resident_bytes": resident,
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
        "mappings": Path("/proc/self/maps").read_text().count("\n"),
        "registered_bytes": transfers["registered_bytes"],
        "transports": [name for name, size in transfers["bytes_by_transport"].items() if size],
    }
