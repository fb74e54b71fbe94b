"""Telling Shardwire of an allocator's segments, so that the tensors in one share a registration."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from . import _core, _runtime


@dataclass(frozen=True)
class Segment:
    """A stretch of mapped memory from which an allocator hands out tensors."""

    address: int
    size: int
    gpu: int | None = None
    """None for host memory."""
    expandable: bool = False
    """Whether parts of it may be unmapped, or added, while tensors live in other parts."""
    backing: int = 0
    """Equal in two scans only if the pages are the same. 0 is unknown; a GPU's driver is asked."""
    granule: int = 0
    """The unit in which an expandable segment is unmapped. 0 is a page."""


def torch_segments() -> list[Segment]:
    """The segments of PyTorch's caching allocator, for `set_scanner`."""
    import torch

    return [
        Segment(one["address"], one["total_size"], one["device"], one.get("is_expandable", False))
        for one in torch.cuda.memory._snapshot()["segments"]
    ]


def set_scanner(
    scan: Callable[[], Iterable[Segment]] | None,
    release_count: Callable[[], int] | None = None,
) -> None:
    """Replaces the scanner; None for no scanner. Both functions run on a thread of their own.

    `release_count` must rise after the allocator has unmapped or freed anything, and before it maps
    those addresses again. While it stands still, no scan is needed.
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
    """Unpins at once the memory that no tensor uses, such as what an allocator has freed."""
    _core.release_idle_registrations(_runtime.current().native)
