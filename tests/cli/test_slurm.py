"""GPUs, cores and signals on a real Slurm, whose two nodes each have four made-up GPUs."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from cluster import GPUS, Cluster
from harness import BIN, PROGRAM, RANK, ROOT, wait_until
from manual import as_installed, block

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("own_meshes")]
SCRIPT = ROOT / "config/jobs/slurm.sbatch"
SHOW = "echo got $RANK $SHARDWIRE_DEVICE of $CUDA_VISIBLE_DEVICES with $SLURM_CPUS_ON_NODE"


@pytest.fixture(scope="module")
def clusters(tmp_path_factory):
    """Gives the cluster that has a process tracker, and keeps only the latest one running."""
    assert os.geteuid() == 0, "namespaces and Slurm need root"
    running = {}

    def having(tracker):
        if tracker not in running:
            close()
            running[tracker] = made = Cluster(tmp_path_factory.mktemp(tracker))
            made.connect()
            made.start_slurm(tracker, has_gpus=True)
        return running[tracker]

    def close():
        while running:
            running.popitem()[1].close()

    yield having
    close()


@pytest.fixture
def cluster(request, clusters, own_meshes, monkeypatch):
    made = clusters(getattr(request, "param", "pgid"))
    monkeypatch.setenv("SLURM_CONF", str(made.folder / "slurm.conf"))
    monkeypatch.setenv("PATH", f"{BIN}:{os.environ['PATH']}")
    yield made
    made.succeed("scancel", "--user=root")
    wait_until(lambda: not made.succeed("squeue", "-h"), seconds=60)


def resources_in(text):
    """For each rank in turn: its GPU, the visible ones, and its node's count of cores."""
    found = re.findall(r"got (\d+) (?:(\d) )?of (?:(\S+) )?with (\d+)", text)
    return [(gpu, visible, int(cpus)) for _, gpu, visible, cpus in sorted(found)]


def on_both_nodes(gpus, visible, cpus):
    return [(gpu, visible, cpus) for gpu in gpus] * 2


@pytest.mark.parametrize(
    "mesh, arguments, expected",
    [
        ("gpus=4", [], on_both_nodes("0123", "0,1,2,3", 16)),
        ("gpus=2", ["-pgpu"], on_both_nodes("01", "0,1", 8)),
        ("gpus=4", ["--exclusive"], on_both_nodes("0123", "0,1,2,3", 24)),
        ("gpus=2", ["--gres=gpu:3", "-c", "5"], on_both_nodes("01", "0,1,2", 5)),
        ("gpus=2", ["--gres=gpu:1", "--cpus-per-gpu=3"], on_both_nodes("00", "0", 3)),
        ("gpus=2", ["--gres=none"], on_both_nodes([""] * 2, "", 8)),
        ("n=3", [], on_both_nodes([""] * 3, "", 3)),
    ],
)
def test_a_launch_asks_for_its_ranks_gpus_and_cores(cluster, mesh, arguments, expected):
    flags = ["--mesh", f"hosts=2,{mesh}", "--on", "slurm", "--no-fold"]
    flags += [f"--launcher-arg={word}" for word in arguments]
    if not expected[0][1]:  # Slurm hides no GPU here, as it would by control groups.
        flags += ["--env", "CUDA_VISIBLE_DEVICES="]
    result = cluster.run("head", PROGRAM, "launch", *flags, "--", "sh", "-c", SHOW)
    assert result.returncode == 0, result.stderr
    assert resources_in(result.stdout) == expected
    is_short = bool({"--gres=gpu:1", "--gres=none"} & {*arguments})
    assert result.stderr.count("Slurm gave") == 2 * is_short, result.stderr


@pytest.mark.parametrize("arguments", [[], ["--gpus-per-node=2"], ["--gres=gpu:2"]])
def test_the_scripts_ranks_get_the_gpus_that_it_counts(cluster, arguments):
    flags = ["--wait", "--nodes=2", "--output=out", *arguments]
    cluster.succeed("sbatch", *flags, SCRIPT, "sh", "-c", SHOW)
    assert resources_in(Path("out").read_text()) == on_both_nodes("0123", "0,1,2,3", 24)


def test_the_manuals_batch_job(cluster):
    shutil.copy(SCRIPT, ".")
    Path("trainer").write_text(f"#!/bin/sh\n{SHOW}\n")
    Path("trainer").chmod(0o755)
    env = as_installed(SBATCH_WAIT="1", SBATCH_OUTPUT="out")
    cluster.succeed("sh", "-ec", block("docs/how-to/slurm.md", "sbatch"), env=env)
    assert resources_in(Path("out").read_text()) == on_both_nodes("0123", "0,1,2,3", 24)


