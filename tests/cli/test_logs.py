"""`shardwire logs`, the default log folder, and what ranks' output may do to a terminal."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from harness import PROGRAM, RANK, run, run_json, wait_until
from processes import Terminal, holders_of

pytestmark = pytest.mark.usefixtures("own_meshes")
LOGS = Path("state/shardwire/logs")


def launch(ranks, script, *flags, name="job"):
    words = ["--mesh", f"n={ranks}", "--name", name, *flags, "--", "sh", "-c", script]
    return run("launch", *words, errors="replace")


def logs(*flags, name="job"):
    result = run("logs", name, *flags)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.splitlines()


@pytest.mark.parametrize("flags", [[], ["--log-dir", "elsewhere"]])
def test_logs_by_rank_while_a_mesh_runs_and_after_its_end(flags):
    assert launch(3, "seq -f $RANK.%g 3; exec sleep 600", "--detach", *flags).returncode == 0
    everything = [f"[{rank}] {rank}.{line}" for rank in range(3) for line in [1, 2, 3]]
    wait_until(lambda: logs() == everything)
    for has_ended in [False, True]:
        assert logs("--rank", "2,0") == everything[:3] + everything[6:]
        assert logs("-r", "1-2", "-n", 1) == ["[1] 1.3", "[2] 2.3"]
        assert logs("--tail", 0) == [] and logs("--tail", 100) == everything
        assert run_json("logs", "job", "-r", 1, "-n", 1)["lines"] == [{"rank": 1, "text": "1.3"}]
        for bad in ["3", "-1", "2-1", "0,", "x"]:
            assert run("logs", "job", f"--rank={bad}").returncode == 2
        assert (run("stop", "job").returncode != 0) == has_ended
    assert logs("--follow") == everything
    assert run("logs", "job", "--follow", "--json").returncode == 2


def test_a_failed_mesh_has_its_last_words_and_its_end():
    assert launch(1, "echo dying >&2; kill -ABRT $$", "--restarts", 1).returncode == 1
    assert logs() == ["[0] dying", "[0] shardwire: it was killed by SIGABRT"] * 2


def test_an_earlier_mesh_of_the_name_is_marked_off():
    assert launch(2, "echo first").returncode == launch(1, "echo second").returncode == 0
    earlier, mark, later = logs()
    assert (earlier, later) == ("[0] first", "[0] second") and "earlier mesh" in mark


def test_following_shows_each_line_once_and_ends_with_the_mesh():
    script = "seq 3; until [ -e go ]; do sleep 0.05; done; seq 4 50000"
    assert launch(2, script, "--detach").returncode == 0
    wait_until(lambda: len(logs()) == 6)
    command = [PROGRAM, "logs", "job", "-f", "-n", "1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as follower:
        assert [follower.stdout.readline() for _ in range(2)] == ["[0] 3\n", "[1] 3\n"]
        Path("go").touch()
        lines = follower.stdout.read().splitlines()
    assert follower.returncode == 0
    for mark in ["[0]", "[1]"]:
        own = [line for line in lines if line.startswith(mark)]
        assert own == [f"{mark} {number}" for number in range(4, 50001)]


def test_ctrl_c_ends_only_the_following():
    assert launch(1, "echo up; exec sleep 600", "--detach").returncode == 0
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([PROGRAM, "logs", "job", "-f"], **pipes) as follower:
        assert follower.stdout.readline() == b"[0] up\n"
        follower.send_signal(signal.SIGINT)
        assert (follower.stderr.read(), follower.wait()) == (b"", -signal.SIGINT)
    assert run_json("ps", "job")["state"] == "1 running"


def test_the_default_folder_is_private_and_has_every_line():
    assert run("launch", "--mesh", "n=1", "--", "echo", "no name").returncode == 0
    assert launch(2, "seq 300000", "--detach").returncode == 0
    everything = "".join(f"{number}\n" for number in range(1, 300001))
    wait_until(lambda: (LOGS / "job/rank-1.log").read_text() == everything)
    assert list(LOGS.iterdir()) == [LOGS / "job"]
    assert not any(one.stat().st_mode & 0o077 for one in [LOGS / "job", LOGS / "job/rank-1.log"])


def test_a_log_is_bounded_and_a_follower_hears_of_a_gap(own_meshes):
    count = 6000  # Lines of 10 kB.
    script = f"echo up; until [ -e go ]; do sleep 0.05; done; seq -f %09999g {count}"
    assert launch(1, script, "--detach").returncode == 0
    with subprocess.Popen([PROGRAM, "logs", "job", "-f"], stdout=subprocess.PIPE) as follower:
        assert follower.stdout.readline() == b"[0] up\n"
        follower.send_signal(signal.SIGSTOP)
        Path("go").touch()
        wait_until(lambda: holders_of(own_meshes) == [follower.pid], seconds=120)
        follower.send_signal(signal.SIGCONT)
        gap, *followed = follower.stdout.read().decode().splitlines()
    assert 16 << 20 < sum(file.stat().st_size for file in LOGS.glob("job/rank*")) <= 32 << 20
    kept = logs()
    assert "dropped" in gap and followed == kept
    assert [int(line[-9:]) for line in kept] == list(range(count - len(kept) + 1, count + 1))
    assert logs("-n", len(kept) - 1) == kept[1:], "a tail may begin in the older file"


def test_only_the_latest_folders_of_ended_meshes_are_kept():
    for name in ["named", "nameless"]:
        assert launch(1, "exec sleep 600", "--detach", name=name).returncode == 0
        for path in [*(LOGS / name).iterdir(), LOGS / name]:
            os.utime(path, (1, 1))
    # As on a host that does not share the launcher's home folder.
    Path("state/shardwire/meshes/nameless.json").unlink()
    for number in range(40):
        (LOGS / f"old-{number}").mkdir()
        (LOGS / f"old-{number}/rank-0.log").touch()
        os.utime(LOGS / f"old-{number}/rank-0.log", (100 + number, 100 + number))
        os.utime(LOGS / f"old-{number}", (90 - number, 90 - number))  # The first began last.
    assert launch(1, "true").returncode == 0
    kept = {"job", "named", "nameless", *(f"old-{number}" for number in range(8, 40))}
    assert {folder.name for folder in LOGS.iterdir()} == kept


def test_a_mesh_of_another_launcher_has_no_logs_here():
    job = {"RANK": "0", "WORLD_SIZE": "1", "SHARDWIRE_MESH_NAME": "job"}
    with subprocess.Popen([RANK], env=os.environ | job | {"MASTER_PORT": str(os.getpid())}):
        wait_until(lambda: run_json("ps")["meshes"])
        result = run("logs", "job")
        assert run("stop", "job").returncode == 0
    assert result.returncode == 2 and "another launcher" in result.stderr


# A title, a cleared screen, a bell, both forms of C1's CSI, and then what is harmless.
WRITTEN = b"50%\r<\033]0;x\007\033[2J\b\xc2\x9b\x9b\t\xc3\xa9\xe2\x9b\x84\033[1;31mred>"
SHOWN = r"[0] <\x1b]0;x\x07\x1b[2J\x08\u009b\x9b" + "\té⛄\033[1;31mred>\033[0m"


@pytest.mark.parametrize("way", ["launch", "logs", "repl", "repl's log", "python"])
def test_output_cannot_control_a_terminal(way):
    Path("text").write_bytes(WRITTEN + b"\n")
    Path("rank").write_text(f"cat text; exec {sys.executable} -m shardwire.rank")
    if way in ["logs", "repl's log"]:
        assert launch(1, "cat text; exec sleep 600", "--detach").returncode == 0
        wait_until(lambda: (LOGS / "job/rank-0.log").read_bytes() == WRITTEN + b"\n")
    spawn = "import shardwire as sw; sw.spawn_procs('n=1', program=['sh', 'rank']).stop()"
    commands = {
        "launch": [PROGRAM, "launch", "--mesh", "n=1", "--", "cat", "text"],
        "logs": [PROGRAM, "logs", "job"],
        "repl": [PROGRAM, "repl"],
        "repl's log": ["sh", "-c", f"echo log | {PROGRAM} repl job"],
        "python": [sys.executable, "-c", spawn],
    }
    terminal = Terminal("env", f"PYTHONPATH={PROGRAM.parents[1]}/python", *commands[way])
    if way == "repl":
        terminal.expect("> ")
        terminal.type("spawn n=1 -- sh rank\n")
    assert terminal.expect(r"(\[0\] .*red.*)\r\n")[1] == SHOWN


def test_output_to_a_pipe_is_unchanged():
    Path("text").write_bytes(WRITTEN + b"\n")
    for words in [["launch", "--mesh=n=1", "--name=job", "--", "cat", "text"], ["logs", "job"]]:
        assert subprocess.check_output([PROGRAM, *words]) == b"[0] " + WRITTEN + b"\n"
