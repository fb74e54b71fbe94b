"""The handles of publishers. Pickled handles name this module, so the class must stay here."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from . import _core


@dataclass(frozen=True, repr=False)
class PublisherHandle:
    """Refers to a publisher. Get one from `Publisher.handle`, `CheckpointSource.handle` or `named`.

    It is a plain value, which you can pickle, compare and hash. It does not keep the publisher
    open, and it goes stale when the publisher closes, unless it comes from `named`.

    Threads:
        It is immutable, so any thread may use it. None of its methods contacts the publisher.
    """

    _bytes: bytes

    @classmethod
    def named(cls, address: str, name: str) -> Self:
        """Makes a handle to whichever publisher has a given name at an address.

        A pull waits for that publisher to appear, and follows it through restarts. Give the
        publisher's process a fixed port with the `listen` setting.

        Args:
            address: Where the publisher's process listens, as `"HOST:PORT"`.
            name: The `name` that was given to `Publisher` or `open_checkpoint`.

        Returns:
            The handle.

        Raises:
            ArgumentError: The address is malformed.
        """
        return cls(_core.named_publisher(address, name))

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Restores a handle.

        Args:
            data: What `to_bytes` returned, in Python or in C++.

        Returns:
            An equal handle.

        Raises:
            Error: `data` is not a publisher's handle that this release can read.
        """
        _core.describe_publisher(bytes(data))
        return cls(bytes(data))

    def to_bytes(self) -> bytes:
        """Returns the handle as bytes, in the same format as C++ uses."""
        return self._bytes

    def __repr__(self) -> str:
        return f"<shardwire.PublisherHandle at {_core.describe_publisher(self._bytes)}>"


def as_sources(handles: Iterable[PublisherHandle]) -> list[bytes]:
    given = list(handles) if isinstance(handles, Iterable) else [handles]
    for one in given:
        if not isinstance(one, PublisherHandle):
            raise TypeError(f"a source is a {type(one).__name__}; pass each publisher's .handle")
    return [one.to_bytes() for one in given]