def test_the_scripts_ranks_join_and_transfer(cluster):
    cluster.succeed("sbatch", "--wait", "--nodes=2", "--output=out", SCRIPT, RANK, "report")
    report = json.loads(re.search(r"report (.*)", Path("out").read_text())[1])
    assert report == {"mesh": "hosts=2,gpus=4", "ranks": list(range(8)), "sum": 4950}


def torchrun(ranks):
    flags = ["--standalone", f"--nproc-per-node={ranks}", "--no-python"]
    return [sys.executable, "-m", "torch.distributed.run", *flags]


@pytest.mark.parametrize(
    "launcher, near",
    [
        (["srun", "-N2", "--ntasks-per-node=2", "--gpus-per-node=2"], GPUS[:2] * 2),
        (["srun", "-N1", "-n4", "--gpus-per-task=1"], GPUS),
        (["srun", "-N1", "-n1", "--gpus-per-node=4"], [""]),
        (["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "3"], GPUS[:3]),
        (["env", "CUDA_VISIBLE_DEVICES=3,1,0", *torchrun(2)], [GPUS[1], GPUS[3]]),
        ([PROGRAM, "launch", "--mesh", "gpus=2", "--"], GPUS[:2]),
        ([PROGRAM, "launch", "--mesh", "hosts=1", "--", *torchrun(2)], GPUS[:2]),
        (["env", "JOB_COMPLETION_INDEX=3", "CUDA_VISIBLE_DEVICES=2"], [GPUS[2]]),
        (["env", "CUDA_VISIBLE_DEVICES=1", f"SHARDWIRE_NICS_NEAR={GPUS[0]}"], [GPUS[0]]),
        (["env"], [""]),
    ],
)
def test_each_rank_takes_the_nics_near_its_own_gpu(cluster, launcher, near):
    text = cluster.succeed(*launcher, RANK, "settings", host="alpha")
    found = [json.loads(one)["nics_near"] for one in re.findall(r"settings (.*)", text)]
    assert sorted(found) == sorted(near)


# It notes each signal, and at SIGTERM takes longer to save its work than a hurried end allows.
SAVER = """
import os, signal, time
wanted = {signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM}
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
with open("signals-" + os.environ["RANK"], "a", buffering=1) as notes:
    print("up", file=notes)
    end = float("inf")
    while time.monotonic() < end:
        if caught := signal.sigtimedwait(wanted, 0.2):
            print(signal.Signals(caught.si_signo).name, file=notes)
            end = min(end, time.monotonic() + 5) if caught.si_signo == signal.SIGTERM else end
    print("saved", file=notes)
"""


def have_noted(ranks, *words):
    files = [Path(f"signals-{rank}") for rank in range(ranks)]
    return all(file.exists() and file.read_text().split() == [*words] for file in files)


@pytest.mark.parametrize("way", [[], ["--batch"], ["--full"]])
@pytest.mark.parametrize("cluster", ["pgid", "linuxproc"], indirect=True)
def test_a_warning_reaches_each_rank_once(cluster, way):
    flags = ["--parsable", "--nodes=2", "--output=out"]
    job = cluster.succeed("sbatch", *flags, SCRIPT, sys.executable, "-Sc", SAVER).strip()
    wait_until(lambda: have_noted(8, "up"), seconds=60)
    cluster.succeed("scancel", "--signal=USR1", *way, job)
    wait_until(lambda: have_noted(8, "up", "SIGUSR1"))
    cluster.succeed("scancel", "--signal=USR2", *way, job)
    wait_until(lambda: have_noted(8, "up", "SIGUSR1", "SIGUSR2"))
    time.sleep(2)  # For a second copy to come.
    assert have_noted(8, "up", "SIGUSR1", "SIGUSR2")
    assert "8 running" in cluster.succeed(PROGRAM, "ps")
    cluster.succeed(PROGRAM, "stop", f"job-{job}", "--force")


@pytest.mark.parametrize("is_batch", [True, False])
@pytest.mark.parametrize("cluster", ["linuxproc", "pgid"], indirect=True)
def test_ranks_can_save_their_work_when_the_job_is_cancelled(cluster, is_batch):
    program = [sys.executable, "-Sc", SAVER]
    start = [PROGRAM, "launch", "--mesh", "hosts=2,gpus=4", "--on", "slurm", "--"]
    if is_batch:
        start = ["sbatch", "--wait", "--nodes=2", "--output=out", SCRIPT]
    with subprocess.Popen(cluster.on("head", *start, *program)):
        wait_until(lambda: have_noted(8, "up"), seconds=60)
        cluster.succeed("scancel", "--user=root")
    wait_until(lambda: have_noted(8, "up", "SIGTERM", "saved"))
