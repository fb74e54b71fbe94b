"""A trainer and generators of a small Llama, each in a process of its own."""

import json
import multiprocessing
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

import shardwire as sw

from .network import Host

HIDDEN, INNER, HEADS, LAYERS = 1024, 4096, 8, 4
# The shape of each matrix, and the dimension that tensor parallelism cuts.
LAYER = {f"self_attn.{one}_proj": ((HIDDEN, HIDDEN), int(one == "o")) for one in "qkvo"} | {
    "mlp.gate_proj": ((INNER, HIDDEN), 0),
    "mlp.up_proj": ((INNER, HIDDEN), 0),
    "mlp.down_proj": ((HIDDEN, INNER), 1),
}
MATRICES = {
    f"model.layers.{layer}.{name}.weight": form
    for layer in range(LAYERS)
    for name, form in LAYER.items()
}
MODEL_BYTES = sum(2 * rows * columns for (rows, columns), _ in MATRICES.values())


def save_model(folder: Path) -> None:
    """For `shardwire plan`, which reads only the shapes."""
    tensors = {name: torch.zeros(one[0], dtype=torch.bfloat16) for name, one in MATRICES.items()}
    save_file(tensors, folder / "model.safetensors")
    config = {"model_type": "llama", "hidden_size": HIDDEN, "num_attention_heads": HEADS}
    (folder / "config.json").write_text(json.dumps(config | {"num_key_value_heads": HEADS}))


class Trainer:
    def __init__(self, deltas: bool) -> None:
        self.tensors = {
            name: torch.randn(shape).mul(0.02).bfloat16() for name, (shape, _) in MATRICES.items()
        }
        self.publisher = sw.Publisher(self.tensors, snapshot=False, deltas=deltas)
        self.version = 0

    def handle(self) -> bytes:
        return self.publisher.handle.to_bytes()

    def step(self, changed: float) -> None:
        """Gives that share of the elements, at random places, new random values."""
        self.publisher.retract()
        for tensor in self.tensors.values():
            is_changed = torch.rand(tensor.shape) < changed
            tensor[is_changed] = torch.randn(int(is_changed.sum())).mul(0.02).bfloat16()
        self.version += 1
        self.publisher.publish(self.version)


class Generator:
    def __init__(self, source: bytes, rank: int, ranks: int, format: str | None) -> None:
        sources = [sw.PublisherHandle.from_bytes(source)]
        quantize = {"*": format} if format else None
        shards = {}
        for name, dtype, shape in sw.list_offered(sources, quantize=quantize):
            own, offset = list(shape), [0] * len(shape)
            if ranks > 1:
                cut = MATRICES[name][1]
                own[cut] //= ranks
                offset[cut] = rank * own[cut]
            tensor = torch.zeros(own, dtype=getattr(torch, dtype))
            shards[name] = sw.LocalShard(tensor, shape, offset)
        self.subscriber = sw.Subscriber(sources, shards, quantize=quantize)

    def pull(self) -> float:
        """Gives the time at which it ended."""
        self.subscriber.pull(timeout=120).get()
        return time.monotonic()

    def pause(self) -> float:
        """Stages, and gives the seconds that the commit takes."""
        self.subscriber.stage().get()
        started = time.monotonic()
        self.subscriber.commit()
        return time.monotonic() - started

    def verify(self) -> None:
        self.subscriber.verify().get()


def _serve(line: Connection, host: Host, make: Callable[..., object], arguments: Any) -> None:
    host.enter()
    own = make(*arguments)
    while True:
        method, given = line.recv()
        line.send(getattr(own, method)(*given))


class Rank:
    """Has the methods of `make(*arguments)` called in a new process on that host."""

    def __init__(self, host: Host, make: Callable[..., object], *arguments: Any) -> None:
        self.host = host
        self._line, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("fork").Process(
            target=_serve, args=(theirs, host, make, arguments), daemon=True
        )
        self.process.start()
        theirs.close()

    def start(self, method: str, *arguments: Any) -> None:
        self._line.send((method, arguments))

    def result(self) -> Any:
        return self._line.recv()

    def call(self, method: str, *arguments: Any) -> Any:
        self.start(method, *arguments)
        return self.result()

    def end(self) -> None:
        self.process.kill()
        self.process.join()
