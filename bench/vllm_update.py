"""One weight update from FSDP2 on two ranks to `vllm serve` with TP=2, on the CPU: by Shardwire, by
a broadcast over gloo, and by a checkpoint. It fails if a method leaves other weights than the rest.

`./dev bench-vllm` runs it on a network with only loopback, since vLLM listens on every address.
"""

import argparse
import contextlib
import json
import math
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import shardwire as sw

ROOT = Path(__file__).resolve().parents[1]
RANKS = WORKERS = 2
QWEN3_0_6B = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "dtype": "bfloat16",
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
}
TINY = QWEN3_0_6B | {"vocab_size": 1024, "hidden_size": 128, "num_hidden_layers": 2}
PLAIN, STAGED = "Shardwire", "Shardwire, staged"
BROADCAST, CHECKPOINT = "gather and broadcast", "save and reload"
ENVIRONMENT = {
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "TORCHDYNAMO_DISABLE": "1",
    "OMP_NUM_THREADS": "1",
}


class Server:
    def __init__(self, port: int) -> None:
        self.url = f"http://127.0.0.1:{port}"

    def ask(self, path: str, body: Any = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            self.url + path, data, {"Content-Type": "application/json"}
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            request, timeout=600
        ) as answer:
            return json.loads(answer.read() or "null")

    def on_workers(self, method: str, **arguments: Any) -> Any:
        return self.ask("/collective_rpc", {"method": method, "kwargs": arguments})["results"]

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self.ask("/pause?mode=keep", {})
        yield
        self.ask("/resume", {})


@contextlib.contextmanager
def serving(model: Path) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = (
        f"--host 127.0.0.1 --port {port} --tensor-parallel-size {WORKERS} --enforce-eager "
        "--skip-tokenizer-init --max-model-len 128 --max-num-seqs 4 --max-num-batched-tokens 128 "
        f"--kv-cache-memory-bytes {64 << 20} --uvicorn-log-level error --no-use-tqdm-on-load "
        '--weight-transfer-config {"backend":"shardwire"} '
        "--worker-extension-cls vllm_server_side.WorkerMethods "
        "--middleware vllm_server_side.PauseClock"
    )
    command = [str(Path(sys.executable).with_name("vllm")), "serve", str(model), *flags.split()]
    server = Server(port)
    with subprocess.Popen(command, stdout=sys.stderr) as process:
        try:
            for _ in range(900):
                with contextlib.suppress(OSError):
                    server.ask("/health")
                    break
                if process.poll() is not None:
                    sys.exit("vLLM did not start; its errors are above")
                time.sleep(1)
            else:
                sys.exit("vLLM did not start within 15 minutes")
            yield server
        finally:
            process.terminate()


def own_memory(pid: int) -> int:
    """Private pages, and the shareable memory that the process has made. Mapped files and the
    memory of other processes do not count."""
    status = Path(f"/proc/{pid}/status").read_text()
    size = int(status.split("RssAnon:")[1].split()[0]) << 10
    for file in os.scandir(f"/proc/{pid}/fd"):
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(file).startswith("/memfd:"):
                size += 512 * os.stat(file).st_blocks
    return size


@contextlib.contextmanager
def watching_memory(pids: list[int]) -> Iterator[list[int]]:
    """Gives a list that holds each process's peak once the block has ended."""
    peaks, has_ended = [0] * len(pids), threading.Event()

    def watch() -> None:
        while not has_ended.wait(0.001):
            peaks[:] = map(max, peaks, map(own_memory, pids))

    with ThreadPoolExecutor() as pool:
        watcher = pool.submit(watch)
        try:
            yield peaks
        finally:
            has_ended.set()
        watcher.result()


class Seconds(NamedTuple):
    end_to_end: float
    stall: float
    pause: float


