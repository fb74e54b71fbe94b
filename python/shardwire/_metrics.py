from typing import Any

from . import _runtime
from ._futures import Future


def metrics() -> dict[str, Any]:
    """Returns this process's counters, which `shardwire top --json` also shows.

    The keys are:

    - `transfers`: a dict of the transfer engine's counters, such as `bytes_by_transport`,
      `registrations`, `registered_bytes`, `buffers`, `retries`, `failed_transfers` and
      `tcp_fallbacks`. It has the fields of `counters` in the C++ reference.
    - `leases`: how many leases readers now hold at this process's publishers and relays.
    - `revoked_leases`: how many leases its open publishers have taken back from readers.
    - `failed_pulls`: how many pulls of its open subscribers have failed.
    - `offered_versions`, `held_versions`: lists of the versions that its publishers offer, and that
      its subscribers hold.
    - `calls`, `failed_calls`: how many calls its actors have been sent, and how many of those
      failed.
    - `parties`: a dict for each publisher and subscriber, with `is_publisher`, `name`, `version`,
      `lag`, `versions_per_minute`, `pull_bytes_per_second` and `leases`.

    Returns:
        A dict of plain values, which `json.dumps` accepts.

    Threads:
        Any thread may call it. It blocks briefly while the figures are collected.
    """
    return Future[dict[str, Any]](_runtime.current().native.metrics()).get()
