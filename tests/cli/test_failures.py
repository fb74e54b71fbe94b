"""Bad input and dying processes: one line, the right status, and nothing left behind."""

import contextlib
import json
import os
import resource
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from harness import PROGRAM, run, wait_until
from processes import state_of


def assert_refused(tmp_path, arguments, words):
    before = set(tmp_path.rglob("*"))
    arguments = ["reshard", *arguments, "--out", tmp_path / "new" / "out"]
    result = run(*arguments)
    assert (result.returncode, result.stdout) == (2, "")
    (line,) = result.stderr.splitlines()
    assert words in line and "; " in line, "a cause and a mend"
    assert words in json.loads(run(*arguments, "--json").stdout)["error"]
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    "arguments, words",
    [
        (["--to", "tp"], "NAME=SIZE"),
        (["--to", "tp=4"], "6 attention heads"),
        (["--to", "cp=2"], "'cp'"),
        (["--to", "pp=3"], "has 2"),
        (["--to", "dp=100000"], "100001 processes"),
        (["--from", "nowhere.json", "--to", "dp=2"], "nowhere.json"),
        (["--to", "dp=2", "--transport", "udp"], "udp"),
        (["--to", "dp=2", "--repeat", "0"], "--repeat"),
        (["--to", "dp=2", "--frobnicate"], "--frobnicate"),
        ([], "--to"),
    ],
)
def test_bad_arguments(llama, tmp_path, arguments, words):
    assert_refused(tmp_path, [llama, *arguments], words)


@pytest.mark.parametrize(
    "rules, words",
    [
        ('[{"match": "model.*", "placements": ["replicate"]}]', "'extra.bool': no rule"),
        ('[{"match": "*", "placements": [{"shard": 2}]}]', "no dimension 2"),
        ('[{"match": "*", "placements": ["replicate"],}]', "line 1"),
    ],
)
def test_bad_layout_files(llama, tmp_path, rules, words):
    layout = tmp_path / "layout.json"
    layout.write_text(f'{{"mesh": "x=2", "tensors": {rules}}}')
    assert_refused(tmp_path, [llama, "--to", layout], words)


def test_bad_models(llama, tmp_path):
    model = shutil.copytree(llama, tmp_path / "model")
    part = model / "model-00002-of-00002.safetensors"
    arguments = [model, "--to", "dp=2"]
    part.write_bytes(part.read_bytes()[:-1])
    assert_refused(tmp_path, arguments, "truncated")
    shutil.copy(model / "model-00001-of-00002.safetensors", part)
    assert_refused(tmp_path, arguments, "does not have it")
    part.unlink()
    assert_refused(tmp_path, arguments, part.name)
    assert_refused(tmp_path, [tmp_path / "absent", "--to", "dp=2"], "No such file")


@pytest.mark.skipif(any(Path("/sys/class/infiniband").glob("*")), reason="this host has RDMA")
def test_a_forced_transport_that_is_unavailable(llama, tmp_path):
    assert_refused(
        tmp_path, [llama, "--to", "dp=2", "--transport", "verbs"], "verbs is unavailable"
    )


def test_a_folder_in_use_is_left_alone(llama, tmp_path):
    (tmp_path / "mine").write_text("precious")
    result = run("reshard", llama, "--to", "dp=2", "--out", tmp_path)
    assert result.returncode == 2 and "not an empty folder" in result.stderr
    assert os.listdir(tmp_path) == ["mine"]


def test_one_ranks_shard_does_not_pass_for_a_model(llama, tmp_path):
    assert run("reshard", llama, "--to", "fsdp=2", "--out", tmp_path / "shards").returncode == 0
    model = tmp_path / "shards" / "rank-1.safetensors"
    assert_refused(tmp_path, [model, "--to", "dp=2"], "one rank's shard")


def test_a_dangling_link_as_the_folder(llama, tmp_path):
    (tmp_path / "link").symlink_to("nowhere")
    result = run("reshard", llama, "--to", "dp=2", "--out", tmp_path / "link")
    assert result.returncode == 2 and "not an empty folder" in result.stderr


def test_too_few_descriptors(llama):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40))

    result = run("reshard", llama, "--from", "fsdp=8", "--to", "fsdp=8", preexec_fn=limit)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and "ulimit -n" in line