class Job:
    """Each method moves the trainer's weights to the engine, and gives the times at which the
    trainer's ranks could go on."""

    def __init__(self, trainers: Any, server: Server, folder: Path) -> None:
        self.trainers, self.server, self.folder = trainers, server, folder
        self.checksums: dict[int, list[int]] = {}
        self.methods: dict[str, Callable[[], list[float]]] = {
            BROADCAST: self.broadcast,
            CHECKPOINT: self.save_and_reload,
            PLAIN: lambda: trainers.update.call(server.url, False).get(),
            STAGED: lambda: trainers.update.call(server.url, True).get(),
        }
        self.shapes = trainers.shapes.call().get()[0]
        store = str(folder / "store")
        joined = trainers.join.call(store, 1 + WORKERS)
        server.on_workers("bench_join", store=store, size=1 + WORKERS, shapes=self.shapes)
        joined.get()

    def broadcast(self) -> list[float]:
        with self.server.paused():
            sent = self.trainers.broadcast.call()
            self.server.on_workers("bench_receive")
        return list(sent.get())

    def save_and_reload(self) -> list[float]:
        saved = self.trainers.save.call(self.folder / "saved").get()
        with self.server.paused():
            self.server.on_workers("reload_weights", weights_path=str(self.folder / "saved"))
        return list(saved)

    def run(self, method: str, step: int) -> Seconds:
        """One `step` has the same weights for every method, and another changes them all."""
        self.trainers.set_step.call(step).get()
        self.server.ask("/longest_call")
        started = time.monotonic()
        free = max(self.methods[method]())
        ended = time.monotonic()
        pause = self.server.ask("/longest_call")
        shutil.rmtree(self.folder / "saved", ignore_errors=True)

        found = [one for worker in self.server.on_workers("bench_checksums") for one in worker]
        if found != self.checksums.setdefault(step, found):
            sys.exit(f"'{method}' left other weights in the engine than the methods before it")
        for other, known in self.checksums.items():
            if other != step and any(map(int.__eq__, found, known)):
                sys.exit(f"'{method}' left weights of an earlier step in the engine")
        return Seconds(ended - started, free - started, pause)

    def release_free_memory(self) -> list[int]:
        workers = map(int, self.server.on_workers("bench_release_free_memory"))
        return [*self.trainers.release_free_memory.call().get(), *workers]

    def extra_memory(self) -> dict[str, tuple[int, int]]:
        """Of a trainer rank and of a worker, from a method's first use, so what it keeps counts."""
        extra = {}
        for method in self.methods:
            pids = self.release_free_memory()
            if method != STAGED:  # It also uses what the plain update has kept.
                before = [own_memory(pid) for pid in pids]
            with watching_memory(pids) as peaks:
                self.run(method, 1)
                self.run(method, 2)
            grown = [peak - size for peak, size in zip(peaks, before, strict=True)]
            extra[method] = max(grown[:RANKS]), max(grown[RANKS:])
        return extra


def measure(job: Job, rounds: int) -> None:
    extra = job.extra_memory()
    runs: dict[str, list[Seconds]] = {method: [] for method in job.methods}
    copies = []
    for number in range(rounds):
        for method, own in runs.items():
            job.run(method, 3 + 2 * number)  # Memory that has been idle can be slow at first.
            own.append(job.run(method, 4 + 2 * number))
        shard, seconds = map(max, zip(*job.server.on_workers("bench_memcpy"), strict=True))
        copies.append(seconds)

    medians = {
        method: Seconds(*map(statistics.median, zip(*own, strict=True)))
        for method, own in runs.items()
    }
    sizes = {name: 2 * math.prod(shape) for name, shape in job.shapes.items()}
    layer = sum(size for name, size in sizes.items() if ".layers.0." in name)
    print(
        f"{sum(sizes.values()) / 2e6:.0f}M parameters in bf16, FSDP2 on {RANKS} ranks to vLLM with "
        f"TP={WORKERS}, medians of {rounds} rounds. A layer has {layer / 1e6:.0f} MB."
    )
    columns = "{:<22}{:>15}{:>17}{:>11}{:>11}{:>19}{:>18}"
    titles = "end to end, ms", "range", "stall, ms", "pause, ms"
    print(columns.format("", *titles, "trainer's extra MB", "worker's extra MB"))
    for method in PLAIN, STAGED, BROADCAST, CHECKPOINT:
        whole, stall, pause = (round(1e3 * one) for one in medians[method])
        wholes = [round(1e3 * one.end_to_end) for one in runs[method]]
        spread = f"{min(wholes)} to {max(wholes)}"
        megabytes = (round(size / 1e6) for size in extra[method])
        print(columns.format(method, whole, spread, stall, pause, *megabytes))
    for peer in BROADCAST, CHECKPOINT:
        ratio = medians[peer].end_to_end / medians[PLAIN].end_to_end
        print(f"From end to end, Shardwire is {ratio:.1f}x as fast as '{peer}'.")
    copy = statistics.median(copies)
    print(
        f"A memcpy of a worker's {shard / 1e6:.0f} MB, in all workers at once, takes "
        f"{1e3 * copy:.1f} ms. The staged pause is {medians[STAGED].pause / copy:.2f}x that."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a tiny model, to try the program")
    parser.add_argument(
        "--layerwise", action="store_true", help="reload as vLLM does with online quantisation"
    )
    parser.add_argument("--rounds", type=int, default=5, choices=range(1, 61), metavar="1..60")
    parser.add_argument("--folder", default=ROOT / "build", help="where there is room for 3 GB")
    options = parser.parse_args()

    paths = [ROOT / "bench", ROOT / "tests/engines/vllm_cpu", Path(sw.__file__).parents[1]]
    os.environ.update(ENVIRONMENT, PYTHONPATH=os.pathsep.join(map(str, paths)))
    os.environ["VLLM_RELOAD_MODE"] = "layerwise" if options.layerwise else "auto"
    from vllm_trainer_side import Trainer

    with (
        tempfile.TemporaryDirectory(dir=options.folder) as scratch,
        sw.spawn_procs({"dp": RANKS}, torch_env=True) as procs,
    ):
        (model := Path(scratch, "model")).mkdir()
        (model / "config.json").write_text(json.dumps(TINY if options.tiny else QWEN3_0_6B))
        trainers = procs.spawn("trainer", Trainer, model)
        trainers.save.call(model).get()
        with serving(model) as server:
            measure(Job(trainers, server, Path(scratch)), options.rounds)


if __name__ == "__main__":
    main()
