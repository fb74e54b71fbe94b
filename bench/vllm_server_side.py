"""What vllm_update.py adds to `vllm serve`: a clock for pauses, and methods for the workers."""

import ctypes
import datetime
import math
import os
import time
import zlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist


def join_broadcasts(store: str, rank: int, size: int) -> Any:
    """A gloo group of the first trainer rank and the workers, apart from their own groups."""
    return dist.ProcessGroupGloo(
        dist.FileStore(store, size), rank, size, datetime.timedelta(0, 300)
    )


def release_free_memory() -> int:
    """So that what malloc has kept cannot hide a later allocation. It gives the process's id."""
    ctypes.CDLL(None).malloc_trim(0)
    return os.getpid()


class PauseClock:
    """ASGI middleware. GET /longest_call gives the seconds of the longest request since it was last
    asked. The engine does not decode while its workers serve one."""

    def __init__(self, app: Any) -> None:
        self.app = app
        self.longest = 0.0

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope.get("path") == "/longest_call":
            await send({"type": "http.response.start", "status": 200})
            await send({"type": "http.response.body", "body": str(self.longest).encode()})
            self.longest = 0.0
        else:
            started = time.monotonic()
            await self.app(scope, receive, send)
            self.longest = max(self.longest, time.monotonic() - started)


class WorkerMethods:
    """vLLM mixes this into each worker."""

    model_runner: Any
    model_config: Any
    device: Any
    rank: int

    def bench_join(self, store: str, size: int, shapes: dict[str, list[int]]) -> None:
        self._broadcasts = join_broadcasts(store, 1 + self.rank, size)
        self._shapes = shapes
        # Tensors arrive in two buffers by turns, each as large as the largest that it takes.
        sizes = [math.prod(shape) for shape in shapes.values()]
        self._buffers = [torch.empty(max(sizes[turn::2]), dtype=torch.bfloat16) for turn in (0, 1)]

    def bench_receive(self) -> None:
        from vllm.model_executor.model_loader.reload import finish_reload, start_reload
        from vllm.model_executor.model_loader.reload.direct import reloads_directly

        def arriving() -> Iterator[tuple[str, torch.Tensor]]:
            """Each tensor is loaded while the next one arrives."""
            earlier: list[tuple[str, torch.Tensor]] = []
            for number, (name, shape) in enumerate(self._shapes.items()):
                tensor = self._buffers[number % 2][: math.prod(shape)].view(shape)
                arrival = self._broadcasts.broadcast(tensor, 0)
                yield from earlier
                arrival.wait()
                # A layerwise reload keeps a layer's tensors until it has them all.
                earlier = [(name, tensor if is_direct else tensor.clone())]
            yield from earlier

        model = self.model_runner.get_model()
        is_direct = reloads_directly(model)
        start_reload(model)
        model.load_weights(arriving())
        finish_reload(model, self.model_config, self.device)

    def bench_checksums(self) -> list[int]:
        parameters = self.model_runner.get_model().parameters()
        return [
            zlib.crc32(one.detach().contiguous().view(torch.uint8).numpy()) for one in parameters
        ]

    def bench_memcpy(self) -> list[float]:
        """The bytes of this worker's weights, and the seconds in which it copies as many."""
        size = sum(one.nbytes for one in self.model_runner.get_model().parameters())
        source, target = torch.ones(2, size, dtype=torch.uint8)
        for _ in range(2):  # The first copy is a warm-up.
            dist.barrier()
            started = time.monotonic()
            ctypes.memmove(target.data_ptr(), source.data_ptr(), size)
            seconds = time.monotonic() - started
        return [size, seconds]

    def bench_release_free_memory(self) -> int:
        return release_free_memory()
