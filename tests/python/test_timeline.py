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


QUANTISED = """
import torch, shardwire as sw
weights = {f"{i}.weight": torch.randn(2048, 4096).bfloat16() for i in range(4)}
def targets():
    codes = {name: torch.zeros(2048, 4096, dtype=torch.float8_e4m3fn) for name in weights}
    return codes | {name + "_scale_inv": torch.zeros(16, 32) for name in weights}
publisher = sw.Publisher(weights, snapshot=False)
publisher.publish(1)
live = targets()
subscriber = sw.Subscriber([publisher.handle], live, quantize={"*.weight": "fp8_block"})
for version in (1, 2):
    subscriber.pull(version).get()
    subscriber.verify().get()
    print(all(one.float().abs().max() > 0 for one in live.values()))
    publisher.retract()
    for one in weights.values():
        one.normal_()
    publisher.publish(version + 1)
"""


def test_a_source_quantises_the_later_tensors_while_the_earlier_ones_are_read(tmp_path):
    said = run_script(QUANTISED, SHARDWIRE_TRACE_DIR=str(tmp_path), SHARDWIRE_TRANSPORT="tcp")
    assert said == "True\nTrue\n"
    tracks = spans_by_track(max(tmp_path.iterdir()))  # A first pull goes by stripes.
    batches = [one for one in tracks["steps"] if "quantise the next" in one["name"]]
    assert len(batches) == 3
    assert tracks["transfers"][0]["ts"] < batches[1]["ts"]
    assert sum(int(one["args"]["bytes"]) for one in tracks["transfers"]) == 4 * (2**23 + 2048)


PARTLY_CHANGED = """
import numpy as np, shardwire as sw
weights = {name: np.ones(1 << 20, np.float32) for name in ("changed", "kept", "spoiled")}
live = {name: np.zeros_like(one) for name, one in weights.items()}
publisher = sw.Publisher(weights, snapshot=False)
subscriber = sw.Subscriber([publisher.handle], live)
publisher.publish(1)
subscriber.pull().get()
publisher.retract()
weights["changed"] += 1
live["spoiled"][5] = 9
publisher.publish(2, unchanged=["kept", "spoiled"])
subscriber.pull().get()
print(all((live[name] == weights[name]).all() for name in live), subscriber.last_pull["attempts"])
"""


def test_what_is_kept_is_proved_while_the_rest_is_read(tmp_path):
    said = run_script(PARTLY_CHANGED, SHARDWIRE_TRACE_DIR=str(tmp_path), SHARDWIRE_TRANSPORT="tcp")
    assert said == "True 1\n"
    tracks = spans_by_track(max(tmp_path.iterdir()))
    steps = {one["name"]: one for one in tracks["steps"]}
    assert (
        steps["read"]["ts"] < steps["prove what is kept"]["ts"] + steps["prove what is kept"]["dur"]
    )
    assert sum(int(one["args"]["bytes"]) for one in tracks["transfers"]) == 8 << 20


def test_a_folder_that_cannot_be_made_does_not_fail_the_pull(tmp_path):
    (tmp_path / "file").touch()
    folder = str(tmp_path / "file/traces")
    assert run_script(PULLS, SHARDWIRE_TRACE_DIR=folder, SHARDWIRE_LOG_LEVEL="off") == "7\nlate\n"
