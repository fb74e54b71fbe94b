"""The memory and time of `shardwire reshard`, from a Hugging Face folder through two layouts and
back, on a 0.6 GB and a 6 GB model. It fails if a process holds too much or a byte changes."""

import argparse
import json
import math
import os
import random
import shutil
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
STEPS = {
    "folder to tp=4": ["--from", "fsdp=2", "--to", "tp=4"],
    "tp=4 to vLLM's tp=2": ["--to", f"{ROOT}/config/layouts/vllm-llama.json:tp=2"],
    "vLLM's tp=2 to folder": ["--format", "hf"],
}
BLOCK = 4 << 20
NOISE = memoryview(random.Random(0).randbytes(2 * BLOCK))


@dataclass
class Llama:
    """Has the layers of Llama 3.2 3B, unless `head_size` makes them narrower."""

    layers: int
    vocabulary: int
    head_size: int = 128

    def config(self) -> dict[str, object]:
        return {
            "model_type": "llama",
            "num_hidden_layers": self.layers,
            "vocab_size": self.vocabulary,
            "hidden_size": 24 * self.head_size,
            "intermediate_size": 64 * self.head_size,
            "num_attention_heads": 24,
            "num_key_value_heads": 8,
            "tie_word_embeddings": False,
        }

    def shapes(self) -> dict[str, list[int]]:
        hidden, inner, key_value = (count * self.head_size for count in (24, 64, 8))
        shapes = {
            "model.embed_tokens": [self.vocabulary, hidden],
            "model.norm": [hidden],
            "lm_head": [self.vocabulary, hidden],
        }
        layer = {
            "self_attn.q_proj": [hidden, hidden],
            "self_attn.k_proj": [key_value, hidden],
            "self_attn.v_proj": [key_value, hidden],
            "self_attn.o_proj": [hidden, hidden],
            "mlp.gate_proj": [inner, hidden],
            "mlp.up_proj": [inner, hidden],
            "mlp.down_proj": [hidden, inner],
            "input_layernorm": [hidden],
            "post_attention_layernorm": [hidden],
        }
        for number in range(self.layers):
            shapes |= {f"model.layers.{number}.{name}": shape for name, shape in layer.items()}
        return {f"{name}.weight": shape for name, shape in shapes.items()}

    def bytes(self) -> int:
        return sum(2 * math.prod(shape) for shape in self.shapes().values())


def blocks_of(name: str, shape: list[int]) -> Iterator[memoryview]:
    """A BF16 tensor's bytes, which differ from block to block and can be made again."""
    starts = random.Random(name)
    for left in range(2 * math.prod(shape), 0, -BLOCK):
        yield NOISE[starts.randrange(BLOCK) :][: min(left, BLOCK)]


