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
    """Starts loading Shardwire's CUDA kernels on a GPU.

    Loading may wait for all work that is queued on the GPU. The first `Buffer`, `Publisher` or
    `Subscriber` there starts it anyway. Wait for this call during start-up, so that loading is over
    before the GPU gets busy.

    Args:
        gpu: The GPU's index. The default is the calling thread's current GPU.

    Returns:
        A future that is done when the kernels are loaded.

    Raises:
        Error: From the future, if there is no such GPU, no driver, or no CUDA support in this
            build.

    Threads:
        Any thread may call it. It may block while CUDA starts, but does not wait for the loading.
    """
    return Future(_core.warm_up_gpu(current_gpu() if gpu is None else gpu))
