"""Telling Shardwire of an allocator's segments, so that the tensors in one share a registration."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from . import _core, _runtime


@dataclass(frozen=True)
class Segment:
    """A range of mapped memory from which an allocator hands out tensors. See `set_scanner`.

    Args:
        address: The address of its first byte.
        size: Its size in bytes.
        gpu: The index of its GPU, or `None` for host memory.
        expandable: Whether parts of it may be unmapped or added while tensors live in other parts.
            Otherwise one live tensor must keep all of it mapped.
        backing: A number that is equal in two scans only if the same pages are at this address. 0
            means unknown; for GPU memory, Shardwire then asks the driver.
        granule: The unit in which an expandable segment is unmapped, in bytes. 0 means a page.

    Threads:
        It is immutable, so any thread may use it.
    """

    address: int
    size: int
    gpu: int | None = None
    expandable: bool = False
    backing: int = 0
    granule: int = 0


def torch_segments() -> list[Segment]:
    """Lists the segments of PyTorch's CUDA caching allocator. Pass it to `set_scanner`.

    It reads `torch.cuda.memory._snapshot()`. It comes with no `release_count`, because a program
    can reset PyTorch's statistics. Shardwire checks the driver's allocation ids instead.

    Returns:
        The segments on all GPUs.

    Threads:
        Any thread may call it. It takes the allocator's lock while it holds the GIL. So it can
        deadlock with an allocator that calls back into Python, such as the one for vLLM's sleep
        mode.
    """
    import torch

    return [
        Segment(one["address"], one["total_size"], one["device"], one.get("is_expandable", False))
        for one in torch.cuda.memory._snapshot()["segments"]
    ]


def set_scanner(
    scan: Callable[[], Iterable[Segment]] | None,
    release_count: Callable[[], int] | None = None,
) -> None:
    """Tells Shardwire how to list an allocator's segments, replacing any earlier scanner.

    RDMA needs memory to be registered with the network card, which is slow. With a scanner,
    Shardwire registers a whole segment once, and all tensors in it share that registration. The
    page "Transports and memory" has the rules.

    If a scan raises or takes more than 5 s, Shardwire registers the tensors one by one.

    Args:
        scan: A function that returns the current segments, such as `torch_segments`. `None` removes
            the scanner.
        release_count: A function that returns a counter. The counter must rise after the allocator
            has unmapped or freed anything, and before it maps those addresses again. While it stays
            the same, Shardwire reuses registrations without a new scan.

    Raises:
        TypeError: An argument is neither callable nor `None`.

    Threads:
        Any thread may call it. Both functions run on one Python thread that Shardwire starts for
        them, and must not wait for any Shardwire operation.
    """
    if not all(one is None or callable(one) for one in (scan, release_count)):
        raise TypeError("a scanner is a function that gives Segments; pass one, or None")

    def answer(question: str) -> object:
        if release_count and question == "release_count":
            return release_count()
        return [
            [one.address, one.size, -1 if one.gpu is None else one.gpu]
            + [one.expandable, one.backing, one.granule]
            for one in (scan() if scan else [])
        ]

    runtime = _runtime.current()
    box = runtime.serve("scanner", answer) if scan else None
    _core.set_scanner(runtime.native, box, release_count is not None)


def release_idle_registrations() -> None:
    """Unpins the registered memory that no buffer or operation is using.

    Call it after an allocator has freed memory, as with `torch.cuda.empty_cache()`, if you need
    that memory back at once.

    Threads:
        Any thread may call it. It blocks until the registrations have ended.
    """
    _core.release_idle_registrations(_runtime.current().native)
