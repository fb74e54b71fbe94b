"""`launch`, `ps`, `top` and `stop` on one host."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from harness import BIN, PROGRAM, RANK, run, run_json, wait_until
from processes import AWKWARD_WORDS, SHOW_WORDS, Terminal, holders_of, with_text_in

pytestmark = pytest.mark.usefixtures("own_meshes")


def launch(mesh, *rest):
    return run("launch", "--mesh", mesh, *rest)


def test_any_program_runs_once_for_each_rank():
    script = "echo same; echo $SHARDWIRE_RANK $SHARDWIRE_COORDINATES $RANK/$WORLD_SIZE >&2"
    result = launch("hosts=2,gpus=2", "--no-fold", "--log-dir", "logs", "--", "sh", "-c", script)
    assert result.returncode == 0
    assert sorted(result.stdout.splitlines()) == [f"[{rank}] same" for rank in range(4)]
    assert "[2] 2 hosts=1,gpus=0 2/4" in result.stderr.splitlines()
    assert sorted(Path("logs/rank-3.log").read_text().splitlines()) == [
        "3 hosts=1,gpus=1 3/4",
        "same",
    ]


def test_repeats_are_folded_and_a_last_line_needs_no_newline():
    result = launch("n=1", "--", "printf", r"a\na\na\nend")
    assert result.stdout == "[0] a (x3)\n[0] end\n"


def test_arguments_arrive_unchanged():
    result = launch("n=1", "--", sys.executable, "-c", SHOW_WORDS, *AWKWARD_WORDS)
    assert json.loads(result.stdout.removeprefix("[0] ")) == AWKWARD_WORDS


def test_torch_distributed_starts_from_the_environment():
    script = """
