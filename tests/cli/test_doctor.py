"""`shardwire doctor`, settings on the command line, and the registration benchmark."""

import json
import os
import subprocess

from harness import PROGRAM, ROOT, reshard, run, run_json


def working(report):
    return {one["name"] for one in report["backends"] if one["available"]}


def test_doctor_says_the_same_in_words_and_in_json():
    report = run_json("doctor", env=os.environ | {"SHARDWIRE_TOKEN": "hunter2"})
    words = run("doctor").stdout
    assert working(report) >= {"shm", "tcp"}
    assert any("SHARDWIRE_LISTEN" in line for line in report["advice"])
    assert "hunter2" not in json.dumps(report)
    for line in report["advice"] + [one["reason"] for one in report["backends"]]:
        assert line in words


def test_doctor_lists_the_variables_that_it_ignores():
    env = {name: value for name, value in os.environ.items() if not name.startswith("SHARDWIRE_")}
    env |= {"SHARDWIRE_TOKEN": "a secret", "SHARDWIRE_RUN": "first", "SHARDWIRE_FAN_OUT": "4"}
    assert "Ignored" not in run("doctor", env=env).stdout
    env |= {"SHARDWIRE_PASSPHRASE": "hunter2"}
    assert run_json("doctor", env=env)["ignored_variables"] == ["SHARDWIRE_PASSPHRASE"]
    words = run("doctor", env=env).stdout
    assert "Ignored variables\n  SHARDWIRE_PASSPHRASE\n" in words and "hunter2" not in words


def test_doctor_tries_the_addresses():
    assert "cannot listen" in str(run_json("doctor", "--set", "listen=192.0.2.77")["advice"])
    assert "not an address" in str(run_json("doctor", "--set", "advertise=host:x")["advice"])


def test_doctor_and_the_benchmark_on_real_verbs():
    script = """
        echo 1 > /proc/sys/kernel/yama/ptrace_scope
        "$0" doctor --json
        "$0" bench registration --transport verbs --json
        ulimit -l 0
        setpriv --bounding-set -ipc_lock "$0" doctor --json"""
    command = [ROOT / "dev", "vm", "sh", "-ec", script, PROGRAM]
    lines = subprocess.check_output(command, text=True, timeout=600).splitlines()
    healthy, bench, limited = map(json.loads, lines)
    assert working(healthy) == {"shm", "verbs", "tcp"}
    (nic,) = healthy["nics"]
    assert (nic["name"], nic["gid"], nic["mtu"]) == ("rxe0:1", "::ffff:192.0.2.1", 4096)
    assert "Yama" in str(healthy["advice"]) and "ulimit -l" not in str(healthy["advice"])
    assert working(limited) == {"shm", "tcp"} and "ulimit -l" in str(limited["advice"])

    assert bench["with_release_count"] == {"registrations": 8, "first_scans": 1, "further_scans": 0}
    assert bench["addresses_only"] == {"registrations": 8, "first_scans": 8, "further_scans": 0}
    assert bench["system_calls"]["first_in_each_segment"]["others"] >= 8
    assert bench["system_calls"]["in_known_segments"]["others"] == 0


def test_a_file_then_variables_then_flags(tmp_path):
    config = tmp_path / "settings.json"
    config.write_text('{"rails": 1, "nic_port": 1, "timeout": 1}')
    environment = os.environ | {"SHARDWIRE_NIC_PORT": "0", "SHARDWIRE_TIMEOUT": "2"}
    found = run_json("doctor", "--config", config, "--set", "timeout=3", env=environment)[
        "settings"
    ]
    assert (found["rails"], found["nic_port"], found["timeout"]) == ("1", "0", "3")


def test_an_unknown_key_suggests_the_nearest():
    result = run("doctor", "--set", "trafic_class=1")
    assert result.returncode == 2 and "did you mean traffic_class?" in result.stderr


def test_settings_reach_the_ranks(large, tmp_path):
    config = tmp_path / "settings.json"
    config.write_text('{"registration_budget": "1 MiB"}')
    result = run("reshard", large, "--to", "dp=1", "--config", config)
    assert result.returncode == 1 and "source rank 0" in result.stderr
    assert "registration_budget of 1.05 MB" in result.stderr
    assert reshard(large, None, "dp=1", "--config", config, "--set", "registration_budget=0")[
        "verified"
    ]
