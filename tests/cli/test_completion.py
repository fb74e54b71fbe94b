"""Tab completion: what `__complete` answers, and what the real shells make of it."""

import os
from pathlib import Path

import pytest
from harness import BIN, PROGRAM, run
from processes import Terminal

SHELLS = {
    "bash": (["bash", "--norc"], "source <(shardwire completion bash)"),
    "zsh": (["zsh", "-f"], "autoload compinit; compinit -uD; source <(shardwire completion zsh)"),
    "zsh's fpath": (
        ["zsh", "-f"],
        "shardwire completion zsh >~/_shardwire; fpath+=~; autoload compinit; compinit -uD",
    ),
    "fish": (["fish", "--no-config"], "shardwire completion fish | source"),
}


@pytest.fixture(autouse=True)
def files(own_meshes, tmp_path, monkeypatch):
    """The records are empty, so nothing could be dialled."""
    records = tmp_path / "state/shardwire/meshes"
    records.mkdir(parents=True)
    for name in ["job-1", "trainer", "$(touch evaluated)", "two\nlines"]:
        (records / f"{name}.json").touch()
    Path("a model.safetensors").touch()
    Path("layout.json").touch()
    Path("home/bin").mkdir(parents=True)
    Path("home/bin/shardwire").symlink_to(PROGRAM)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PATH", f"{BIN}:{os.environ['PATH']}")


def candidates(line):
    result = run("__complete", *line.split(" "))
    assert (result.returncode, result.stderr) == (0, "")
    kind, *lines = result.stdout.splitlines()
    return " ".join(line.split("\t")[0] for line in lines) if kind == "words" else kind


@pytest.mark.parametrize(
    "line, expected",
    [
        ("", "bench completion doctor launch logs plan ps repl reshard stop top"),
        ("re", "repl reshard"),
        ("-", "--help --version"),
        ("ben", "bench"),
        ("bench ", "digest gpu mesh plan pull registration reshard tables transforms"),
        ("bench tables --r", "--ranks --rows"),
        ("bench reshard --device ", "cpu cuda"),
        ("completion ", "bash fish zsh"),
        ("reshard ", "files"),
        ("reshard plan --to ", "files"),
        ("reshard m --out=", "files"),
        ("reshard m --quantize mx", "mxfp4 mxfp8"),
        ("reshard m --format=", "--format=hf --format=ranks"),
        ("doctor --set gpu_", "gpu_direct= gpu_ipc= gpu_window="),
        ("doctor --set=nics", "--set=nics= --set=nics_near="),
        ("doctor --set tok", ""),
        ("doctor --set trace_dir=", "files"),
        *[(f"{name} ", "job-1 trainer") for name in ["ps", "top", "logs", "stop", "repl"]],
        ("logs -n 5 -f t", "trainer"),
        ("stop job-1 ", "--config --force --grace --help --json --set --transport"),
        ("repl --j", ""),
        ("launch --no", "--no-fold --no-torch-env --nodes"),
        ("launch --name ", "files"),
        ("launch --mesh n=2 -- python --o", "files"),
    ],
)
def test_the_answers(line, expected):
    assert candidates(line) == expected


@pytest.mark.parametrize("shell", [[], ["tcsh"]])
def test_a_missing_or_unknown_shell(shell):
    result = run("completion", *shell)
    assert (result.returncode, result.stdout) == (2, "")
    assert "; name bash, zsh or fish" in result.stderr


@pytest.mark.parametrize("shell", SHELLS)
def test_tab_in_a_real_shell(shell):
    command, set_up = SHELLS[shell]
    Path("show").write_text("#!/bin/sh\nprintf '<%s>' \"$@\"; echo =$((6 * 7))")
    Path("show").chmod(0o755)
    terminal = Terminal(*command)
    # Emacs's keys, whatever EDITOR says.
    terminal.type(("bindkey -e; " if "zsh" in shell else "") + set_up + "; ./show\r")
    terminal.expect("<>=42")
    try:
        for keys, expected in [
            ("shardwire resh\t--qu\tnv\t", "<reshard><--quantize><nvfp4>"),
            ("shardwire reshard a\t--to l\t", "<reshard><a model.safetensors><--to><layout.json>"),
            ("shardwire plan --to=l\t--transport=v\t", "<--to=layout.json><--transport=verbs>"),
            ("shardwire top --set max_\t5 j\t", "<top><--set><max_hold=5><job-1>"),
            ("shardwire bench tab\t--col\t", "<bench><tables><--columns>"),
            ("shardwire launch --mesh n=2 --on ss\t-- ./l\t", "<--on><ssh><--><./layout.json>"),
            ("shardwire stop --config 'a;$(>evaluated)' t\t", "<a;$(>evaluated)><trainer>"),
            ("~/bin/shardwire doc\t", "<doctor>"),
        ]:
            terminal.type(keys + "\x01./show \r")  # Ctrl-A goes to the start of the line.
            assert expected in terminal.expect(r"(<[^\r\n]*>)=42")[1]
        terminal.type("shardwire ps \t\t")
        terminal.expect("trainer")
        assert not Path("evaluated").exists()
    finally:
        terminal.process.kill()
        terminal.process.wait()
