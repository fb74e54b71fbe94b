"""Inside programs that Shardwire did not start: prompts, notebooks, torchrun and Ray."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from cluster import ADDRESSES, Cluster
from harness import PROGRAM, run
from processes import Terminal

import shardwire as sw

HERE = Path(__file__).parent
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
SHARED_TOKEN = "SHARDWIRE_TOKEN=one token that is long enough for both hosts"

CELLS = [
    "import shardwire as sw, time",
    "class Greeter(sw.Actor):\n @sw.endpoint\n def greet(self, pause=0):\n"
    "  time.sleep(pause); print('hello' * 2); return sw.current_rank() + 700\n",
    "greeters = sw.spawn_procs({'n': 2}).spawn('greeter', Greeter)",
]


@pytest.mark.parametrize(
    "arguments, prompt", [(["-q"], ">>> "), (["-m", "IPython", "--simple-prompt"], r"In \[\d\]: ")]
)
def test_classes_defined_at_a_prompt(arguments, prompt, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    terminal = Terminal("env", "--default-signal=INT", sys.executable, *arguments)
    # From 3.13, Python's own prompt indents each line by itself.
    indents = arguments == ["-q"] and sys.version_info >= (3, 13)
    for cell in [*CELLS, "greeters.greet.call().get()"]:
        terminal.expect(prompt)
        terminal.type((re.sub("\n +", "\n", cell) if indents else cell) + "\n")
    terminal.expect(r"\[700, 701\]")
    terminal.type("pending = greeters.greet.call(1000); print(6**7); pending.get()\n")
    terminal.expect("279936")
    terminal.type("\x03")
    terminal.expect("KeyboardInterrupt")
    terminal.expect(prompt)
    terminal.type("exit()\n")
    assert terminal.process.wait(30) == 0


def test_a_jupyter_kernel(tmp_path, monkeypatch):
    from jupyter_client.manager import start_new_kernel

    monkeypatch.setenv("HOME", str(tmp_path))
    manager, client = start_new_kernel()
    shown, heard = [], tmp_path / "heard"

    def show(message):
        shown.append(message)
        if "hellohello" in message["content"].get("text", ""):
            heard.touch()

    # The client drops output that comes after its cell has ended.
    last = f"""import os
