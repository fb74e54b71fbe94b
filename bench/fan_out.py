"""Weight sync over slow links: many replicas, quantised weights and deltas, beside one plain pull.

Each host is a network namespace. The program needs one of its own too, which `./dev` gives it.
"""

import argparse
import json
import os
import secrets
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from limited_links.network import Host, make_hosts
from limited_links.ranks import MODEL_BYTES, Generator, Rank, Trainer, save_model


def slow_down(rank: Rank) -> None:
    rank.host.limit(10)


def freeze(rank: Rank) -> None:
    assert rank.process.pid is not None
    os.kill(rank.process.pid, signal.SIGSTOP)


@dataclass(frozen=True)
class Case:
    name: str
    replicas: tuple[int, ...] = (1,)
    """The number of tensor-parallel ranks of each."""
    ranks_per_host: int = 1
    format: str | None = None
    changed: float | None = None
    """The share of elements that change, with deltas on."""
    fault: Callable[[Rank], None] | None = None
    """It strikes one replica a second into the pull, and the others are timed."""


EIGHT = (1,) * 8
CASES = [
    Case("1 replica"),
    Case("8 replicas", EIGHT),
    Case("32 replicas", (1,) * 32),
    Case("8 replicas on 2 hosts", EIGHT, ranks_per_host=4),
    Case("6 replicas of tp=1, 2 and 4", (1, 1, 2, 2, 4, 4)),
    Case("8 replicas, 1 at 10 Mbit/s", EIGHT, fault=slow_down),
    Case("8 replicas, 1 frozen", EIGHT, fault=freeze),
    Case("8 replicas, 1 killed", EIGHT, fault=Rank.end),
    Case("fp8_block", format="fp8_block"),
    Case("mxfp4", format="mxfp4"),
    Case("nvfp4", format="nvfp4"),
    Case("fp8_block, 8 replicas", EIGHT, format="fp8_block"),
    Case("deltas of 1%", changed=0.01),
    Case("deltas of 1%, 8 replicas", EIGHT, changed=0.01),
    Case("deltas of 100%", changed=1),
]


@dataclass
class Figures:
    seconds: float
    sent: float
    """By the trainer's host, in models."""
    received: float
    """By the generators' busiest host."""


def time_pulls(case: Case, trainer: Rank, generators: list[Rank]) -> Figures:
    trainer.call("step", case.changed or 0.01)
    before = {rank.host: rank.host.traffic() for rank in [trainer, *generators]}
    started = time.monotonic()
    for rank in generators:
        rank.start("pull")
    if case.fault:
        time.sleep(1)
        case.fault(generators[0])
        generators = generators[1:]
    seconds = max(rank.result() for rank in generators) - started
    sent = trainer.host.traffic()[0] - before[trainer.host][0]
    received = max(rank.host.traffic()[1] - before[rank.host][1] for rank in generators)
    for rank in generators:
        rank.call("verify")
    return Figures(seconds, sent / MODEL_BYTES, received / MODEL_BYTES)


def start_ranks(case: Case, hosts: list[Host]) -> list[Rank]:
    """The trainer first. The generators hold a version."""
    trainer = Rank(hosts[0], Trainer, case.changed is not None)
    source = trainer.call("handle")
    trainer.call("step", 0)
    places = [(rank, ranks) for ranks in case.replicas for rank in range(ranks)]
    generators = [
        Rank(hosts[1 + i // case.ranks_per_host], Generator, source, *place, case.format)
        for i, place in enumerate(places)
    ]
    for rank in generators:
        rank.start("pull")
    for rank in generators:
        rank.result()
    return [trainer, *generators]


def measure(case: Case, hosts: list[Host], options: argparse.Namespace) -> Figures:
    """The run with the median time."""
    runs: list[Figures] = []
    while len(runs) < options.runs:
        trainer, *generators = ranks = start_ranks(case, hosts)
        for _ in range(1 if case.fault else options.runs):
            runs.append(time_pulls(case, trainer, generators))
        for rank in ranks:
            rank.end()
        generators[0].host.limit(options.megabits)
    return sorted(runs, key=lambda one: one.seconds)[len(runs) // 2]


def estimate(case: Case, model: str, megabits: float) -> float | None:
    """What `shardwire plan` says, where it can describe the case."""
    if case.fault or case.ranks_per_host > 1 or set(case.replicas) != {1}:
        return None
    command = [sys.executable, "-m", "shardwire", "plan", model, "--json", "--transport=tcp"]
    command += ["--from=fsdp=1", f"--to=dp={len(case.replicas)}", f"--link-gbps={megabits / 1e3}"]
    command += [f"--quantize={case.format}"] if case.format else []
    command += [f"--changed={case.changed}"] if case.changed else []
    return float(json.loads(subprocess.check_output(command))["estimated_seconds"])


def measure_pause(changed: float, hosts: list[Host], runs: int) -> float:
    trainer, generator = ranks = start_ranks(Case("", changed=changed), hosts)
    pauses = []
    for _ in range(runs):
        trainer.call("step", changed)
        pauses.append(float(generator.call("pause")))
    for rank in ranks:
        rank.end()
    return statistics.median(pauses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="only the cases whose names contain one of these")
    parser.add_argument("--megabits", type=float, default=200)
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    os.environ |= {"SHARDWIRE_TOKEN": secrets.token_hex(16), "SHARDWIRE_LOG_LEVEL": "off"}
    torch.set_num_threads(1)
    hosts = make_hosts(1 + max(sum(one.replicas) for one in CASES), options.megabits)

    def is_chosen(name: str) -> bool:
        return any(words in name for words in options.cases or [""])

    print(
        f"A model of {MODEL_BYTES >> 20} MiB, links of {options.megabits:g} Mbit/s, "
        f"median of {options.runs} runs. Bytes are in models, with all headers."
    )
    row = "{:30}{:>9}{:>9}{:>15}{:>17}{:>13}".format
    print(row("", "seconds", "ratio", "trainer sends", "a host receives", "plan is off"))
    with tempfile.TemporaryDirectory() as model:
        save_model(Path(model))
        plain = measure(CASES[0], hosts, options)
        for case in CASES[:1] + [one for one in CASES[1:] if is_chosen(one.name)]:
            found = plain if case is CASES[0] else measure(case, hosts, options)
            planned = estimate(case, model, options.megabits)
            cells = [f"{found.seconds:.3f}", f"{found.seconds / plain.seconds:.3g}x"]
            cells += [f"{found.sent:.3g}", f"{found.received:.3g}"]
            error = f"{planned / found.seconds - 1:+.0%}" if planned else ""
            print(row(case.name, *cells, error), flush=True)
    for changed in (1, 0.01, 0.001) if is_chosen("pause") else ():
        pause = measure_pause(changed, hosts, options.runs)
        print(f"The pause of a commit with {changed:.1%} changed: {pause * 1e3:.1f} ms")


if __name__ == "__main__":
    main()
