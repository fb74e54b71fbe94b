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


@pytest.mark.parametrize(
    "interfaces, advertised",
    [
        (DOCKER | {"br0": "10.1.0.1", "ib0": "10.2.0.1"}, ["10.2.0.1", "10.1.0.1"]),
        (DOCKER, ["172.17.0.1", "172.18.0.1"]),
        ({}, ["127.0.0.1"]),
    ],
)
def test_infiniband_comes_first_and_a_container_bridge_only_as_a_last_resort(
    interfaces, advertised
):
    script = "ip link set lo up; "
    for name, address in interfaces.items():
        script += f"ip link add {name} up type bridge; ip address add {address}/24 dev {name}; "
    command = ["unshare", "--map-root-user", "--net", "sh", "-ec", script + 'exec "$@"', "sh"]
    variables = {"SHARDWIRE_LISTEN": "0.0.0.0", "PATH": os.environ["PATH"] + ":/usr/sbin:/sbin"}
    text = subprocess.check_output(
        [*command, sys.executable, "-c", PROGRAM], env=os.environ | variables, text=True, timeout=60
    )
    assert re.findall(r"([0-9.]+):[0-9]+", text) == advertised, text
