"""Who takes part, and with which settings. A path is "host" or "tcp"."""

import importlib
import os
from functools import partial
from pathlib import Path
from typing import Any

from .crews import PlainCrew
from .heats import Contestant, Makers
from .programs import Iperf, TimedReads, Ucx

# Ray's put copies with six threads and has no setting for it, so no system gets more.
THREADS = min(6, len(os.sched_getaffinity(0)))
MEMORIES = ["shareable", "ordinary"]

UCX_VARIABLES = {
    "host": {},
    "tcp": {"UCX_TLS": "tcp"},
}


def _transport(path: str) -> str:
    return "auto" if path == "host" else path


def _threads_of_each(ranks: int) -> int:
    return max(THREADS // (ranks // 2), 1)


def _variables(transport: str, ranks: int) -> dict[str, str]:
    threads = str(_threads_of_each(ranks))
    return {"SHARDWIRE_TRANSPORT": transport, "SHARDWIRE_COPY_THREADS": threads}


def _hosted(crew: str, kind: str, ranks: int, settings: dict[str, Any]) -> Contestant:
    """Imported late, so that a peer that is missing costs only its own results."""
    module, name = crew.split(".")
    made: Contestant = getattr(importlib.import_module(f"comparison.{module}"), name)(
        kind, ranks, settings
    )
    return made


def shardwire_in_python(path: str, ranks: int, memory: str, sync: str = "Sync") -> PlainCrew:
    kind = f"with_shardwire.{'Read' if ranks == 2 else sync}"
    variables = _variables(_transport(path), ranks)
    return PlainCrew(kind, ranks, {"memory": memory, "environment": variables})


def shardwire_in_cpp(build: Path, path: str) -> Makers:
    program, variables = build / "bin/timed_reads", _variables(_transport(path), 2)
    return {
        f"Shardwire, {memory}": partial(TimedReads, program, "read", memory, variables)
        for memory in MEMORIES
    }


def libraries(path: str, ranks: int, largest_bytes: int) -> Makers:
    """All on ordinary PyTorch tensors."""
    threads = {"torch_threads": _threads_of_each(ranks)}
    mooncake = {"MC_FORCE_TCP": "1", "MC_TCP_ENABLE_CONNECTION_POOL": "1", "MC_LOG_LEVEL": "ERROR"}
    mooncake |= {"MC_TCP_SLICE_SIZE": str(1 << 20), "MC_TCP_BIND_ADDRESS": "127.0.0.1"}
    mooncake |= {"MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "16384"}
    nixl = UCX_VARIABLES[path] | {"NIXL_LOG_LEVEL": "ERROR"}
    monarch = {"rdma_allow_tcp_fallback": True}
    ray = {"nodes": 1 if path == "host" else 2, "store_bytes": 2 * largest_bytes + (1 << 29)}
    store = {"transport": "SharedMemory" if path == "host" else "Gloo"}
    hosted: dict[str, tuple[str, str, dict[str, Any]]] = {
        "gloo": ("crews.PlainCrew", "with_gloo.Gloo", {}),
        "NIXL": ("crews.PlainCrew", "with_nixl.Nixl", {"environment": nixl, "polls": True}),
        "Mooncake": ("crews.PlainCrew", "with_mooncake.Mooncake", {"environment": mooncake}),
        "Monarch": ("with_monarch.MonarchCrew", "with_monarch.Buffers", {"configure": monarch}),
        "TorchStore": ("with_monarch.StoreCrew", "with_monarch.Store", store),
        "Ray": ("with_ray.RayCrew", "with_ray.Objects", ray),
    }
    return {
        name: partial(_hosted, crew, kind, ranks, threads | settings)
        for name, (crew, kind, settings) in hosted.items()
    }


def ucx(build: Path, path: str) -> Makers:
    program = build / "ucx/bin/ucx_perftest"
    makers: Makers = {"UCX": partial(Ucx, program, UCX_VARIABLES[path])}
    if path == "host":  # Memory that UCX allocates and the reader maps, like our shareable kind.
        variables = {"UCX_TLS": "posix,self", "UCX_ALLOC_PRIO": "md:posix"}
        makers["UCX, mapped"] = partial(Ucx, program, variables)
    return makers


def limit(build: Path, path: str) -> Makers:
    if path == "tcp":
        return {"iperf3": Iperf}
    program = build / "bin/timed_reads"
    return {"memcpy": partial(TimedReads, program, "memcpy", "shareable", _variables("auto", 2))}


def bare_loop(path: str) -> Makers:
    """The reference job as nothing but the system calls that move ordinary memory."""
    kind = "ProcessReads" if path == "host" else "Sockets"
    return {"bare loop": partial(PlainCrew, f"with_system_calls.{kind}", 4, {})}
