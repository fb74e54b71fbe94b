"""`doctor --peer` between two network namespaces, on a path that is whole, slow or broken."""

import json
import os
import subprocess

import pytest
from harness import PROGRAM

# The server gets a namespace of its own, and prints its address on a pipe once it listens.
SCRIPT = """
ip link set lo up
mkfifo ready said
unshare --net sh -ec '
  echo >ready; cat ready >/dev/null
  ip link set lo up; ip address add 10.9.0.2/24 dev far; ip link set far up
  until ip link show far | grep -q "state UP"; do sleep 0.05; done
  eval "$AT_SERVER"
  exec "$PROGRAM" doctor --serve' >said &
exec 3<said
cat ready >/dev/null
ip link add near up type veth peer name far netns $!
ip address add 10.9.0.1/24 dev near
echo >ready
read -r line <&3; read -r line <&3
until ip link show near | grep -q "state UP"; do sleep 0.05; done
eval "$AT_CLIENT"
eval "\"$PROGRAM\" ${line#shardwire} $FLAGS"
"""


def examine(folder, at_server="", at_client="", flags="--json"):
    variables = {"PROGRAM": str(PROGRAM), "AT_SERVER": at_server, "AT_CLIENT": at_client}
    variables |= {"FLAGS": flags, "PATH": os.environ["PATH"] + ":/usr/sbin:/sbin"}
    own = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child"]
    return subprocess.run(
        [*own, "sh", "-ec", SCRIPT],
        cwd=folder,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=120,
    )


def report_of(folder, **changes):
    done = examine(folder, **changes)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    return report, {one["step"]: one for one in report["steps"]}


@pytest.mark.parametrize("transport", ["tcp", "libfabric"])
def test_a_whole_path_has_tls_and_rates(tmp_path, transport):
    choice = f"export SHARDWIRE_TRANSPORT={transport} FI_PROVIDER=tcp"
    report, steps = report_of(
        tmp_path, at_server=choice, at_client=choice + " SHARDWIRE_LISTEN=10.9.0.1:7000"
    )
    assert report["broken"] is None
    assert "TLS 1.3" in steps["token"]["detail"]
    assert "B/s" in steps[f"{transport} read"]["detail"]
    assert "B/s" in steps[f"{transport} write"]["detail"]


def test_a_slow_step_is_named(tmp_path):
    limit = "tc qdisc add dev far root tbf rate 20mbit burst 32k latency 50ms"
    report, steps = report_of(tmp_path, at_server=limit)
    assert report["broken"] is None
    assert steps["tcp read"]["state"] == "slow"
    assert "0% of the link's 10 Gbit/s" in steps["tcp read"]["detail"]


@pytest.mark.parametrize(
    "changes, step, cause",
    [
        ({"at_client": "ip address flush dev near"}, "connect to 10.9.0.2", "unreachable"),
        ({"at_client": "export SHARDWIRE_TOKEN=" + "x" * 32}, "token", "another token"),
        (
            {"at_server": "export SHARDWIRE_TRANSPORT=libfabric FI_PROVIDER=tcp"},
            "tcp",
            "does not offer tcp",
        ),
    ],
)
def test_the_broken_step_is_named(tmp_path, changes, step, cause):
    done = examine(tmp_path, flags="", **changes)
    assert done.returncode != 0
    assert f"broken is '{step}" in done.stderr
    assert cause in done.stdout