def test_a_report_that_cannot_be_written_is_a_failure(llama):
    with open("/dev/full", "w") as full:
        result = subprocess.run([PROGRAM, "reshard", llama, "--to", "dp=2"], stdout=full)
    assert result.returncode == 1


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def is_nearly_filled(pid):
    """Whether weights have arrived near the end of a destination's shard."""
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            if (
                "memfd:shardwire" in os.readlink(link)
                and 60e6 < (size := link.stat().st_size) < 70e6
            ):
                with link.open("rb") as shard:
                    return any(os.pread(shard.fileno(), 4096, size * 9 // 10))
    return False


class Job:
    """A reshard that repeats for a long time, caught once bytes are moving."""

    def __init__(self, model, out, transport="shm", repeat=100000, prefix=(), **environment):
        layouts = ["--from", "fsdp=2", "--to", "fsdp=3", "--transport", transport]
        self.process = subprocess.Popen(
            [*prefix, PROGRAM, "reshard", model, *layouts, "--repeat", str(repeat), "--out", out],
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | environment,
        )

    def __enter__(self):
        try:
            self.ranks = wait_until(lambda: len(found := self.find_ranks()) == 5 and found)
            wait_until(lambda: is_nearly_filled(self.ranks["destination 2"]))
        except BaseException:
            self.process.kill()  # Or it would repeat for hours.
            raise
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        wait_until(lambda: all(state_of(pid) == "Z" for pid in self.ranks.values()), seconds=5)

    def find_ranks(self):
        """They are the children of the launcher's keeper."""
        names = ["source 0", "source 1", "destination 0", "destination 1", "destination 2"]
        ranks = {}
        for entry in Path("/proc").glob("[0-9]*"):
            try:
                words = (entry / "cmdline").read_text().split("\0")
                if words[1:2] == ["rank"] and parent_of(parent_of(entry.name)) == self.process.pid:
                    variables = (entry / "environ").read_bytes()
                    number = variables.split(b"\0SHARDWIRE_RANK=")[1].partition(b"\0")[0]
                    ranks[names[int(number)]] = int(entry.name)
            except OSError:
                continue
        return ranks

    def last_words(self, status, seconds=20):
        (line,) = self.process.communicate(timeout=seconds)[1].splitlines()
        assert self.process.returncode == status
        return line


@pytest.mark.parametrize("transport", ["shm", "tcp"])
@pytest.mark.parametrize("role", ["source", "destination"])
def test_a_killed_rank_is_named(large, tmp_path, transport, role):
    with Job(large, tmp_path / "out", transport) as job:
        os.kill(job.ranks[f"{role} 1"], signal.SIGKILL)
        line = job.last_words(1)
        assert f"{role} rank 1 " in line and "SIGKILL" in line
    assert os.listdir(tmp_path) == []


def test_a_frozen_rank_is_named(large, tmp_path):
    with Job(large, tmp_path, SHARDWIRE_CONNECT_TIMEOUT="8") as job:
        os.kill(job.ranks["destination 1"], signal.SIGSTOP)
        assert "destination rank 1 " in job.last_words(1)
    assert os.listdir(tmp_path) == []


def test_ctrl_c_cleans_up(large, tmp_path):
    with Job(large, tmp_path / "out") as job:
        job.process.send_signal(signal.SIGINT)
        assert "interrupted" in job.last_words(-signal.SIGINT)
    assert os.listdir(tmp_path) == []


def test_a_killed_launcher_leaves_no_process_and_no_file(large, tmp_path):
    # A /dev/shm of its own, since other programs' files come and go in the machine's.
    script = 'mount -t tmpfs none /dev/shm && exec "$@"'
    own_mounts = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"]
    with Job(large, tmp_path / "out", prefix=own_mounts) as job:
        shared = os.open(f"/proc/{job.process.pid}/root/dev/shm", os.O_RDONLY)
        os.kill(job.ranks["source 0"], signal.SIGSTOP)
        job.process.kill()
    left = os.listdir(shared)
    os.close(shared)
    assert os.listdir(tmp_path) == [] and left == []


def test_verification_notices_one_changed_byte(large, tmp_path):
    model = shutil.copytree(large, tmp_path / "model")
    with Job(model, tmp_path / "out", repeat=40) as job:
        job.process.send_signal(signal.SIGSTOP)
        with open(model / "model.safetensors", "r+b") as file:
            file.seek(-1, os.SEEK_END)
            file.write(b"\x01")
        job.process.send_signal(signal.SIGCONT)
        assert "'w5': verification failed: destination rank 2" in job.last_words(1, seconds=300)
    assert os.listdir(tmp_path) == ["model"]
