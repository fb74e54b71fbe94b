"""The other end of a transport. Like the test, it reaches Shardwire only through PyTorch."""

import os

import torch
import torch.distributed as dist
from torch.distributed import _transport


def connected_through(store_path, rank):
    store = dist.FileStore(str(store_path), 2)
    if hasattr(_transport, "new_transport_rank"):  # PyTorch 2.15
        return _transport.new_transport_rank(
            "shardwire", store=store, rank=rank, peer_rank=1 - rank
        )
    transport = _transport.new_transport("shardwire")
    transport.connect_rank(1 - rank, store=store, rank=rank, tag="test", timeout=60)
    return transport


class Peer:
    def __init__(self, back_end="auto"):
        os.environ["SHARDWIRE_TRANSPORT"] = back_end

    def open(self):
        self.transport = _transport.new_transport("shardwire", "cpu")
        return self.transport.bind()

    def meet(self, store_path):
        self.transport = connected_through(store_path, rank=1)

    def register(self, values=None):
        if values is not None:
            self.tensor = torch.tensor(values, dtype=torch.float32)
        self.memory = self.transport.register_memory(self.tensor)
        return self.memory.to_remote_buffer().serialize()

    def values(self):
        return self.tensor.tolist()

    def unregister(self):
        self.transport.unregister_memory(self.memory)

    def close(self):
        self.transport.close()

    def pid(self):
        return os.getpid()
