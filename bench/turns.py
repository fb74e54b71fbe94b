"""Trials that take turns, so that the machine's drift falls on all alike."""

import statistics
import time
from collections.abc import Callable, Mapping


def timed(work: Callable[[], object], repeats: int = 1) -> float:
    """The seconds of one repeat."""
    started = time.perf_counter()
    for _ in range(repeats):
        work()
    return (time.perf_counter() - started) / repeats


def medians(trials: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """Each trial gives its own seconds. Two more rounds come first, to warm up."""
    seconds = [[one() for one in trials.values()] for _ in range(rounds + 2)][2:]
    return dict(zip(trials, map(statistics.median, zip(*seconds, strict=True)), strict=True))
