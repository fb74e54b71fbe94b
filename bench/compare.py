"""Runs Shardwire in turns with each of its peers, and writes results.json, a table and a plot.

`./dev compare` installs the peers and runs this. A peer that cannot run is reported with its error.
"""

import argparse
import json
import os
import secrets
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from pathlib import Path

from comparison import report
from comparison.exiting import end_process
from comparison.heats import Heat
from comparison.suites import Suites

ROOT = Path(__file__).resolve().parents[1]
Suite = Callable[[Suites], list[Heat]]
ON_EACH_PATH: dict[str, Suite] = {
    "reference": Suites.reference,
    "narrowing": Suites.narrowing,
    "reads": Suites.reads,
}
ON_ONE_HOST: dict[str, Suite] = {"first": Suites.first_pull, "scaling": Suites.scaling}
SUITES = [*ON_EACH_PATH, *ON_ONE_HOST, "verbs"]
PATHS = ["host", "bbr", "cubic"]


@contextmanager
def congestion_control(name: str) -> Iterator[None]:
    """For new connections over loopback. A namespace may not choose every algorithm by sysctl."""
    if [interface for _, interface in socket.if_nameindex()] != ["lo"]:
        raise SystemExit("TCP needs a network of its own, to change a route; use ./dev compare")
    route = ["ip", "route", "replace", "local", "127.0.0.1", "dev", "lo", "table", "local"]
    subprocess.run([*route, "congctl", name], check=True, env={"PATH": "/sbin:/bin"})
    yield
    subprocess.run(route, check=True, env={"PATH": "/sbin:/bin"})


def run_suite(name: str, suites: Suites, options: argparse.Namespace) -> list[Heat]:
    if name == "verbs":
        return in_vm(options)
    if name in ON_ONE_HOST:
        return ON_ONE_HOST[name](suites)
    heats = []
    for path in options.paths:
        with nullcontext() if path == "host" else congestion_control(path):
            found = ON_EACH_PATH[name](replace(suites, path="host" if path == "host" else "tcp"))
        heats += [replace(one, path=path) for one in found]
    return heats


def in_vm(options: argparse.Namespace) -> list[Heat]:
    command = [str(ROOT / "dev"), "vm", sys.executable, "-S", __file__, "--in-vm"]
    command += ["--build", str(options.build), "--rounds", str(options.rounds)]
    return [Heat(**one) for one in json.loads(subprocess.check_output(command, timeout=1800))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=SUITES)
    parser.add_argument("--paths", nargs="+", choices=PATHS, default=PATHS, help="one host, or TCP")
    parser.add_argument("--peers", nargs="+", help="only these, such as gloo NIXL memcpy")
    parser.add_argument("--layers", type=int, default=28, help="of the reference model")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    parser.add_argument("--out", type=Path, default=ROOT / "build/bench-results")
    parser.add_argument("--in-vm", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rounds < 1 or options.layers < 1:
        parser.error("--rounds and --layers must be at least 1")
    # The VM cannot make a token file, since the home folder is read-only there.
    os.environ.setdefault("SHARDWIRE_TOKEN", secrets.token_hex(32))
    suites = Suites(options.build, "host", options.peers, options.layers, options.rounds)
    if options.in_vm:
        print(json.dumps([*map(asdict, suites.verbs())]))
        return
    options.out.mkdir(parents=True, exist_ok=True)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.environ["PYTHONPATH"] = os.pathsep.join([str(options.build / "python"), str(ROOT / "bench")])
    sys.path.append(str(options.build / "python"))
    heats: list[Heat] = []
    with open(os.dup(1), "w") as output:
        os.dup2(2, 1)  # The peers log to standard output, also as they exit.
        for name in options.suites:
            heats += run_suite(name, suites, options)
            report.write(heats, options.build, options.out)
        print(report.table(heats), f"These and a plot are in {options.out}.", sep="\n", file=output)


if __name__ == "__main__":
    main()
    end_process()
