"""Shardwire from Python: buffers for one read, and weight sync for a reshard."""

import os
from typing import Any

import torch

import shardwire as sw

from .rank import Rank


class _Memory(Rank):
    def allocate(self, shape: tuple[int, int], dtype: torch.dtype) -> torch.Tensor:
        if self.settings["memory"] == "shareable":
            return sw.empty(shape, dtype)
        return super().allocate(shape, dtype)


class Read(_Memory):
    def offer(self) -> Any:
        self.buffer = sw.Buffer(self.tensors[0])
        return self.buffer.handle

    def connect(self, offers: list[Any]) -> None:
        self.source = offers[0]

    def receive(self) -> None:
        self.source.read_into(self.tensors[0]).get()


class Sync(_Memory):
    def describe_weights(self) -> None:
        shards = zip(self.tensors, self.job.shards[self.rank], strict=True)
        self.weights = {
            str(index): sw.LocalShard(tensor, shard.whole, shard.offset)
            for index, (tensor, shard) in enumerate(shards)
        }
        if self.settings["memory"] == "shared":
            sw.share(self.weights)
        self.version = 0

    def offer(self) -> Any:
        self.describe_weights()
        if not self.is_source:
            return None
        self.publisher = sw.Publisher(self.weights, snapshot=False)
        return self.publisher.handle

    def connect(self, offers: list[Any]) -> None:
        if not self.is_source:
            self.subscriber = sw.Subscriber(offers[: len(offers) // 2], self.weights)

    def poison(self) -> None:
        super().poison()
        if self.is_source:
            self.publisher.retract()

    def send(self) -> Any:
        self.version += 1
        self.publisher.publish(self.version)

    def receive(self) -> None:
        self.version += 1
        self.subscriber.pull(self.version).get()

    def staging_bytes(self) -> int:
        """With ordinary weights, the shareable memory that this process has made."""
        with os.scandir("/proc/self/fd") as files:
            own = [one for one in files if "memfd:shardwire" in os.path.realpath(one)]
        return sum({one.stat().st_ino: one.stat().st_size for one in own}.values())


class FirstSync(Sync):
    """The readers start once the sources have published, and the two times are added."""

    sends_first = True

    def offer(self) -> Any:
        sw.init()
        self.describe_weights()

    def connect(self, offers: list[Any]) -> None:
        pass

    def poison(self) -> None:
        Rank.poison(self)

    def send(self) -> Any:
        self.publisher = sw.Publisher(self.weights, snapshot=False)
        self.publisher.publish(1)
        return self.publisher.handle

    def receive(self) -> None:
        self.subscriber = sw.Subscriber(self.sent, self.weights)
        self.subscriber.pull(1).get()
