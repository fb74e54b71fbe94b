"""Launching through real ssh and Slurm, and joining under srun, torchrun and mpirun."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from harness import BIN, PROGRAM, RANK, ROOT, wait_until
from manual import block
from processes import AWKWARD_WORDS, SHOW_WORDS, Terminal, holders_of, with_text_in

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("own_meshes")]


@pytest.fixture(params=["ssh", "slurm"])
def launch(request, cluster, own_meshes):
    """The start of a command that launches two ranks on each of alpha and beta."""
    command = [PROGRAM, "launch", "--mesh", "hosts=2,gpus=2", "--on", request.param]
    if request.param == "ssh":
        config = request.getfixturevalue("ssh_config")
        yield [*command, "--hosts", "alpha,beta", f"--launcher-arg=-F{config}"]
        return
    request.getfixturevalue("slurm")
    yield command
    # Before `own_meshes` kills srun, which would then keep its nodes from every later test.
    wait_until(lambda: not cluster.succeed("squeue", "-h"))


def assert_reported(text, mesh):
    report = json.loads(re.search(r"report (.*)", text)[1])
    assert report == {"mesh": mesh, "ranks": [0, 1, 2, 3], "sum": 4950}


def has_keepers(cluster):
    return any(map(cluster.has_process, with_text_in("cmdline", f"{PROGRAM}\0keeper")))


def test_ranks_call_and_transfer_across_hosts(cluster, launch):
    assert_reported(cluster.succeed(*launch, "--", RANK, "report"), "hosts=2,gpus=2")


def test_arguments_reach_remote_ranks_unchanged(cluster, launch):
    program = [sys.executable, "-c", SHOW_WORDS, *AWKWARD_WORDS]
    lines = cluster.succeed(*launch, "--no-fold", "--", *program).splitlines()
    assert [json.loads(line[4:]) for line in lines] == [AWKWARD_WORDS] * 4


def test_the_manuals_three_ways_to_launch(cluster, ssh_config, slurm):
    aliases = "Host a\nHostName alpha\nHost b\nHostName beta\n"
    Path("ssh_config").write_text(ssh_config.read_text() + aliases)
    scripts = {
        "ssh": f'exec {shutil.which("ssh")} -F {Path.cwd()}/ssh_config "$@"',
        "trainer": 'echo "ran on $(hostname)" $SLURM_JOB_PARTITION "$@" >>ranks',
    }
    for name, script in scripts.items():
        Path(name).write_text(f"#!/bin/sh\n{script}\n")
        Path(name).chmod(0o755)
    env = os.environ | {"PATH": f"{Path.cwd()}:{BIN}:{os.environ['PATH']}"}
    cluster.succeed("sh", "-ec", block("docs/how-to/meshes.md", "--on ssh"), env=env)
    cluster.succeed("sh", "-ec", block("docs/how-to/slurm.md", "--on slurm"), env=env)
    places = ["head --lr 0.1", "alpha", "beta", "alpha gpu", "beta gpu"]
    ran = Path("ranks").read_text().splitlines()
    assert sorted(ran) == sorted(f"ran on {place}" for place in places * 8)
    wait_until(lambda: not cluster.succeed("squeue", "-h"))


def test_a_detached_mesh(cluster, launch, own_meshes):
    cluster.succeed(*launch, "--name", "job", "--detach")
    assert not with_text_in("cmdline", own_meshes)
    listed = json.loads(cluster.succeed(PROGRAM, "ps", "job", "--json"))["ranks"]
    assert [rank["host"] for rank in listed] == ["alpha", "alpha", "beta", "beta"]
    assert not any("127." in rank["address"] for rank in listed)
    script = """
        locate [hosts=0]
        locate [hosts=1]
        locate [gpus=0]
        respawn [hosts=1,gpus=0]
        tensor w f32 100
        call tensors.sum $w[0]
        call tensors.sum $w[2]"""
    for host in ["head", "alpha"]:
        text = cluster.succeed(PROGRAM, "repl", "job", input=script, host=host)
        assert re.findall("(.*) within direct", text) == ["wholly", "wholly", "not wholly"]
        assert text.count("0-3: 4950.0") == 2
    cluster.succeed(PROGRAM, "stop", "job")
    wait_until(lambda: not holders_of(own_meshes) and not has_keepers(cluster), seconds=5)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_the_launcher(cluster, launch, own_meshes, ending):
    stubborn = "trap '' TERM INT; setsid sleep 600 & echo up $RANK; sleep 600"
    command = cluster.on("head", *launch, "--", "sh", "-c", stubborn)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as launcher:
        assert all("up" in launcher.stdout.readline() for _ in range(4))
        assert has_keepers(cluster)
        launcher.send_signal(ending)
        wait_until(lambda: not holders_of(own_meshes) and not has_keepers(cluster), seconds=5)


def test_a_host_that_refuses_ends_the_launch(cluster, ssh_config):
    flags = ["--on", "ssh", "--hosts", "alpha,head", f"--launcher-arg=-F{ssh_config}"]
    result = cluster.run("head", PROGRAM, "launch", "--mesh", "n=2", *flags)
    assert result.returncode == 1
    assert re.search("ssh to head.*refused", result.stderr.splitlines()[-1])
    wait_until(lambda: not has_keepers(cluster), seconds=5)


def test_a_host_that_is_cut_off_fails_only_its_ranks(cluster, launch):
    cluster.succeed(*launch, "--name", "job", "--detach", "--set", "frozen_after=2")
    repl = [PROGRAM, "repl", "job", "--set", "connect_timeout=2"]
    cluster.succeed(*repl, input="new tensors tensors")
    cluster.shell("head", "ip link set to-beta down")
    try:
        result = cluster.run("head", *repl, input='call tensors.create ["w", [1]]')
    finally:
        cluster.shell("head", "ip link set to-beta up")
    assert "0-1: <tensor w" in result.stdout and "2 of 4 ranks failed" in result.stderr
    wait_until(lambda: "4 running" in cluster.succeed(PROGRAM, "ps"))
    cluster.succeed(PROGRAM, "stop", "job")


def test_time_in_the_queue_is_no_timeout(cluster, slurm):
    def states():
        return cluster.succeed("squeue", "-h", "-o", "%t").split()

    blocker = cluster.succeed("sbatch", "--parsable", "-N2", "--wrap", "sleep 600").strip()
    wait_until(lambda: states() == ["R"])
    flags = ["--mesh", "hosts=2", "--on", "slurm", "--start-timeout", 3]
    command = cluster.on("head", PROGRAM, "launch", *flags, "--", "true")
    with subprocess.Popen(command) as impatient:
        wait_until(lambda: "PD" in states())
        impatient.send_signal(signal.SIGINT)
    wait_until(lambda: states() == ["R"])
    with subprocess.Popen(command) as patient:
        wait_until(lambda: "PD" in states())
        time.sleep(5)
        cluster.succeed("scancel", blocker)
        assert patient.wait(120) == 0


def test_the_slurm_script_on_nodes_with_no_gpus(cluster, slurm, monkeypatch):
    monkeypatch.setenv("PATH", f"{BIN}:{os.environ['PATH']}")
    script = ROOT / "config/jobs/slurm.sbatch"
    cluster.succeed("sbatch", "--wait", "--nodes=2", "--output=out", script, "echo", "ran")
    assert re.search(r"^\[0-1\] ran$|\[[01]\] ran\n\[[01]\] ran", Path("out").read_text(), re.M)


def test_logs_come_from_hosts_that_share_no_files(cluster, ssh_config, tmp_path):
    """On beta, and only there, another folder hides the one for logs."""
    Path("logs").mkdir()
    cluster.shell("beta", f"mount -t tmpfs none {tmp_path}/logs")
    flags = ["--on", "ssh", "--hosts", "alpha,beta", f"--launcher-arg=-F{ssh_config}"]
    flags += ["--mesh", "n=2", "--name", "job", "--detach", "--log-dir", "logs"]
    script = "trap 'echo last words; exit' TERM; hostname; sleep 600 & wait"
    cluster.succeed(PROGRAM, "launch", *flags, "--", "sh", "-c", script)
    wait_until(lambda: cluster.succeed(PROGRAM, "logs", "job") == "[0] alpha\n[1] beta\n")
    command = cluster.on("head", PROGRAM, "logs", "job", "--rank", 1, "--follow")
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as follower:
        assert follower.stdout.readline() == "[1] beta\n"
        cluster.succeed(PROGRAM, "stop", "job")
        assert (follower.stdout.read(), follower.wait()) == ("[1] last words\n", 0)
    result = cluster.run("head", PROGRAM, "logs", "job")
    assert (result.returncode, result.stdout) == (1, "[0] alpha\n[0] last words\n")
    assert "rank 1" in result.stderr and f"{tmp_path}/logs on beta" in result.stderr


def test_joining_under_srun(cluster, slurm):
    assert_reported(cluster.succeed("srun", "-N2", "-n4", RANK, "report"), "ranks=4")


def test_joining_under_mpirun(cluster, ssh_config):
    flags = ["--allow-run-as-root", "--host", "alpha:2,beta:2", "--bind-to", "none"]
    flags += ["--mca", "plm_rsh_args", f"-F{ssh_config}", "-x", "SHARDWIRE_TOKEN"]
    flags += ["-x", "SHARDWIRE_MESH=dp=2,tp=2"]
    text = cluster.succeed("mpirun", *flags, RANK, "report", host="alpha")
    assert_reported(text, "dp=2,tp=2")


def test_joining_under_torchrun(cluster):
    def torchrun(node):
        flags = ["--nnodes=2", "--nproc-per-node=2", f"--node-rank={node}", "--master-addr=beta"]
        return [sys.executable, "-m", "torch.distributed.run", *flags, "--no-python"]

    commands = [
        cluster.on(host, *torchrun(node), RANK, "report")
        for node, host in enumerate(["beta", "alpha"])
    ]
    assert_reported(cluster.run_together(commands), "ranks=4")


def test_a_mesh_with_no_keepers_heals_after_a_cut(cluster):
    job = ["SHARDWIRE_MESH=pods=2", "SHARDWIRE_RENDEZVOUS=alpha", "SHARDWIRE_MESH_NAME=job"]
    ranks = [
        subprocess.Popen(cluster.on(host, "env", *job, f"JOB_COMPLETION_INDEX={index}", RANK))
        for index, host in enumerate(["alpha", "beta"])
    ]
    wait_until(lambda: "2 running" in cluster.succeed(PROGRAM, "ps"))
    flags = ["--set", "frozen_after=1", "--set", "connect_timeout=1", "--interval", 0.2]
    terminal = Terminal(*cluster.on("head", PROGRAM, "top", "job", *flags))
    terminal.expect("2 of 2 ranks answer")
    cluster.shell("head", "ip link set to-beta down")
    try:
        terminal.expect("1 +frozen")
        time.sleep(4)
    finally:
        cluster.shell("head", "ip link set to-beta up")
    terminal.expect("2 of 2 ranks answer")
    cluster.succeed(PROGRAM, "stop", "job")
    assert [rank.wait(20) for rank in ranks] == [0, 0]


def test_joining_with_the_variables_of_the_kubernetes_manifest(cluster):
    manifest = (ROOT / "config/jobs/kubernetes.yaml").read_text()
    variables = [
        f"{name}={value}".replace("mesh-0.mesh", "alpha")
        for name, value in re.findall(r"name: (SHARDWIRE_\w+)\s+value: (\S+)", manifest)
    ]
    commands = [
        cluster.on(host, "env", *variables, f"JOB_COMPLETION_INDEX={index}", RANK, "report")
        for index, host in enumerate(["alpha", "beta", "head", "beta"])
    ]
    assert_reported(cluster.run_together(commands[::-1]), "pods=4")
