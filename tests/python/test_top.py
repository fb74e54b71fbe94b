"""What `shardwire top` says of publishers, subscribers and leases."""

import json
import os
import re
import signal
import subprocess

import numpy as np
import pytest
from harness import PROGRAM, wait_until

import shardwire as sw


class Party(sw.Actor):
    def __init__(self):
        self.weights = {"w": np.zeros(1 << 18, np.float32), "x": np.zeros(1 << 18, np.float32)}

    @sw.endpoint
    def publish(self, version):
        if version == 1:
            self.publisher = sw.Publisher(self.weights, snapshot=True, name="policy")
        self.publisher.publish(version)
        return self.publisher.handle, os.getpid()

    @sw.endpoint
    def pull(self, source):
        self.subscriber = sw.Subscriber([source], self.weights)
        return self.subscriber.pull().get()

    @sw.endpoint
    def stop_halfway(self, source):
        self.stream = iter(sw.stream([source]))
        next(self.stream)


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    budget = {"SHARDWIRE_STAGING_BUDGET": "64 KiB"}
    with sw.spawn_procs({"n": 2}, name="job", env=budget) as procs:
        both = procs.spawn("party", Party)
        trainer, generator = both.slice(n=0), both.slice(n=1)
        source, pid = trainer.publish.call_one(1).get()
        assert generator.pull.call_one(source).get() == 1
        for version in (2, 3, 4):
            trainer.publish.call_one(version).get()
        yield generator, source, pid


def top(*flags):
    command = [PROGRAM, "top", "job", "--interval", "0.1", *flags]
    return subprocess.check_output(command, text=True, timeout=60)


def parties():
    ranks = json.loads(top("--json"))["ranks"]
    return [one["metrics"] and one["metrics"]["parties"][0] for one in ranks]


def test_versions_lag_and_rates_are_shown(job):
    wait_until(lambda: parties()[1]["lag"] == 3)
    publisher, subscriber = parties()
    assert (publisher["name"], publisher["version"], publisher["lag"]) == ("policy", 4, 3)
    assert publisher["versions_per_minute"] > 0
    assert subscriber["version"] == 1
    assert re.search(r"\n +1 +subscriber +\w{16} +1 +[3-] +0.0 +[\d.]+ \w+/s", top())
    assert 'shardwire_version_lag{mesh="job",rank="0",party="policy"} 3' in top("--prometheus")


def test_a_lease_is_shown_with_its_holder(job):
    generator, source, _ = job
    assert "leased by" not in top()
    generator.stop_halfway.call_one(source).get()
    assert re.search(r"leased by.*\n +0 +policy +4 +rank 1 +[\d.]+ s", top())


def test_a_frozen_trainer_does_not_hide_its_generator(job):
    os.kill(job[2], signal.SIGSTOP)
    try:
        publisher, subscriber = parties()
    finally:
        os.kill(job[2], signal.SIGCONT)
    assert publisher is None
    assert (subscriber["version"], subscriber["lag"]) == (1, -1)
