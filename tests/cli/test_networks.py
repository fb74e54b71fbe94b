"""Where ranks listen when nobody has said, on hosts that have several interfaces.

Besides eth0, alpha and beta each have a docker0 with one and the same address, which the kernel
lists first, and an interface that stands for a public one.
"""

import json
import re
import subprocess
import sys

import pytest
from cluster import ADDRESSES, Cluster
from harness import PROGRAM, RANK, wait_until

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("own_meshes")]
HOSTS = ["alpha", "beta"]
BRIDGE = "172.17.0.1"
PUBLIC = {"alpha": "198.51.100.2", "beta": "203.0.113.3"}
ON_ETH0 = {"alpha": {ADDRESSES["alpha"]}, "beta": {ADDRESSES["beta"], "fd77::3"}}


class CrowdedCluster(Cluster):
    def add_host(self, host):
        super().add_host(host)
        for name, address in (
            {"docker0": BRIDGE, "wan0": PUBLIC[host]}.items() if host in HOSTS else []
        ):
            self.shell(
                host, f"ip link add {name} up type bridge; ip addr add {address}/24 dev {name}"
            )


@pytest.fixture(scope="module")
def cluster_class():
    return CrowdedCluster


@pytest.fixture
def over_ssh(ssh_config):
    flags = ["--on", "ssh", "--hosts", "alpha,beta", f"--launcher-arg=-F{ssh_config}"]
    return [PROGRAM, "launch", "--mesh", "hosts=2", *flags]


def torchrun(node):
    flags = ["--nnodes=2", f"--node-rank={node}", f"--master-addr={ADDRESSES['alpha']}"]
    return [sys.executable, "-m", "torch.distributed.run", *flags, "--no-python"]


@pytest.fixture(params=["ssh", "slurm", "srun", "mpirun", "torchrun", "kubernetes"])
def launchers(request, cluster, own_meshes):
    """The starts of the commands that run a rank on alpha and one on beta, as the mesh `job`."""
    named = ["env", "SHARDWIRE_MESH_NAME=job"]
    match request.param:
        case "ssh":
            yield [cluster.on("head", *request.getfixturevalue("over_ssh"), "--name=job", "--")]
        case "slurm" | "srun":
            request.getfixturevalue("slurm")
            own = [PROGRAM, "launch", "--mesh=hosts=2", "--on=slurm", "--name=job", "--"]
            yield [
                cluster.on("head", *named, *(own if request.param == "slurm" else ["srun", "-N2"]))
            ]
            wait_until(lambda: not cluster.succeed("squeue", "-h"))
        case "mpirun":
            flags = ["--allow-run-as-root", "--host", "alpha,beta", "--bind-to", "none"]
            flags += ["--mca", "plm_rsh_args", f"-F{request.getfixturevalue('ssh_config')}"]
            flags += ["-x", "SHARDWIRE_TOKEN", "-x", "SHARDWIRE_MESH_NAME"]
            yield [cluster.on("alpha", *named, "mpirun", *flags)]
        case "torchrun":
            yield [cluster.on(host, *named, *torchrun(node)) for node, host in enumerate(HOSTS)]
        case "kubernetes":
            job = [*named, "SHARDWIRE_MESH=pods=2", f"SHARDWIRE_RENDEZVOUS={ADDRESSES['alpha']}"]
            yield [
                cluster.on(host, *job, f"JOB_COMPLETION_INDEX={index}")
                for index, host in enumerate(HOSTS)
            ]


def listened_on(cluster, host):
    lines = cluster.succeed("ss", "-Hltnp", host=host).splitlines()
    own = [line.split()[3] for line in lines if re.search('"(shardwire|mesh_rank)"', line)]
    return {one.rpartition(":")[0].strip("[]") for one in own}


def hosts_in(address):
    return [one.rpartition(":")[0].strip("[]") for one in address.split("/")[0].split(",")]


def joined_ranks(cluster):
    result = cluster.run("head", PROGRAM, "ps", "job", "--json")
    ranks = json.loads(result.stdout).get("ranks", [])
    return ranks if all(rank["address"] for rank in ranks) else []


