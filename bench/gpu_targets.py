"""Runs the GPU benchmarks, and prints each speed as a ratio to its peer's, beside its target.

A speed below its target is marked. The exit status is 1 only if something could not be measured.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

WITHIN_A_GPU = 0.85
ACROSS_THE_BUS = 0.9

PYTORCH_CASES = {
    "reference": "reference job, zero-copy",
    "snapshot": "reference job, snapshots",
    "narrowed": "reference job, fp32 to bf16",
    "small": "10,000 small tensors",
    "dense": "read of 2 GiB from Python",
    "expandable": "read of 16 GiB, expandable",
}


class Row(NamedTuple):
    work: str
    peer: str
    ratio: float
    target: float | None = None

    def __str__(self) -> str:
        line = f"{self.work:<30}{self.peer:<28}{self.ratio:5.2f}x"
        if self.target is None:
            return line
        return f"{line}  {self.target:.2f}x {'met' if self.ratio >= self.target else 'MISSED'}"


def figures_of(*command: str) -> Any:
    result = subprocess.run(command, capture_output=True, text=True, timeout=180)
    if result.returncode != 0:
        raise RuntimeError(" ".join(result.stderr.splitlines()[-3:]))
    return json.loads(result.stdout.splitlines()[-1])


def reads(program: str) -> list[Row]:
    found = figures_of(program, "bench", "gpu", "--json")
    return [
        Row(f"{work} ({found[key]['route']})", peer, found[key]["ratio"], target)
        for key, work, peer, target in [
            ("gpu_to_gpu", "GPU to GPU", "cudaMemcpy within the GPU", WITHIN_A_GPU),
            ("gpu_to_host", "GPU to host", "cudaMemcpy to pinned", ACROSS_THE_BUS),
            ("host_to_gpu", "host to GPU", "cudaMemcpy from pinned", ACROSS_THE_BUS),
        ]
    ]


def reference_job(program: str, layers: int) -> list[Row]:
    found = figures_of(
        program, "bench", "reshard", "--device", "cuda", "--layers", str(layers), "--json"
    )
    ratio = found["ratio_to_memcpy"]
    return [Row("reference job", "cudaMemcpy within the GPU", ratio, WITHIN_A_GPU)]


def beside_pytorch(case: str) -> list[Row]:
    found = figures_of(sys.executable, str(Path(__file__).with_name("python_gpu.py")), case)
    is_read = case in ("dense", "expandable")
    peer = "PyTorch's copy_" if is_read else "PyTorch's CUDA IPC"
    return [Row(PYTORCH_CASES[case], peer, found["speed"], WITHIN_A_GPU if is_read else None)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="the path of `shardwire`")
    parser.add_argument("--layers", type=int, default=28, help="of the reference job in C++")
    parser.add_argument("--cases", nargs="*", choices=PYTORCH_CASES, default=list(PYTORCH_CASES))
    given = parser.parse_args()
    measurements: dict[str, Callable[[], list[Row]]] = {
        "reads": partial(reads, given.program),
        "reference job": partial(reference_job, given.program, given.layers),
    }
    measurements |= {PYTORCH_CASES[case]: partial(beside_pytorch, case) for case in given.cases}
    print(f"{'Shardwire':<30}{'beside':<28}{'speed':>6}  target")
    status = 0
    for name, measure in measurements.items():
        try:
            print(*measure(), sep="\n", flush=True)
        except (RuntimeError, subprocess.TimeoutExpired) as failure:
            print(f"{name:<30}not measured: {failure}", flush=True)
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