def write_model(model: Llama, folder: Path) -> None:
    header, end = {}, 0
    for name, shape in model.shapes().items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(model.config()))
    with open(folder / "model.safetensors", "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name, shape in model.shapes().items():
            file.writelines(blocks_of(name, shape))


def check_model(model: Llama, folder: Path) -> None:
    found = {}
    for path in folder.glob("*.safetensors"):
        with open(path, "rb") as file:
            (length,) = struct.unpack("<Q", file.read(8))
            header = json.loads(file.read(length))
            header.pop("__metadata__", None)
            for name, entry in header.items():
                found[name] = entry["shape"]
                file.seek(8 + length + entry["data_offsets"][0])
                for block in blocks_of(name, entry["shape"]):
                    if file.read(len(block)) != block.tobytes():
                        sys.exit(f"{name} came back with other bytes")
    if found != model.shapes():
        sys.exit("the model came back with other tensors")


@dataclass
class Process:
    role: str
    shard: int
    peak: int


@dataclass
class Step:
    seconds: dict[str, float]
    processes: list[Process]


def read_clocks() -> dict[str, float]:
    times = os.times()
    return {"wall": time.perf_counter(), "CPU": times.children_user + times.children_system}


def run_step(command: list[str | Path]) -> Step:
    os.sync()  # So that the step does not wait for the disk to take its input.
    started = read_clocks()
    result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    seconds = {clock: now - started[clock] for clock, now in read_clocks().items()}
    # A small model's files all wait in the page cache, while a large one's mostly cannot.
    os.sync()
    seconds["wall and sync"] = time.perf_counter() - started["wall"]
    ranks = [
        Process(one["role"], one["shard_bytes"], one["peak_memory_bytes"])
        for one in result["ranks"]
        if "hf" not in command  # There the launcher is the only process.
    ]
    return Step(seconds, [Process("launcher", 0, result["launcher_peak_memory_bytes"]), *ranks])


def round_trip(model: Llama, options: argparse.Namespace) -> list[Step]:
    steps = []
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        write_model(model, source := Path(scratch, "model"))
        for number, flags in enumerate(STEPS.values()):
            out = Path(scratch, str(number))
            common = ["--json", "--set", f"staging_budget={options.budget} MiB"]
            steps.append(
                run_step([options.program, "reshard", source, *flags, "--out", out, *common])
            )
            shutil.rmtree(source)
            source = out
        check_model(model, source)
    return steps


def report_memory(runs: list[list[Step]], empty: list[Step], budget: int) -> bool:
    """Prints the process of each role that holds most beyond its shard. True if all are within."""
    columns = "{:<24}{:<13}{:>10}{:>10}{:>10}{:>10}{:>9}"
    print(columns.format("MB", "process", "count", "shard", "empty", "peak", "beyond"))
    is_within = True
    for number, name in enumerate(STEPS):
        for role in dict.fromkeys(one.role for one in runs[0][number].processes):
            alike = [one for run in runs for one in run[number].processes if one.role == role]
            worst = max(alike, key=lambda one: one.peak - one.shard)
            bare = min(one.peak for one in empty[number].processes if one.role == role)
            beyond = worst.peak - worst.shard - bare
            sizes = (round(size / 1e6) for size in (worst.shard, bare, worst.peak, beyond))
            line = columns.format(name, role, len(alike) // len(runs), *sizes)
            print(line + ("" if beyond <= budget else "  over the budget"))
            is_within &= beyond <= budget
    return is_within


def report_times(small: list[list[Step]], large: list[list[Step]], clock: str) -> None:
    print(f"\n{clock + ' seconds':<24}{'small':>10}{'large':>10}{'ratio':>10}")
    parts = {name: slice(number, number + 1) for number, name in enumerate(STEPS)}
    for name, part in (parts | {"all three": slice(None)}).items():
        short, long = (
            statistics.median(sum(step.seconds[clock] for step in run[part]) for run in runs)
            for runs in (small, large)
        )
        print(f"{name:<24}{short:>10.2f}{long:>10.2f}{long / short:>9.1f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", default=ROOT / "build/bin/shardwire")
    parser.add_argument("--folder", default=ROOT / "build", help="where there is room for 12 GB")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--budget", type=int, default=256, help="staging_budget, in MiB")
    options = parser.parse_args()

    small, large = Llama(2, 16_000), Llama(20, 160_000)
    empty = round_trip(Llama(1, 8, head_size=2), options)
    runs: list[list[list[Step]]] = [[], []]
    for _ in range(options.rounds):
        for model, own in zip((small, large), runs, strict=True):
            own.append(round_trip(model, options))
    is_within = True
    for model, own in zip((small, large), runs, strict=True):
        print(f"\n{model.bytes() / 1e9:.2f} GB, with a staging budget of {options.budget} MiB")
        is_within &= report_memory(own, empty, options.budget << 20)
    for clock in empty[0].seconds:
        report_times(runs[0], runs[1], clock)
    if not is_within:
        sys.exit("a process held more than its shard and the staging budget")


if __name__ == "__main__":
    main()
