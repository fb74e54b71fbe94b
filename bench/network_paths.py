"""Reads over loopback: libfabric beside a bare loop of fi_read, and TCP with and without TLS."""

import contextlib
import os
import statistics
import subprocess
from pathlib import Path

PROGRAM = Path(__file__).parents[1] / "build/bin/timed_reads"
ROUNDS = 9

# Each is a title, the bytes of a read, the reads in a round, and the two sides to compare.
ON_LIBFABRIC = {"SHARDWIRE_TRANSPORT": "libfabric", "FI_PROVIDER": "tcp"}
PLAIN = {"SHARDWIRE_TRANSPORT": "tcp"}
ENCRYPTED = PLAIN | {"SHARDWIRE_ENCRYPT": "all"}
COMPARISONS = [
    ("libfabric, bare loop", 256 << 20, 4, ("read", ON_LIBFABRIC), ("libfabric", ON_LIBFABRIC)),
    ("TLS, plain TCP", 256 << 20, 4, ("read", ENCRYPTED), ("read", PLAIN)),
    ("TLS, plain TCP", 8, 5000, ("read", ENCRYPTED), ("read", PLAIN)),
]


def median_seconds(size: int, repeats: int, sides: list[tuple[str, dict[str, str]]]) -> list[float]:
    """The sides take turns, and the first round of each is not counted."""
    with contextlib.ExitStack() as stack:
        programs = [
            stack.enter_context(
                subprocess.Popen(
                    [str(PROGRAM), mode, "ordinary", str(size), "1"],
                    env=os.environ | variables,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                )
            )
            for mode, variables in sides
        ]
        times: list[list[float]] = [[] for _ in sides]
        for _ in range(ROUNDS + 1):
            for program, taken in zip(programs, times, strict=True):
                assert program.stdin and program.stdout
                print(repeats, file=program.stdin, flush=True)
                taken.append(float(program.stdout.readline()))
    return [statistics.median(taken[1:]) for taken in times]


def main() -> None:
    print(f"{'Read, and its peer':<22}{'bytes':>11}{'time':>12}{'peer':>12}{'speed':>8}")
    for title, size, repeats, *sides in COMPARISONS:
        own, peer = median_seconds(size, repeats, sides)
        print(f"{title:<22}{size:>11}{own * 1e3:>9.3f} ms{peer * 1e3:>9.3f} ms{peer / own:>7.2f}x")


if __name__ == "__main__":
    main()
