"""Both tutorials, step by step."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
from harness import BIN
from manual import block, left_running, save_files, shell


@pytest.fixture(autouse=True)
def new_user(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(BIN.parent / "python"))
    for name in "SHARDWIRE_TOKEN", "XDG_CONFIG_HOME":
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def own_host():
    """The start of a command that runs in a network of its own, where every port is free."""
    script = "PATH=$PATH:/sbin ip link set lo up; echo; exec cat"
    command = ["unshare", "--map-root-user", "--net", "sh", "-ec", script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline()
        yield ["nsenter", "-t", str(holder.pid), "--user", "--net", "--preserve-credentials"]


def check_pulls(text, transport):
    pulls = re.findall(rf"(?m)^version (\d+) over {transport}: loss (\S+)$", text)
    versions, losses = [int(one) for one, _ in pulls], [float(one) for _, one in pulls]
    assert len(pulls) == 3 and versions == sorted(set(versions)), text
    assert losses[-1] < losses[0], text


def test_python_on_one_host(own_host):
    check_pulls(block("docs/tutorials/python.md", "over shm"), "shm")
    save_files("docs/tutorials/python.md")
    with left_running(block("docs/tutorials/python.md", "trainer.py 127.0.0.1"), own_host):
        check_pulls(
            shell(block("docs/tutorials/python.md", "generator.py 127.0.0.1"), own_host), "shm"
        )
        mistake = block("docs/tutorials/python.md", "forgetful.py")
        with pytest.raises(subprocess.CalledProcessError) as failure:
            shell("exec 2>&1\n" + mistake, own_host)
    assert re.search(r"PlanError: .*0\.(weight|bias).*32:64", failure.value.output)


@pytest.mark.cluster
def test_python_on_two_hosts(cluster, ssh_config):
    save_files("docs/tutorials/python.md")
    alpha, beta = cluster.on("alpha"), cluster.on("beta")
    # ssh logs in to the cluster's folder, so that is the trainer's home.
    shell(block("docs/how-to/slow-sync.md", "shardwire doctor"), alpha, HOME=str(cluster.folder))
    scp = f'scp() {{ {shutil.which("scp")} -O -F "{ssh_config}" "$@"; }}\n'
    (cluster.folder / ".bashrc").unlink()  # No scp works with a login script that prints.
    shell(scp + block("docs/tutorials/python.md", "scp alpha"), beta)
    trainer = block("docs/tutorials/python.md", "trainer.py 0.0.0.0")
    with left_running(trainer, alpha, HOME=str(cluster.folder)):
        check_pulls(shell(block("docs/tutorials/python.md", "generator.py alpha"), beta), "tcp")


def test_caf(own_host):
    shell(f"cmake --install '{BIN.parent}' --prefix ~/.local")
    save_files("docs/tutorials/caf.md")
    shell(block("docs/tutorials/caf.md", "cmake -B"))
    assert Path("build/client").exists()
    start = block("docs/tutorials/caf.md", "build/server")
    with left_running(start, own_host, stdout=subprocess.PIPE) as server:
        assert server.stdout.readline().startswith("serving at ")
        text = shell(block("docs/tutorials/caf.md", "build/client"), own_host)
    assert text == block("docs/tutorials/caf.md", "read 24 bytes")
