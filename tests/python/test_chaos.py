"""A short run of ./dev chaos, and proof that its checker can fail."""

import os
import subprocess
import sys

import pytest
from chaos.checker import check
from harness import BIN, ROOT


def chaos(tmp_path, package, faults):
    command = [sys.executable, "-m", "chaos", "--seed=1", f"--faults={faults}"]
    env = os.environ | {"PYTHONPATH": f"{package}:{ROOT / 'tests'}"}
    command.append(f"--history={tmp_path / 'history'}")
    return subprocess.run(command, capture_output=True, text=True, env=env, timeout=600)


def test_the_promises_hold_under_faults(tmp_path):
    result = chaos(tmp_path, BIN.parent / "python", 60)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "PeerLostError" in result.stdout and "DeadlineError" in result.stdout


def test_the_checker_notices_a_drop_that_revokes_nothing(tmp_path):
    result = chaos(tmp_path, BIN.parent / "tests/unguarded", 30)
    assert result.returncode == 1, result.stdout + result.stderr
    assert "promise 3: a stale handle succeeded" in result.stdout
    assert "promise 1: a read succeeded with other bytes" in result.stdout


def operation(life, name, time, seconds=1, outcome="ok", peers=(1,), **facts):
    begin = {"kind": "begin", "life": life, "name": name, "peers": peers, "timeout": 4}
    end = {"kind": "end", "life": life, "outcome": outcome, "time": time + seconds}
    return [begin | facts | {"time": time}, end]


def read(time, life=2, **facts):
    return operation(life, "read", time, **{"stamp": 7, "expected": 7, "seen": [7]} | facts)


def publish(rank, version, job=0, slip=None):
    stamp = 100 * job + 10 * rank + version
    return operation(1, "publish", 20, rank=rank, version=version, job=job, stamp=stamp, slip=slip)


def pull(*seen, replica=(1,), **facts):
    offers = publish(0, 1) + publish(1, 1) + publish(1, 2) + publish(1, 1, job=1)
    return offers + operation(2, "pull", 30, version=1, seen=seen, replica=list(replica), **facts)


def refused_pull(slip):
    return publish(0, 1, slip=slip) + operation(2, "pull", 30, outcome="MismatchError")


def get(outcome="ok", seen=(2,)):
    where = {"edition": 0, "key": "k"}
    puts = operation(1, "put", 20, stamp=1, **where) + operation(1, "put", 30, stamp=2, **where)
    return puts + operation(2, "get", 40, outcome=outcome, seen=seen, **where)


def settled(plan, is_exact=True):
    return [{"kind": "settled", "group": [1, 2], "step": 0, "plan": plan, "is_exact": is_exact}]


def calm(extra_processes=0, failing=(), descriptors=10):
    census = dict.fromkeys(["resident_bytes", "threads", "mappings", "registered_bytes"], 1)
    facts = {"extra_processes": extra_processes, "failing": failing}
    census |= {"life": 1, "descriptors": descriptors, "transports": ["tcp"]}
    return [{"kind": "calm", "time": 50, "census": [census], **facts}]


def freeze(life):
    return [{"kind": "freeze", "life": life, "time": 20, "until": 60}]


def death(was_killed):
    return [{"kind": "dead", "life": 1, "time": 10, "was_killed": was_killed}]


@pytest.mark.parametrize(
    "sound, broken, words",
    [
        (read(20), read(20, seen=[7, 8]), "other bytes"),
        (pull([1], [11]), pull([1], [11, 12]), "one published version"),
        (pull([1], [11]), pull([1], [12]), "different versions"),
        (pull([1], [11]), pull([1], [111]), "or jobs"),
        (pull([1], [11]), pull([1], [11], replica=[-1, 1]), "on which it differed"),
        (pull([1], [11], wrong=[]), pull([1], [11], wrong=["sparse"]), "gave other values"),
        (refused_pull("write"), refused_pull("unchanged"), "no fault had touched"),
        (settled("a") * 2, settled("a") + settled("b"), "different plans"),
        (settled("a"), settled("a", is_exact=False), "not those of its plan"),
        (get(), get(seen=[1]), "replaced"),
        (get(), get(seen=[1, 2]), "nobody put"),
        (get(), get("NotFoundError"), "has gone"),
        ([], [{"kind": "late_bytes"}], "after a result"),
        (death(True) + read(5), death(True) + read(20), "stale"),
        (read(20), operation(1, "drop", 10, stamp=7) + read(20), "stale"),
        (freeze(2) + read(19, seconds=42), freeze(1) + read(19, seconds=42), "took 42"),
        (
            freeze(1) + read(30, outcome="DeadlineError"),
            freeze(3) + read(30, outcome="DeadlineError"),
            "no fault had touched",
        ),
        (death(True), death(False), "by itself"),
        (calm(), calm(failing=[(2, "pull")]), "no pull succeeded"),
        (read(20, life=3, outcome="AuthError"), read(20, life=3), "stranger"),
        (calm(), calm(extra_processes=2), "2 processes"),
        (calm() * 3, calm() * 2 + calm(descriptors=100), "descriptors grew"),
    ],
)
def test_each_rule_tells_a_sound_history_from_a_broken_one(sound, broken, words):
    start = [{"kind": "start", "patience": 4, "transports": []}]
    for life, role in enumerate(["churner", "churner", "stranger"], 1):
        start.append({"kind": "born", "life": life, "role": role, "host": "a", "time": 0})
    assert check(start + sound) == []
    ((_, complaint, _),) = check(start + broken)
    assert words in complaint


def test_a_run_must_use_its_transports():
    start = [{"kind": "start", "patience": 4, "transports": ["tcp", "verbs"]}]
    ((_, complaint, _),) = check(start + calm())
    assert "nothing moved by verbs" in complaint


def test_a_run_must_have_deltas_and_relays():
    start = [{"kind": "start", "patience": 4, "transports": [], "ways": ["patched", "relayed"]}]
    start += [{"kind": "born", "life": life, "role": "any", "host": "a"} for life in (1, 2)]
    ((_, complaint, _),) = check(start + pull([1], [11], ways=["patched"]))
    assert "no bytes were relayed" in complaint