import torch, torch.distributed as d
d.init_process_group("gloo")
d.all_reduce(total := torch.tensor(d.get_rank() + 1))
print("total", total.item())
d.destroy_process_group()"""
    flags = ["--no-fold", "--env", "GLOO_SOCKET_IFNAME=lo"]
    result = launch("n=2", *flags, "--", sys.executable, "-c", script)
    assert (result.returncode, result.stdout.count("total 3")) == (0, 2), result.stderr


def test_a_failure_names_its_rank_and_ends_the_rest(own_meshes):
    script = "import os, time; time.sleep(600) if os.environ['RANK'] != '2' else 1 / 0"
    result = launch("dp=2,tp=2", "--", sys.executable, "-c", script)
    assert result.returncode == 1
    last = result.stderr.splitlines()[-1]
    assert "rank 2 (dp=1,tp=0)" in last and "status 1: ZeroDivisionError" in last
    assert not holders_of(own_meshes)


def test_the_rest_can_go_on():
    script = '[ $RANK = 0 ] && exit 7; sleep 1; echo "still here"'
    result = launch("n=2", "--on-failure", "continue", "--", "sh", "-c", script)
    assert (result.returncode, result.stdout) == (1, "[1] still here\n")


def test_restarts_and_json():
    script = "echo noise; [ $SHARDWIRE_GENERATION = 2 ]"
    result = launch("n=2", "--restarts", 2, "--backoff", 0.01, "--json", "--", "sh", "-c", script)
    assert result.returncode == 0, result.stderr
    ranks = json.loads(result.stdout)["ranks"]
    assert [(rank["generation"], rank["state"]) for rank in ranks] == [(2, "finished")] * 2


@pytest.mark.parametrize(
    "arguments, words",
    [
        (["launch", "--mesh", "gpus", "--", "true"], "NAME=SIZE"),
        (["launch", "--mesh", "n=2", "--", "no-such-program"], "cannot run no-such-program"),
        (["launch", "--mesh", "n=2", "--on", "pbs"], "pbs"),
        (["launch", "--mesh", "n=2", "--detach"], "--name"),
        (["launch", "--mesh", "n=2", "--env", "NOT_SET_HERE"], "has no value"),
        (["launch", "--mesh", "n=1000000000", "--", "true"], "1000000000"),
        (["launch", "--mesh", "n=2", "echo", "hi"], "after --"),
        (["launch", "--mesh", "n=2", "--start-timeout", "nan"], "not a number"),
        (["top", "nobody", "--interval", "nan"], "not a number"),
        (["top", "nobody"], "no mesh is named"),
        (["logs", "nobody"], "no mesh is named"),
        (["logs", "../meshes"], "cannot name"),
        (["launch", "--mesh", "n=1", "--grace", "1e6"], "out of range"),
        (["stop", "nobody"], "no mesh is named"),
        (["repl", "nobody"], "no mesh is named"),
    ],
)
def test_bad_arguments(arguments, words):
    result = run(*arguments, stdin=subprocess.DEVNULL)
    assert (result.returncode, result.stdout) == (2, "")
    (line,) = result.stderr.splitlines()
    assert words in line and "; " in line


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL, "stop"])
def test_nothing_outlives_an_attached_launcher(own_meshes, ending):
    stubborn = "trap '' TERM INT; setsid sleep 600 & echo up $RANK; sleep 600"
    command = [PROGRAM, "launch", "--mesh", "n=3", "--name", "job", "--", "sh", "-c", stubborn]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as launcher:
        assert all("up" in launcher.stdout.readline() for _ in range(3))
        wait_until(lambda: len(holders_of(own_meshes)) >= 8)  # One in mid-exec is not seen.
        if ending == "stop":
            assert run("stop", "job", "--grace", 1).returncode == 0
        else:
            launcher.send_signal(ending)
        wait_until(lambda: not holders_of(own_meshes), seconds=5)
    assert launcher.returncode == (0 if ending == "stop" else -ending)
    assert launch("n=1", "--name", "job", "--", "true").returncode == 0, "the name is free again"


@pytest.mark.parametrize(("flags", "saves"), [([], True), (["--force"], False)])
def test_stop_lets_a_rank_save_its_work_unless_it_is_forced(own_meshes, flags, saves):
    script = "trap 'sleep 5; touch saved; exit' TERM; touch ready; sleep 600 & wait"
    assert launch("n=1", "--name", "job", "--detach", "--", "sh", "-c", script).returncode == 0
    wait_until(Path("ready").exists)
    assert run("stop", "job", *flags).returncode == 0
    assert Path("saved").exists() == saves
    wait_until(lambda: not holders_of(own_meshes))


# It notes each signal, and at SIGTERM takes longer to save its work than a hurried end allows.
SAVER = """
for name in USR1 USR2; do trap "echo $name >>signals-$RANK" $name; done
trap 'echo TERM >>signals-$RANK; sleep 5; echo saved >>signals-$RANK; exit' TERM
touch signals-$RANK; while :; do sleep 600 & wait $!; done"""


@pytest.mark.parametrize(
    "flags, variables, last",
    [
        (["--grace", "600"], {}, ["saved"]),
        ([], {"KUBERNETES_SERVICE_HOST": "here"}, ["saved"]),
        ([], {}, []),
    ],
)
def test_the_launchers_signals_reach_each_rank_once(flags, variables, last):
    files = [Path("signals-0"), Path("signals-1")]
    command = [PROGRAM, "launch", "--mesh", "n=2", *flags, "--", "sh", "-c", SAVER]
    sent = []
    with subprocess.Popen(command, env=os.environ | variables) as launcher:
        wait_until(lambda: all(file.exists() for file in files))
        time.sleep(1)  # For the launcher to hear that they run.
        for name in ["USR1", "USR1", "USR2", "TERM"]:
            launcher.send_signal(signal.Signals[f"SIG{name}"])
            sent.append(name)
            wait_until(lambda: all(file.read_text().split() == sent for file in files))
    assert launcher.returncode == -signal.SIGTERM
    assert [file.read_text().split() for file in files] == [sent + last] * 2


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_a_further_signal_cuts_the_launchers_grace_short(own_meshes, ending):
    script = "trap 'touch asked' TERM; touch ready; while :; do sleep 1; done"
    command = [PROGRAM, "launch", "--mesh", "n=1", "--grace", "3600", "--", "sh", "-c", script]
    with subprocess.Popen(command) as launcher:
        wait_until(Path("ready").exists)
        launcher.terminate()
        wait_until(Path("asked").exists)
        launcher.send_signal(ending)
        wait_until(lambda: not holders_of(own_meshes))


def test_a_scheduler_that_ends_the_launcher_too_leaves_the_ranks_their_grace(own_meshes):
    script = (
        "trap 'touch asked; sleep 4; touch saved; exit' TERM; echo $PPID >keeper; touch ready;"
        "while :; do sleep 1; done"
    )
    command = [PROGRAM, "launch", "--mesh", "n=1", "--grace", "3600", "--", "sh", "-c", script]
    with subprocess.Popen(command) as launcher:
        wait_until(Path("ready").exists)
        os.kill(int(Path("keeper").read_text()), signal.SIGTERM)
        wait_until(Path("asked").exists)
        launcher.kill()
        wait_until(lambda: not holders_of(own_meshes))
    assert Path("saved").exists()


def test_a_record_with_no_host_names_still_opens(own_meshes):
    assert launch("n=1", "--name", "job", "--detach").returncode == 0
    file = Path("state/shardwire/meshes/job.json")
    record = json.loads(file.read_text())
    first_keys = ["version", "id", "name", "mesh", "keepers", "processes"]
    file.write_text(json.dumps({key: record[key] for key in first_keys}))
    assert run_json("ps", "job")["state"] == "1 running"
    subprocess.run(["kill", "-KILL", *map(str, holders_of(own_meshes))])
    wait_until(lambda: run_json("ps")["meshes"][0]["state"] == "ended")


def test_force_cuts_a_grace_short(own_meshes):
    script = "trap 'touch asked' TERM; touch ready; while :; do sleep 1; done"
    assert launch("n=1", "--name", "job", "--detach", "--", "sh", "-c", script).returncode == 0
    wait_until(Path("ready").exists)
    with subprocess.Popen([PROGRAM, "stop", "job", "--grace", "3600"]) as patient:
        wait_until(Path("asked").exists)
        assert run("stop", "job", "--force").returncode == 0
        assert patient.wait(60) == 0
    wait_until(lambda: not holders_of(own_meshes))


def test_a_reader_that_leaves_ends_the_launch(own_meshes):
    command = [PROGRAM, "launch", "--mesh", "n=2", "--no-fold", "--", "yes"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as launcher:
        assert launcher.stdout.readline().endswith(b"] y\n")
        launcher.stdout.close()
        wait_until(lambda: not holders_of(own_meshes), seconds=10)


def test_a_slow_reader_gets_all_of_the_output():
    command = [PROGRAM, "launch", "--mesh", "n=1", "--", "seq", "10000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as launcher:
        time.sleep(5)
        assert len(launcher.stdout.readlines()) == 10000
    assert launcher.returncode == 0


def test_a_launcher_that_nobody_reads_obeys_a_signal(own_meshes):
    command = [PROGRAM, "launch", "--mesh", "n=2", "--no-fold", "--", "sh", "-c", "exec yes >&2"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as launcher:
        assert launcher.stderr.readline().endswith(b"] y\n")
        time.sleep(0.5)
        launcher.terminate()
        try:
            wait_until(lambda: not holders_of(own_meshes), seconds=5)
        finally:
            launcher.kill()


def test_the_program_is_found_in_the_ranks_own_path(tmp_path):
    (tmp_path / "uname").write_text("#!/bin/sh\necho mine\n")
    (tmp_path / "uname").chmod(0o755)
    assert launch("n=1", "--env", f"PATH={tmp_path}", "--", "uname").stdout == "[0] mine\n"


def test_a_short_token_is_hidden_too_but_not_inside_other_words():
    variables = os.environ | {"SHARDWIRE_TOKEN": "ken"}
    said = run("launch", "--mesh", "n=1", "--", "echo", "ken=ken, broken kennel", env=variables)
    assert said.stdout == "[0] [token]=[token], broken kennel\n"


def test_the_token_stays_out_of_sight(own_meshes):
    flags = ["--name", "job", "--detach", "--log-dir", "logs"]
    result = launch("n=2", *flags, "--", "sh", "-c", f"env; exec '{RANK}'")
    wait_until(lambda: "SHARDWIRE_TOKEN=[token]" in Path("logs/rank-1.log").read_text())
    assert not with_text_in("cmdline", own_meshes)
    texts = [file.read_text() for file in Path().rglob("*") if file.is_file()]
    assert len(texts) == 4, "two logs, their index and the name"
    texts += [result.stdout, result.stderr, run("ps", "--json").stdout]
    assert not any(own_meshes in text for text in texts)
    stranger = run("stop", "job", env=os.environ | {"SHARDWIRE_TOKEN": "another"})
    assert stranger.returncode == 1 and "token" in stranger.stderr
    assert run_json("ps", "job")["state"] == "2 running"


@pytest.fixture
def syncing():
    """A detached mesh in which rank 1 pulls each version that rank 0 publishes."""
    assert launch("n=2", "--name", "job", "--detach", "--", RANK).returncode == 0
    script = """
        new trainer[n=0] trainer
        new generator[n=1] generator
        call trainer.run
        source = call_one trainer.source
        call generator.pull $source
        call generator.run"""
    result = run("repl", "job", input=script)
    assert result.returncode == 0, result.stderr


def held_version():
    return max(run_json("top", "job")["ranks"][1]["metrics"]["held_versions"], default=0)


def test_a_detached_mesh_goes_on_alone(own_meshes, syncing):
    assert len(holders_of(own_meshes)) == 3, "a keeper and two ranks"
    before = wait_until(held_version)
    wait_until(lambda: held_version() > before + 5)
    assert re.search(r"job +n=2 +\S+ +2 running", run("ps").stdout)
    assert re.search(r"\n +1 +running +[\d.]+ \w+ +[\d.]+ \w+/s", run("top", "job").stdout)
    text = run("top", "job", "--prometheus").stdout
    assert re.search(r'^shardwire_offered_version{mesh="job",rank="0"} \d+$', text, re.M)
    assert run("stop", "job").returncode == 0
    wait_until(lambda: not holders_of(own_meshes), seconds=5)
    assert run_json("ps") == {"meshes": []}


def test_top_is_live_and_survives_a_death(syncing):
    terminal = Terminal(PROGRAM, "top", "job", "--interval", 0.2)
    terminal.expect(r"2 of 2 ranks answer, [1-9][\d.]* \w+/s")
    os.kill(run_json("ps", "job")["ranks"][0]["pid"], signal.SIGKILL)
    terminal.expect(r"0 +failed")
    assert not terminal.echoes()
    terminal.type("q")
    assert terminal.process.wait(10) == 0 and terminal.echoes()


def test_a_mesh_that_was_killed_is_listed_as_ended(own_meshes):
    assert launch("n=2", "--name", "job", "--detach").returncode == 0
    subprocess.run(["kill", "-KILL", *map(str, holders_of(own_meshes))])
    wait_until(lambda: run_json("ps")["meshes"][0]["state"] == "ended")
    assert "has ended" in run("top", "job").stderr
    assert run("stop", "job").returncode == 0
    assert run_json("ps") == {"meshes": []}


def test_a_rank_can_drive_and_end_its_mesh():
    result = launch("dp=2,tp=2", "--", RANK, "report")
    assert result.returncode == 0, result.stderr
    assert '"ranks":[0,1,2,3],"sum":4950.0' in result.stdout


def test_broadcasts_arrive_though_their_sender_ends_at_once():
    assert launch("n=8", "--name", "job", "--detach", "--", RANK).returncode == 0
    assert run("repl", "job", input="new probe probe").returncode == 0
    for number in range(10):
        script = f'broadcast probe.note ["me", {number}]'
        assert run("repl", "job", "--set", "fan_out=2", input=script).returncode == 0
    notes = run("repl", "job", input="call probe.notes").stdout
    assert notes.endswith(f"0-7: {json.dumps({'me': list(range(10))})}\n")


def start_as_torchrun_would(*arguments):
    job = {"WORLD_SIZE": "3", "LOCAL_WORLD_SIZE": "3", "SHARDWIRE_MESH_NAME": "job"}
    job["TORCHELASTIC_RUN_ID"] = str(os.getpid())
    return [
        subprocess.Popen([RANK, *arguments], env=os.environ | job | {"RANK": str(rank)})
        for rank in range(3)
    ]


def test_a_rank_can_end_a_mesh_that_has_no_keepers():
    assert [rank.wait(60) for rank in start_as_torchrun_would("report")] == [0, 0, 0]


def test_a_mesh_with_no_keepers_outlives_rank_0_and_ends_though_busy():
    ranks = start_as_torchrun_would()
    wait_until(lambda: run_json("ps")["meshes"])
    script = 'new probe probe\nbroadcast probe[ranks=1].wait_for "never"\nstop [ranks=0]'
    assert run("repl", "job", input=script).returncode == 0
    assert ranks[0].wait(20) == 0
    assert run("stop", "job").returncode == 0
    assert [rank.wait(20) for rank in ranks] == [0, 1, 0]


@pytest.mark.parametrize("in_slurms_shell", [False, True])
def test_the_example(own_meshes, monkeypatch, in_slurms_shell):
    step = {"STEP_NUM_TASKS": "1", "STEP_NUM_NODES": "1", "PROCID": "0", "PTY_PORT": "4242"}
    for name, value in step.items() if in_slurms_shell else []:
        monkeypatch.setenv(f"SLURM_{name}", value)
    result = subprocess.run([BIN / "meshes"], capture_output=True, text=True, timeout=30)
    assert result.returncode == 0, result.stderr
    assert "SIGABRT" in result.stdout
    assert re.findall(r"loss (\S+)", result.stdout)[-4:] == ["0.125", "0.25", "1.5", "1.0"]
    assert not holders_of(own_meshes)


def test_output_that_is_lost_is_a_failure():
    with open("/dev/full", "w") as full:
        command = [PROGRAM, "launch", "--mesh", "n=1", "--", "echo", "hi"]
        result = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True, timeout=60)
    assert result.returncode == 1 and "standard output" in result.stderr