def test_ranks_listen_only_on_the_network_of_their_job(cluster, launchers):
    processes = [subprocess.Popen([*one, RANK]) for one in launchers]
    ranks = wait_until(lambda: joined_ranks(cluster), seconds=120)
    listened = {host: listened_on(cluster, host) for host in HOSTS}
    script = "tensor w f32 100\ncall tensors.sum $w[0]\ncall tensors.sum $w[1]"
    assert cluster.succeed(PROGRAM, "repl", "job", input=script).count("0-1: 4950.0") == 2
    cluster.succeed(PROGRAM, "stop", "job")
    assert [one.wait(60) for one in processes] == [0] * len(processes)
    for host, rank in zip(HOSTS, ranks, strict=True):
        # mpirun itself names all of its host's interfaces.
        allowed = ON_ETH0[host] | ({PUBLIC["alpha"]} if "mpirun" in launchers[0] else set())
        assert set(hosts_in(rank["address"])) <= allowed
        # Under srun the ranks meet at the name alpha, and there that leads only to loopback.
        allowed |= {"*"} if "srun" in launchers[0] and host == "alpha" else set()
        assert ADDRESSES[host] in listened[host] and listened[host] <= allowed, listened


@pytest.mark.parametrize(
    "variables, hosts",
    [
        ("WORLD_SIZE=4 LOCAL_WORLD_SIZE=2 RANK=2 MASTER_ADDR=head", [ADDRESSES["alpha"]]),
        ("WORLD_SIZE=4 RANK=2 MASTER_ADDR=head", [ADDRESSES["alpha"]]),
        ("SLURM_JOB_NUM_NODES=2 SLURM_JOB_NODELIST=beta,alpha", [ADDRESSES["alpha"]]),
        # Its own name leads to loopback, which does not tell the interface.
        ("SLURM_JOB_NUM_NODES=2 SLURM_JOB_NODELIST=alpha", [PUBLIC["alpha"], ADDRESSES["alpha"]]),
        (f"JOB_COMPLETION_INDEX=0 MASTER_ADDR={BRIDGE}", [PUBLIC["alpha"], ADDRESSES["alpha"]]),
        ("WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 RANK=1 MASTER_ADDR=head", ["127.0.0.1"]),
        ("WORLD_SIZE=2 RANK=1 MASTER_ADDR=localhost", ["127.0.0.1"]),
        ("JOB_COMPLETION_INDEX=0 SHARDWIRE_LISTEN=127.0.0.1", ["127.0.0.1"]),
        ("SLURM_JOB_NUM_NODES=1 SLURM_JOB_NODELIST=alpha", ["127.0.0.1"]),
    ],
)
def test_a_program_that_joins_no_mesh_listens_as_its_job_needs(cluster, variables, hosts):
    text = cluster.succeed("env", *variables.split(), RANK, "settings", host="alpha")
    assert hosts_in(json.loads(text.removeprefix("settings "))["address"]) == hosts


def test_bulk_data_takes_a_faster_network_than_the_launchers(cluster, over_ssh):
    def bytes_sent():
        link = json.loads(cluster.succeed("ip", "-j", "-s", "link", "show", "ib0", host="alpha"))
        return link[0]["stats64"]["tx"]["bytes"]

    cluster.shell("alpha", f"ip link add ib0 type veth peer ib0 netns {cluster.holders['beta']}")
    try:
        for number, host in enumerate(HOSTS, 1):
            cluster.shell(host, f"ip addr add 10.99.0.{number}/24 dev ib0; ip link set ib0 up")
        show = ["--", "sh", "-c", f"echo $MASTER_ADDR >master-$RANK; exec {RANK}"]
        cluster.succeed(*over_ssh, "--name=job", "--detach", *show)
        ranks = wait_until(lambda: joined_ranks(cluster))
        assert hosts_in(ranks[0]["address"]) == ["10.99.0.1", ADDRESSES["alpha"]]
        with open("master-1") as master:
            assert master.read().strip() == ADDRESSES["alpha"]
        # head has no way to ib0, and so reaches the ranks by their second addresses.
        script = "tensor w f32 1000000 1\ncall tensors.sum $w[0]"
        flags = ["--transport", "tcp"]
        assert "0-1: 1000000.0" in cluster.succeed(PROGRAM, "repl", "job", *flags, input=script)
        assert bytes_sent() > 4_000_000
        cluster.succeed(PROGRAM, "stop", "job")
    finally:
        cluster.shell("alpha", "ip link delete ib0")


