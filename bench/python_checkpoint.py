"""One TP rank loads its shard from the page cache, in turns with safetensors' `get_slice`."""

import argparse
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save_file

import shardwire as sw

THREADS = len(os.sched_getaffinity(0))
HIDDEN, INTERMEDIATE, KEYS, VOCABULARY = 2048, 8192, 512, 32000
# Each tensor's shape, and the dimension that TP cuts.
LAYER = {
    "self_attn.q_proj": ((HIDDEN, HIDDEN), 0),
    "self_attn.k_proj": ((KEYS, HIDDEN), 0),
    "self_attn.v_proj": ((KEYS, HIDDEN), 0),
    "self_attn.o_proj": ((HIDDEN, HIDDEN), 1),
    "mlp.gate_proj": ((INTERMEDIATE, HIDDEN), 0),
    "mlp.up_proj": ((INTERMEDIATE, HIDDEN), 0),
    "mlp.down_proj": ((HIDDEN, INTERMEDIATE), 1),
    "input_layernorm": ((HIDDEN,), None),
    "post_attention_layernorm": ((HIDDEN,), None),
}
Model = dict[str, tuple[tuple[int, ...], int | None]]


class Shard(NamedTuple):
    tensor: torch.Tensor
    shape: tuple[int, ...]
    place: tuple[slice, ...]


Shards = dict[str, Shard]


def llama(layers: int) -> Model:
    model: Model = {
        "model.embed_tokens.weight": ((VOCABULARY, HIDDEN), 0),
        "model.norm.weight": ((HIDDEN,), None),
        "lm_head.weight": ((VOCABULARY, HIDDEN), 0),
    }
    for layer in range(layers):
        model |= {f"model.layers.{layer}.{name}.weight": form for name, form in LAYER.items()}
    return model


def random_bits(shape: tuple[int, ...]) -> torch.Tensor:
    words = torch.empty(*shape[:-1], shape[-1] // 4, dtype=torch.int64)
    return words.random_().view(torch.bfloat16)


def second_rank(model: Model, ranks: int) -> Shards:
    shards = {}
    for name, (shape, cut) in model.items():
        place = tuple(
            slice(size // ranks, 2 * size // ranks) if dimension == cut else slice(0, size)
            for dimension, size in enumerate(shape)
        )
        sizes = [one.stop - one.start for one in place]
        shards[name] = Shard(torch.zeros(sizes, dtype=torch.bfloat16), shape, place)
    return shards


def with_shardwire(path: Path, shards: Shards) -> None:
    own = {
        name: sw.LocalShard(tensor, shape, [one.start for one in place])
        for name, (tensor, shape, place) in shards.items()
    }
    with sw.open_checkpoint(path) as source, sw.Subscriber([source.handle], own) as subscriber:
        subscriber.pull().get()


def with_get_slice(path: Path, shards: Shards, pool: ThreadPoolExecutor | None = None) -> None:
    with safe_open(path, "pt") as file:

        def load(name: str) -> None:
            shards[name].tensor.copy_(file.get_slice(name)[shards[name].place])

        list((pool.map if pool else map)(load, shards))


def measure(path: Path, whole: dict[str, torch.Tensor], shards: Shards, rounds: int) -> object:
    right = {name: whole[name][one.place].clone() for name, one in shards.items()}

    def copy(name: str) -> None:
        shards[name].tensor.copy_(right[name])

    with ThreadPoolExecutor(THREADS, initializer=torch.set_num_threads, initargs=(1,)) as pool:
        # Each with the number of threads that PyTorch may use for one copy.
        ways: dict[str, tuple[int, Callable[[], object]]] = {
            "shardwire": (1, lambda: with_shardwire(path, shards)),
            "get_slice": (THREADS, lambda: with_get_slice(path, shards)),
            "get_slice_in_pool": (1, lambda: with_get_slice(path, shards, pool)),
            "get_slice_on_one_thread": (1, lambda: with_get_slice(path, shards)),
            "copy_from_memory": (1, lambda: list(pool.map(copy, shards))),
        }
        times: dict[str, list[tuple[float, float]]] = {way: [] for way in ways}
        for _ in range(rounds + 1):
            for way, (threads, load) in ways.items():
                torch.set_num_threads(1)
                for one in shards.values():
                    one.tensor.zero_()
                torch.set_num_threads(threads)
                started, used = time.perf_counter(), time.process_time()
                load()
                times[way].append((time.perf_counter() - started, time.process_time() - used))
                torch.set_num_threads(1)
                for name, one in shards.items():
                    if not torch.equal(one.tensor.view(torch.int64), right[name].view(torch.int64)):
                        raise SystemExit(f"{way} loaded wrong values into {name}")

    def medians(column: int) -> dict[str, float]:
        return {
            way: round(1e3 * statistics.median(one[column] for one in taken[1:]), 1)
            for way, taken in times.items()
        }

    wall = medians(0)
    best = min(ms for way, ms in wall.items() if way.startswith("get_slice"))
    return {
        "bytes": sum(one.tensor.nbytes for one in shards.values()),
        "ms": wall,
        "cpu_ms": medians(1),
        "speedup_over_best_get_slice": round(best / wall["shardwire"], 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--tp", type=int, nargs="+", default=[2, 4, 8])
    parser.add_argument("--folder", help="where to write the checkpoint")
    flags = parser.parse_args()
    model = llama(flags.layers)
    whole = {name: random_bits(shape) for name, (shape, _) in model.items()}
    with tempfile.TemporaryDirectory(dir=flags.folder) as folder:
        path = Path(folder, "model.safetensors")
        save_file(whole, path)
        with path.open("rb") as file:
            os.fsync(file.fileno())  # Or the disk would be written during the rounds.
        report: dict[str, object] = {
            "safetensors": version("safetensors"),
            "threads": THREADS,
            "file_bytes": path.stat().st_size,
        }
        for ranks in flags.tp:
            report[f"tp={ranks}"] = measure(path, whole, second_rank(model, ranks), flags.rounds)
    print(json.dumps(report))


if __name__ == "__main__":
    main()
