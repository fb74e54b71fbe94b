"""One call to one Python actor in another process, in turns with Ray's and Monarch's."""

import json
import statistics
import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import monarch.actor
import ray
from comparison.exiting import end_process

import shardwire as sw

ROUNDS, CALLS = 30, 200


def echo(self: object, value: int) -> int:
    return value


def echo_class(bases: tuple[type, ...], mark: Callable[[Any], Any]) -> Any:
    return type("Echo", bases, {"echo": mark(echo)})


def seconds_each(call: Callable[[int], int]) -> float:
    started = time.perf_counter()
    for number in range(CALLS):
        if call(number) != number:
            raise SystemExit("a wrong answer came")
    return (time.perf_counter() - started) / CALLS


def main() -> None:
    ray.init(address="local", include_dashboard=False, _node_ip_address="127.0.0.1")
    of_ray = ray.remote(echo_class((), lambda method: method)).remote()
    monarchs = monarch.actor.this_host().spawn_procs(per_host={"n": 1})
    of_monarch = monarchs.spawn("echo", echo_class((monarch.actor.Actor,), monarch.actor.endpoint))
    with sw.spawn_procs({"n": 1}) as procs:
        ours = procs.spawn("echo", echo_class((sw.Actor,), sw.endpoint))
        calls: dict[str, Callable[[int], int]] = {
            "shardwire": lambda value: ours.echo.call_one(value).get(),
            "ray": lambda value: ray.get(of_ray.echo.remote(value)),
            "torchmonarch": lambda value: of_monarch.echo.call_one(value).get(),
        }
        rounds = [[seconds_each(one) for one in calls.values()] for _ in range(ROUNDS + 1)]
    monarchs.stop().get()
    medians = dict(zip(calls, map(statistics.median, zip(*rounds[1:], strict=True)), strict=True))
    own = medians.pop("shardwire")
    report: dict[str, object] = {"shardwire_us": 1e6 * own}
    for peer, seconds in medians.items():
        report[peer] = {"version": version(peer), "us": 1e6 * seconds, "ours_takes": own / seconds}
    print(json.dumps(report))


if __name__ == "__main__":
    main()
    end_process()
