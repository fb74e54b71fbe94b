"""Which addresses a runtime that listens on all of them gives its peers."""

import os
import re
import subprocess
import sys

import pytest

PROGRAM = """
import numpy as np, shardwire as sw
print(sw.Publisher({"w": np.zeros(1)}, snapshot=True).handle)
"""
DOCKER = {"docker0": "172.17.0.1", "br-0123456789ab": "172.18.0.1"}
SEVERAL = DOCKER | {"br0": "10.1.0.1", "ib0": "10.2.0.1"}


def run_with(interfaces, more="", **settings):
    script = "ip link set lo up; "
    for name, address in interfaces.items():
        script += f"ip link add {name} up type bridge; ip address add {address}/24 dev {name}; "
    command = [
        "unshare",
        "--map-root-user",
        "--net",
        "sh",
        "-ec",
        script + more + 'exec "$@"',
        "sh",
    ]
    variables = {"SHARDWIRE_LISTEN": "0.0.0.0", "PATH": os.environ["PATH"] + ":/usr/sbin:/sbin"}
    return subprocess.run(
        [*command, sys.executable, "-c", PROGRAM],
        env=os.environ | variables | settings,
        capture_output=True,
        text=True,
        timeout=60,
    )


@pytest.mark.parametrize(
    "interfaces, wanted, advertised",
    [
        (SEVERAL, "", ["10.2.0.1", "10.1.0.1"]),
        (DOCKER, "", ["172.17.0.1", "172.18.0.1"]),
        ({}, "", ["127.0.0.1"]),
        (SEVERAL, "br0", ["10.1.0.1"]),
        (SEVERAL, "172.17.0.0/16, eth*, ib*", ["172.17.0.1", "10.2.0.1"]),
    ],
)
def test_infiniband_comes_first_and_a_container_bridge_last_unless_the_setting_chooses(
    interfaces, wanted, advertised
):
    text = run_with(interfaces, SHARDWIRE_INTERFACES=wanted).stdout
    assert re.findall(r"([0-9.]+):[0-9]+", text) == advertised, text


def test_a_choice_that_fits_no_interface_lists_those_that_there_are():
    assert "br0 (10.1.0.1), ib0 (10.2.0.1)" in run_with(SEVERAL, SHARDWIRE_INTERFACES="eth0").stderr


def test_a_short_token_opens_no_port_to_other_hosts():
    assert "fewer than 16 characters" in run_with(SEVERAL, SHARDWIRE_TOKEN="hunter2").stderr


def test_the_master_of_a_job_listens_on_its_address_even_if_that_is_a_secondary_one():
    job = {"MASTER_ADDR": "10.1.0.9", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1", "RANK": "0"}
    more = "ip address add 10.1.0.9/24 dev br0; "
    text = run_with({"br0": "10.1.0.1"}, more, SHARDWIRE_LISTEN="", **job).stdout
    assert re.findall(r"([0-9.]+):[0-9]+", text) == ["10.1.0.9"], text
