"""Turns a change in a framework's interface into an error that says which release to use."""

import contextlib
import importlib.metadata
from collections.abc import Iterator

from .._errors import Error


@contextlib.contextmanager
def interface_of(distribution: str, tested: str) -> Iterator[None]:
    """Encloses the imports and look-ups of what an adapter needs from a framework.

    `tested` names the releases that the adapter has been run with.
    """
    try:
        yield
    except (ImportError, AttributeError) as failure:
        release = next(iter(importlib.metadata.distributions(name=distribution)), None)
        if release is None:
            raise Error(f"{distribution} is not installed; install its release {tested}") from None
        raise Error(
            f"{distribution} {release.version} lacks something that Shardwire uses ({failure}); "
            f"install its release {tested}, with which Shardwire has been run"
        ) from failure
