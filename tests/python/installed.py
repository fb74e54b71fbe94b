"""Runs where the package is installed, and neither NumPy nor PyTorch is."""

from importlib.metadata import distribution
from importlib.util import find_spec

import shardwire as sw

adapters = [one for one in distribution("shardwire").entry_points if "integrations" in one.module]
assert len(adapters) == 3 and all(find_spec(one.module) for one in adapters)


class Reader(sw.Actor):
    @sw.endpoint
    def read(self, handle):
        out = sw.empty(3, "uint8")
        handle.read_into(out).get()
        return bytes(memoryview(out)) * 100_000


with sw.spawn_procs({"n": 1}) as procs, sw.Buffer(b"abc") as buffer:
    assert procs.spawn("reader", Reader).read.call_one(buffer.handle).get() == b"abc" * 100_000

    weights, pulled = sw.empty(3, "uint8"), sw.empty(3, "uint8")
    memoryview(weights)[:] = b"xyz"
    publisher = sw.Publisher({"w": weights}, snapshot=True)
    publisher.publish(1)
    assert sw.Subscriber([publisher.handle], {"w": pulled}).pull().get() == 1
    assert bytes(memoryview(pulled)) == b"xyz"