SET_SPEED = """
import ctypes, fcntl, socket, struct, sys
link = ctypes.create_string_buffer(struct.pack("I", 1), 44)  # An ethtool_cmd, with ETHTOOL_GSET.
request = struct.pack("16sP16x", b"tap0", ctypes.addressof(link))
fcntl.ioctl(socket.socket(), 0x8946, request)
struct.pack_into("I8xH", link, 0, 2, int(sys.argv[1]))  # ETHTOOL_SSET, and the speed.
fcntl.ioctl(socket.socket(), 0x8946, request)
"""


@pytest.mark.parametrize(
    "address, megabits, is_taken",
    [("10.98.0.1", 50_000, True), ("10.98.0.1", 1000, False), ("192.0.2.1", 50_000, False)],
)
def test_another_ethernet_is_taken_if_it_is_faster_and_private(
    cluster, address, megabits, is_taken
):
    cluster.shell("alpha", f"ip tuntap add tap0 mode tap; ip addr add {address}/24 dev tap0")
    try:
        cluster.shell("alpha", "ip link set tap0 up")
        cluster.succeed(sys.executable, "-c", SET_SPEED, megabits, host="alpha")
        job = ["env", "WORLD_SIZE=2", "RANK=1", "MASTER_ADDR=head"]
        found = json.loads(cluster.succeed(*job, RANK, "settings", host="alpha").split(" ", 1)[1])
    finally:
        cluster.shell("alpha", "ip link delete tap0")
    assert hosts_in(found["address"]) == [address] * is_taken + [ADDRESSES["alpha"]]


def assert_is_not_taken_for_ended(cluster):
    """Of the mesh `job`, which runs on beta, as seen from alpha."""
    quick = ["--set", "connect_timeout=1"]
    stop = cluster.run("alpha", PROGRAM, "stop", "job", *quick)
    assert stop.returncode == 1 and "has ended" not in stop.stdout + stop.stderr
    assert "out of reach" in cluster.succeed(PROGRAM, "ps", *quick, host="alpha")
    again = [PROGRAM, "launch", "--mesh=n=1", "--name=job", *quick, "--", "true"]
    assert "a mesh named 'job' exists" in cluster.run("alpha", *again).stderr
    assert "1 running" in cluster.succeed(PROGRAM, "ps", host="beta")
    cluster.succeed(PROGRAM, "stop", "job", host="beta")


@pytest.mark.parametrize("listen", ["127.0.0.1", BRIDGE])
def test_a_refusal_from_an_address_that_is_also_local_proves_no_death(cluster, listen):
    flags = ["--mesh=n=1", "--name=job", "--detach", f"--set=listen={listen}"]
    cluster.succeed(PROGRAM, "launch", *flags, host="beta")
    assert_is_not_taken_for_ended(cluster)


@pytest.mark.parametrize("advertise", ["", f"{ADDRESSES['beta']},{BRIDGE}"])
def test_a_mesh_behind_a_link_that_is_down_keeps_its_name(cluster, advertise):
    flags = ["--mesh=n=1", "--name=job", "--detach", "--set=listen=0.0.0.0"]
    cluster.succeed(PROGRAM, "launch", *flags, f"--set=advertise={advertise}", host="beta")
    cluster.shell("head", "ip link set to-beta down")
    try:
        assert_is_not_taken_for_ended(cluster)
    finally:
        cluster.shell("head", "ip link set to-beta up")


@pytest.mark.parametrize(
    "job, words",
    [
        ("RANK={} WORLD_SIZE=2", "before torchrun starts"),
        ("SLURM_PROCID={} SLURM_STEP_NUM_TASKS=2", "srun passes on"),
        ("JOB_COMPLETION_INDEX={} SHARDWIRE_MESH=pods=2", "from a Secret"),
    ],
)
def test_hosts_with_no_token_in_common_are_told_how_to_give_one(cluster, tmp_path, job, words):
    def rank(number):
        home = [
            f"XDG_CONFIG_HOME={tmp_path}/{number}",
            f"SHARDWIRE_RENDEZVOUS={ADDRESSES['alpha']}",
        ]
        return ["env", "-u", "SHARDWIRE_TOKEN", *home, *job.format(number).split(), RANK]

    with subprocess.Popen(cluster.on("alpha", *rank(0))) as first:
        try:
            result = cluster.run("beta", *rank(1))
        finally:
            first.kill()
    assert result.returncode == 1
    assert re.search(f"openssl rand.*SHARDWIRE_TOKEN.*{words}", result.stderr), result.stderr
