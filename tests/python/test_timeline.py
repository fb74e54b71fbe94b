"""The timeline that a pull writes with `trace_dir`."""

import itertools
import json

from scripts import run_script

PULLS = """
import time, numpy as np, shardwire as sw
publisher = sw.Publisher({"w": np.ones(1 << 20, np.float32)}, snapshot=True)
publisher.publish(7)
subscriber = sw.Subscriber([publisher.handle], {"w": np.zeros(1 << 20, np.float32)},
                           hook=lambda version: time.sleep(0.05))
print(subscriber.pull().get())
try:
    subscriber.pull(8, timeout=0.2).get()
except sw.Error:
    print("late")
"""


def spans_by_track(file):
    events = json.loads(file.read_text())["traceEvents"]
    rows = {one["tid"]: one["args"]["name"] for one in events if one["name"] == "thread_name"}
    spans = sorted((one for one in events if one["ph"] == "X"), key=lambda one: one["ts"])
    for row in rows:
        for first, second in itertools.pairwise(one for one in spans if one["tid"] == row):
            assert first["ts"] + first["dur"] <= second["ts"], "Perfetto drops spans that overlap"
    tracks = {}
    for one in spans:
        tracks.setdefault(rows[one["tid"]].split(":")[0], []).append(one)
    return tracks


def test_a_pull_and_a_failed_one_each_leave_their_steps_and_transfers(tmp_path):
    folder = tmp_path / "not yet there"
    said = run_script(PULLS, SHARDWIRE_TRACE_DIR=str(folder), SHARDWIRE_TRANSPORT="tcp")
    assert said == "7\nlate\n"
    good, late = map(spans_by_track, sorted(folder.iterdir()))
    assert [one["name"] for one in good["pull"]] == ["version 7"]
    steps = {one["name"]: one for one in good["steps"]}
    assert steps["hook"]["dur"] >= 50_000
    assert steps["hook"]["ts"] >= steps["read and confirm"]["ts"] + steps["read and confirm"]["dur"]
    assert {one["name"] for one in good["transfers"]} == {"tcp"}
    assert sum(int(one["args"]["bytes"]) for one in good["transfers"]) == 4 << 20
    assert [one["name"] for one in late["pull"]] == ["failed"]
    assert late["steps"][-1]["name"] == "wait for the version"


def test_a_folder_that_cannot_be_made_does_not_fail_the_pull(tmp_path):
    (tmp_path / "file").touch()
    folder = str(tmp_path / "file/traces")
    assert run_script(PULLS, SHARDWIRE_TRACE_DIR=folder, SHARDWIRE_LOG_LEVEL="off") == "7\nlate\n"
