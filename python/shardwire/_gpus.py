"""Which GPU a thread works on."""

import sys
import threading

from . import _core
from ._futures import Future

_thread = threading.local()


def use_gpu(gpu: int | None) -> None:
    """Makes a GPU current on one of Shardwire's threads, for every library that uses CUDA."""
    # A thread starts on GPU 0, so that one needs no context until something uses it.
    if gpu is not None and gpu != getattr(_thread, "gpu", 0):
        _core.use_gpu(gpu)
        _thread.gpu = gpu


def current_gpu() -> int:
    """What "cuda" means on this thread."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_available():
        return int(torch.cuda.current_device())
    return int(getattr(_thread, "gpu", 0))


def warm_up_gpu(gpu: int | None = None) -> Future[None]:
    """Loads Shardwire's kernels on a GPU, by default the current one.

    That may wait for all work on the GPU. The first Buffer, Publisher or Subscriber there starts
    it too, so this is for waiting until it has ended, before the GPU gets busy.
    """
    return Future(_core.warm_up_gpu(current_gpu() if gpu is None else gpu))
