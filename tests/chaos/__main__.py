"""Runs members under random faults, and checks their history against the five promises."""

import argparse
import collections
import json
import os
import secrets
import socket
import sys
import tempfile
from pathlib import Path

from .checker import check
from .driver import Driver
from .history import History
from .hosts import Namespaces, VmPair
from .storm import Storm


def be_deputy(place):
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    from .deputy import serve

    if place in VmPair.addresses:
        serve(socket.create_server((place, VmPair.port)))
    else:
        serve(socket.create_server(place, family=socket.AF_UNIX))


def isolate():
    """Starts over in namespaces of its own, so that no packet and no process gets out."""
    if os.getpid() != 1:
        os.environ["PATH"] += ":/usr/sbin:/sbin"
        own = ["--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
        os.execvp("unshare", ["unshare", *own, sys.executable, "-m", "chaos", *sys.argv[1:]])


def record(options, folder):
    bed = (VmPair if options.vms else Namespaces)(folder)
    settings = {
        "SHARDWIRE_TOKEN": secrets.token_hex(16),
        "SHARDWIRE_TIMEOUT": str(bed.patience),
        "SHARDWIRE_CONNECT_TIMEOUT": str(bed.patience),
        "SHARDWIRE_FROZEN_AFTER": str(bed.patience),
        "SHARDWIRE_MAX_HOLD": str(bed.patience * 3 / 4),
        "SHARDWIRE_LOG_LEVEL": "off",
        "XDG_STATE_HOME": folder,
    }
    if options.libfabric:
        bed.transports = ["libfabric"]
        settings["SHARDWIRE_TRANSPORT"] = "libfabric,tcp" if options.vms else "libfabric"
        settings["FI_PROVIDER"] = "verbs" if options.vms else "tcp"
    if options.encrypt:
        settings["SHARDWIRE_ENCRYPT"] = "all"
    driver = Driver(bed, options.seed, settings)
    covered = {"transports": bed.transports, "ways": bed.ways}
    driver.record("start", seed=options.seed, patience=bed.patience, **covered)
    try:
        Storm(driver).run(options.faults)
    finally:
        options.history.write_text("".join(json.dumps(one) + "\n" for one in driver.history))
        for host in bed.hosts:
            host.request("quit").close()
    return driver.history


def summarise(events):
    history = History(events)
    for name, operations in sorted(history.operations.items()):
        outcomes = collections.Counter(one["outcome"] for one in operations)
        print(f"{name}:", ", ".join(f"{count} {what}" for what, count in outcomes.most_common()))
    violations = check(events)
    shown = collections.Counter()
    for promise, complaint, evidence in violations:
        shown[promise, evidence.get("name")] += 1
        if shown[promise, evidence.get("name")] <= 5:
            print(f"{promise}: {complaint}: {json.dumps(evidence)}")
    print(f"chaos: {len(violations)} violations with seed {events[0]['seed']}")
    return 1 if violations else 0


def main():
    parser = argparse.ArgumentParser(prog="./dev chaos", description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(1_000_000))
    parser.add_argument("--history", type=Path, default=Path("build/chaos.jsonl"))
    parser.add_argument("--vms", action="store_true", help="on verbs, between two VMs")
    parser.add_argument("--libfabric", action="store_true", help="on that back end")
    parser.add_argument("--encrypt", action="store_true", help="with TLS for TCP's tensors too")
    parser.add_argument("--check", action="store_true", help="only check a recorded history")
    parser.add_argument("--deputy", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.check:
        return summarise([json.loads(one) for one in options.history.read_text().splitlines()])
    if options.deputy or (options.vms and os.environ["SHARDWIRE_VM_HOST"] == "1"):
        return be_deputy(options.deputy or VmPair.addresses[1])
    if not options.vms:
        isolate()
    with tempfile.TemporaryDirectory() as folder:
        return summarise(record(options, folder))


sys.exit(main())