print(await greeters.greet.call()); greeters.stop()
while not os.path.exists({str(heard)!r}): time.sleep(0.01)"""
    try:
        for cell in [*CELLS, last]:
            reply = client.execute_interactive(cell, timeout=60, output_hook=show)
            assert reply["content"]["status"] == "ok", reply["content"]
    finally:
        client.stop_channels()
        manager.shutdown_kernel()
    text = json.dumps([one["content"] for one in shown if one["msg_type"] == "stream"])
    assert "[700, 701]" in text and "hellohello" in text


def test_a_mesh_from_the_launcher_outlives_it():
    class Ranks(sw.Actor):
        @sw.endpoint
        def get(self):
            return sw.current_rank()

    rank = [sys.executable, "-m", "shardwire.rank"]
    assert run("launch", "--mesh", "n=2", "--name", "kept", "--detach", "--", *rank).returncode == 0
    with sw.attach("kept") as procs:
        procs.spawn("ranks", Ranks)
    assert sw.attach("kept").actors("ranks").get.call().get() == [0, 1]
    assert subprocess.run([sys.executable, "-m", "shardwire", "stop", "kept"]).returncode == 0
    assert "kept" not in subprocess.check_output([PROGRAM, "ps"], text=True)


def test_torchrun():
    flags = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    command = [*TORCHRUN, *flags, HERE / "embedded_rank.py"]
    assert subprocess.check_output(command, text=True, timeout=180).count("exact") == 2


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as made:
        made.connect()
        yield made


def across_hosts(cluster, folder, settings):
    """Each host has its own home, and its own processes, which the other cannot map."""
    processes = []
    for node, host in enumerate(["head", "beta"]):
        (home := folder / host).mkdir()
        env = ["env", "-u", "SHARDWIRE_TOKEN", "-u", "XDG_STATE_HOME", "-u", "XDG_CONFIG_HOME"]
        env += [f"HOME={home}", "GLOO_SOCKET_IFNAME=eth0", *settings(ADDRESSES[host])]
        flags = ["--nnodes=2", f"--node-rank={node}", f"--master-addr={ADDRESSES['head']}"]
        command = cluster.on(host, *env, *TORCHRUN, *flags, HERE / "embedded_rank.py")
        processes.append(
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        )
    text = "".join(one.communicate(timeout=180)[0] for one in processes)
    return [one.returncode for one in processes], text


@pytest.mark.cluster
@pytest.mark.parametrize(
    "settings, words",
    [
        (lambda address: [f"SHARDWIRE_LISTEN={address}", SHARED_TOKEN], None),
        (lambda address: [f"SHARDWIRE_LISTEN={address}"], "SHARDWIRE_TOKEN"),
        (lambda _: [SHARED_TOKEN], None),
        (lambda _: [SHARED_TOKEN, "SHARDWIRE_LISTEN=127.0.0.1"], "SHARDWIRE_LISTEN"),
    ],
)
def test_torchrun_across_hosts_with_separate_homes(cluster, tmp_path, settings, words):
    statuses, text = across_hosts(cluster, tmp_path, settings)
    if words:
        assert statuses != [0, 0] and words in text, text
    else:
        assert statuses == [0, 0] and len(re.findall(r"exact by .*'tcp'", text)) == 2, text


@pytest.fixture(scope="module")
def ssh_config(cluster):
    return cluster.start_sshd()


DRIVER = """
import subprocess, sys, os, numpy as np, shardwire as sw
class Adder(sw.Actor):
    def __init__(self, base):
        self.base = base
    @sw.endpoint
    def add(self, more):
        return int(self.base.sum() + more.sum())
    @sw.endpoint
    def read(self, handle):
        handle.read_into(out := np.zeros(3)).get()
        return out.tolist()
def is_open():
    lines = subprocess.check_output(["ss", "-Hltnp"], text=True).splitlines()
    return any(f"pid={os.getpid()}," in one and "127.0.0.1:" not in one for one in lines)
start, large = sys.argv[1], np.ones(1 << 20)
if start == "local first":
    with sw.spawn_procs({"n": 1}, env={"SHARDWIRE_LISTEN": "0.0.0.0"}) as near:
        assert near.spawn("adder", Adder, large).add.call_one(large).get() == 2 << 20
    assert not is_open()
with sw.spawn_procs({"n": 1}, on="ssh", hosts=["beta"], launcher_args=["-F", sys.argv[2]]) as far:
    try:
        adder = far.spawn("adder", Adder, large)
    except sw.PeerLostError as failure:
        sys.exit(print("open" if is_open() else "closed", failure))
    print("sum", adder.add.call_one(large).get())
    if start == "remote first":
        with sw.Buffer(np.arange(3.0)) as buffer:
            print("read", adder.read.call_one(buffer.handle).get())
"""


@pytest.mark.cluster
@pytest.mark.parametrize(
    "start, variables, words",
    [
        ("remote first", [], r"sum 2097152\nread \[0.0, 1.0, 2.0\]"),
        ("local first", [], "sum 2097152"),
        ("remote first", ["SHARDWIRE_LISTEN=127.0.0.1"], "closed .*SHARDWIRE_LISTEN"),
    ],
)
def test_ranks_on_other_hosts_reach_their_caller(cluster, ssh_config, start, variables, words):
    driver = [sys.executable, "-c", DRIVER, start, ssh_config]
    result = cluster.run("head", "env", *variables, *driver)
    assert result.returncode == 0 and re.search(words, result.stdout), result.stdout + result.stderr


@pytest.mark.cluster
def test_ray(cluster):
    job = ["env", "RAY_USAGE_STATS_ENABLED=0", sys.executable, HERE / "ray_job.py"]
    result = cluster.run("beta", *job)
    assert result.returncode == 0 and "exact" in result.stdout, result.stderr
